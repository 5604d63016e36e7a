"""A list of the ATen ops that ran on fake tensors."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autopar.capture.fake_ops import FakeOps
from autopar.errors import CaptureError
from autopar.ir.facts import Facts, TensorType
from autopar.torch_private import TorchDispatchMode


@dataclass(eq=False)
class Record:
    """One op, or a placeholder if `target` is None. Arguments are records and plain or symbolic scalars."""

    target: Any
    facts: Facts
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    draw: int | None = None
    """Equal for two random ops that start from one generator state, as a checkpointed op and its repetition do."""


_NESTS = (list, tuple, dict)


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, _NESTS):
        return function(value)
    if isinstance(value, dict):
        return {key: map_arguments(function, each) for key, each in value.items()}
    mapped = [map_arguments(function, each) if isinstance(each, _NESTS) else function(each) for each in value]
    return mapped if isinstance(value, list) else tuple(mapped)


def leaves_of(args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> list[Any]:
    leaves = []
    for each in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(each, (list, tuple)):
            leaves += leaves_of(each)
        else:
            leaves.append(each)
    return leaves


def _type_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_type_of, value))
    return TensorType(tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else value


class Tape(TorchDispatchMode):
    """Appends a record for every op, with the facts in `current`."""

    def __init__(self, fake_ops: FakeOps) -> None:
        super().__init__()
        self.fake_ops = fake_ops
        self.records: list[Record] = []
        self.current = Facts()
        self.draw: int | None = None
        # Keeping the tensors alive keeps their ids apart, and keeps autograd from accumulating in place.
        self._producers: dict[int, tuple[torch.Tensor, Record]] = {}

    def bind(self, tensor: torch.Tensor, record: Record) -> None:
        self._producers[id(tensor)] = (tensor, record)

    def append(self, record: Record) -> Record:
        self.records.append(record)
        return record

    def placeholder(self, fake: torch.Tensor, known: Facts) -> Record:
        record = self.append(Record(None, replace(known, value=_type_of(fake))))
        self.bind(fake, record)
        return record

    def producer(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._producers:
            raise CaptureError(
                "The model uses a tensor left over from an earlier trace, which compiled code must have cached."
            )
        return self._producers[id(value)][1]

    def sink(self, target: Any, value: Any, index: int) -> None:
        """Record that `value` leaves the graph."""
        producer = self.producer(value)
        known = producer.facts if isinstance(producer, Record) else self.current
        self.append(Record(target, Facts(None, self.current.phase, known.module, known.source), (producer, index)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = self.fake_ops.run(func, args, kwargs)
        if func.namespace not in ("prim", "profiler"):
            self._record(func, args, kwargs, out)
        return out

    def _record(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        known = replace(self.current, value=_type_of(out))
        record = self.append(Record(func, known, *map_arguments(self.producer, (args, kwargs))))
        if torch.Tag.nondeterministic_seeded in func.tags:
            record.draw = self.draw
        if isinstance(out, torch.Tensor):
            self.bind(out, record)
        elif isinstance(out, list | tuple):
            for index, each in enumerate(out):
                if isinstance(each, torch.Tensor):
                    item = Record(operator.getitem, replace(known, value=known.value[index]), (record, index))
                    self.bind(each, self.append(item))
