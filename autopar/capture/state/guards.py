"""Check that the places which a trace has read still hold what it found there.

Numbers and text must be equal, and other objects identical. A tensor or a plain container may be another one of its
kind, so a place is named by the number that its owner gets as the places are read in turn.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from autopar.capture.nesting import SCALARS, Leaves
from autopar.capture.state.disguise import FAKES
from autopar.capture.state.journal import Touch
from autopar.capture.state.places import INTERCHANGEABLE, MISSING, Kind, Place, referent_tensor
from autopar.torch_private import memory_format_of


def _tensor_kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return tensor.dtype, tensor.device, tensor.shape, tensor.requires_grad, is_parameter, memory_format_of(tensor)


class _Numbering(Leaves):
    def __init__(self, given: Sequence[Any]) -> None:
        super().__init__()
        self.met_again: set[int] = set()
        for each in given:
            self.add(each)

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, (*SCALARS, np.generic)):
            return kind, repr(value) if issubclass(kind, float | complex | np.generic) else value
        if issubclass(kind, tuple):
            return kind, *map(self.describe, tuple.__iter__(value))
        if (target := referent_tensor(value)) is not None:
            return kind, self.describe(target)
        if (number := self.index(value)) is not None:
            self.met_again.add(number)
            return number
        is_tensor = issubclass(kind, torch.Tensor) and kind not in FAKES
        self.add(value)
        return _tensor_kind(value) if is_tensor else kind if kind in INTERCHANGEABLE else ("is", id(value))


class _Read(NamedTuple):
    owner: int
    root: Any
    """The owner, if no earlier read leads to it."""
    kind: Kind
    key: Any
    expected: Any
    source: str


@dataclass
class _Snapshot:
    """The objects in the places at the latest success. While all are the same, nothing need be described."""

    objects: list[Any]
    places: dict[Kind, tuple[list[Any], list[Any]]]
    tensors: list[torch.Tensor]

    def __post_init__(self) -> None:
        self._values, self._kinds = self._read()
        self.ids = set(map(id, self.tensors))

    def _read(self) -> tuple[list[Any], list[Any]]:
        values: list[Any] = []
        kinds: list[Any] = list(map(_tensor_kind, self.tensors))
        for kind, (owners, keys) in self.places.items():
            if kind is Kind.CONTENTS:
                kinds += map(len, owners)
                filled = (each for each in owners if len(each))
                values += chain.from_iterable(map(kind.get, filled, keys, repeat(MISSING)))
            else:
                values += map(kind.get, owners, keys, repeat(MISSING))
        return values, kinds

    def is_current(self) -> bool:
        values, kinds = self._read()
        return kinds == self._kinds and all(map(is_, values, self._values))


class StateGuards:
    """`given` are the objects that each call brings: the parameters, and then the arguments' tensors."""

    def __init__(self, reads: Sequence[Touch], given: Sequence[Any]) -> None:
        numbering = _Numbering(given)
        self._reads: list[_Read] = []
        for touch in reads:
            owner, kind, key = touch.place
            root = owner if numbering.index(owner) is None else MISSING
            number = numbering.add(owner)
            self._reads.append(_Read(number, root, kind, key, numbering.describe(touch.place.get()), touch.source))
        self.numbers = {id(each): number for number, each in enumerate(numbering.values)}
        """Of the objects as they were when the guards were made."""
        self._pinned = [each for each in numbering.values if not isinstance(each, (torch.Tensor, *INTERCHANGEABLE))]
        """Their ids must not pass to other objects."""
        self._snapshot: _Snapshot | None = None

    def objects(self, parameters: Sequence[Any], tensors: Sequence[Any]) -> list[Any] | str:
        """The numbered objects as they are now, or else which read no longer holds."""
        count, snapshot = len(parameters) + len(tensors), self._snapshot
        if snapshot and snapshot.ids.isdisjoint(map(id, tensors)) and snapshot.is_current():
            return [*parameters, *tensors, *snapshot.objects]
        self._snapshot, numbering = None, _Numbering([*parameters, *tensors])
        places: dict[Kind, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        for number, root, kind, key, expected, source in self._reads:
            is_placed = root is MISSING or numbering.add(root) == number
            if (
                not is_placed
                or numbering.describe(Place(owner := numbering.values[number], kind, key).get()) != expected
            ):
                return f"{key if isinstance(key, str) else 'a value'}, which it reads at {source}, has changed"
            places[kind][0].append(owner)
            places[kind][1].append(key)
        found = numbering.values[count:]
        snapshot = _Snapshot(found, places, [each for each in found if isinstance(each, torch.Tensor)])
        has_arrays = any(isinstance(each, np.ndarray) for each in places[Kind.CONTENTS][0])
        if not has_arrays and numbering.met_again.isdisjoint(range(len(parameters), count)):
            self._snapshot = snapshot
        return numbering.values
