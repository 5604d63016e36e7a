"""Take apart what a traced forward has returned and stored, so that each call can put its own together."""

import types
import weakref
from typing import Any

import torch
from torch import nn

from autopar.capture.call import Call
from autopar.capture.nesting import (
    DROPPED,
    SCALARS,
    Container,
    Known,
    Leaves,
    Nesting,
    flatten,
    is_attention_cache,
)
from autopar.capture.premises import ArgumentCopy, Premises, Reference
from autopar.capture.state.disguise import is_marked
from autopar.capture.state.journal import Journal
from autopar.capture.state.places import CELL, Kind, Place, Write, referent_tensor
from autopar.errors import CaptureError


class Outcome:
    def __init__(
        self, call: Call, arguments: ArgumentCopy, journal: Journal, fakes: dict[int, Any], reals: dict[int, Any]
    ) -> None:
        """`fakes` and `reals` each give the one by the id of the other."""
        self._call, self._arguments, self._journal = call, arguments, journal
        passed = {id(fakes[id(real)]): real for real in call.tensors}
        self._reals = reals | {key: real for key, real in passed.items() if real.device == fakes[id(real)].device}
        self.results, self.known = Leaves(), Leaves()
        self.nestings: tuple[Nesting, Nesting, Nesting]
        """The output, the writes to the state, and those to the arguments."""

    def take(self, output: Any, writes: list[Write]) -> None:
        paths = self._arguments.paths
        of_arguments = [each for each in writes if id(each.place.owner) in paths]
        self._edited = {paths[id(each.place.owner)] for each in of_arguments}
        self._refuse_aliases(self._edited)
        self.nestings = (
            flatten(output, self.results, self._returned),
            flatten([each for each in writes if id(each.place.owner) not in paths], self.results, self._stored),
            flatten(of_arguments, self.results, self._stored),
        )

    def _refuse_aliases(self, edited: set[Any]) -> None:
        """The trace has worked on a copy of each occurrence."""
        paths = self._arguments.paths.values() if edited else ()
        found = {path: Reference(path=path).resolve([], self._call) for path in paths}
        for path in edited:
            is_twice = any(other is found[path] and each[:-1] != path[:-1] for each, other in found.items())
            if is_twice or id(found[path]) in self._journal.old:
                raise CaptureError("The model changes an argument that it also reaches in another way.")

    def reference(self, value: Any, premises: Premises) -> Reference:
        if (path := self._arguments.paths.get(id(value))) is not None:
            return Reference(path=path)
        number = premises.state.numbers.get(id(value))
        return Reference(value=value) if number is None else Reference(number)

    def _stored(self, value: Any) -> Nesting | None:
        if (real := self._reals.get(id(value))) is not None and (isinstance(real, nn.Parameter) or value.is_leaf):
            return Known(self.known.add(real))
        if (target := referent_tensor(value)) is not None and id(target) in self._reals:
            return Container(None, tuple(flatten(each, self.results, self._stored) for each in _recipe(target)))
        return Known(self.known.add(value)) if id(value) in self._arguments.paths else self._returned(value)

    def _returned(self, value: Any) -> Nesting | None:
        journal, path = self._journal, self._arguments.paths.get(id(value))
        if is_marked(value):
            raise CaptureError("The model returns or stores text that it has made from a tensor.")
        if path is not None and id(value) in self._arguments.plain:
            if not any(each[: len(path)] == path for each in self._edited):
                return Known(self.known.add(value))
        elif path is None and id(value) in journal.old and not isinstance(value, (*SCALARS, tuple, torch.Tensor)):
            return Known(self.known.add(value))
        journal.seen.add(id(value))
        if is_attention_cache(value):
            return DROPPED
        if not self._lasts(value):
            raise CaptureError(f"The model returns or stores a {type(value).__name__} that it has just made.")
        return None

    def _lasts(self, value: Any) -> bool:
        """False for a new object that cannot be taken apart, and may have this run's fakes or its own state."""
        if id(value) in self._journal.old:
            return True
        if isinstance(value, types.MethodType):
            return self._journal.is_old(value.__self__)
        if isinstance(value, types.FunctionType):
            contents = [Place(cell, Kind.MEMBER, CELL).get() for cell in value.__closure__ or ()]
            contents += value.__defaults__ or ()
            return all(
                isinstance(each, (*SCALARS, types.FunctionType)) or self._journal.is_old(each) for each in contents
            )
        return not isinstance(value, nn.Module | types.GeneratorType | torch.Generator | weakref.ref)


def _recipe(target: torch.Tensor) -> list[Any]:
    """For a weak reference, in the form that `take_apart` gives."""
    return [weakref.ref, (target,), None, [], []]
