"""What comes of tracing a call."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autopar.capture.call import Call
from autopar.capture.nesting import (
    Nesting,
    leaves_in,
    unflatten,
)
from autopar.capture.premises import Premises, Reference
from autopar.capture.state.places import Write
from autopar.capture.value_guards import ValueGuards
from autopar.errors import CaptureError
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.torch_private import memory_format_of

_REMEMBERED_SHAPES = 4096


class Untraceable(CaptureError):
    """No graph stands for the calls for which `premises` hold."""

    premises: Premises


@dataclass(frozen=True)
class Trace:
    """A program, the calls for which it is right, and how to turn its results into the model's output."""

    program: Program
    premises: Premises
    sizes: tuple[tuple[int | str, ...], ...]
    """Per argument and dimension, the fixed size or the name of a symbolic one."""
    guard: Any
    value_guards: ValueGuards
    returned: Nesting
    state_writes: Nesting
    argument_writes: Nesting
    references: tuple[Reference, ...]
    """To the objects that those three know, and then to the tensors of the model's state that the program reads."""
    held_count: int
    constants: list[torch.Tensor]
    """The tensors that the model made from Python values."""
    edited: dict[int, str]
    """The arguments that the model changes in place, each with the line that does it."""
    known: Sequence[Any] = ()
    """What `references` lead to in one particular call."""
    _verdicts: dict[Any, bool] = field(default_factory=dict)

    def accepts(self, shapes: tuple[torch.Size, ...]) -> bool:
        if shapes not in self._verdicts:
            if len(self._verdicts) >= _REMEMBERED_SHAPES:
                self._verdicts.clear()
            values: dict[str, int] = {}
            self._verdicts[shapes] = all(
                size == (values.setdefault(traced, size) if isinstance(traced, str) else traced)
                for shape, sizes in zip(shapes, self.sizes, strict=True)
                for size, traced in zip(shape, sizes, strict=True)
            ) and self.guard(list(values.values()))
        return self._verdicts[shapes]

    def bound(self, objects: list[Any], call: Call) -> "Trace":
        return replace(self, known=[each.resolve(objects, call) for each in self.references])

    def variables(self, call: Call) -> list[torch.Tensor]:
        """The program's inputs up to the constants."""
        return [*call.tensors, *self.known[len(self.references) - self.held_count :]]

    def inputs(self, call: Call) -> list[torch.Tensor]:
        return [*self.variables(call), *self.constants]

    def refuse_unsafe_edits(self, call: Call) -> None:
        """A trace takes each input for a dense tensor with memory of its own."""
        for index, source in self.edited.items():
            tensor, own = call.tensors[index], _addresses(call.tensors[index])
            others = (_addresses(each) for each in self.variables(call) if each is not tensor)
            is_shared = any(max(own.start, each.start) < min(own.stop, each.stop) for each in others)
            if is_shared or not tensor.is_contiguous(memory_format=memory_format_of(tensor)):
                raise CaptureError(f"The model edits an input that has gaps or overlaps another one ({source}).")

    def output(self, results: Sequence[Any]) -> Any:
        return unflatten(self.returned, results, self.known)

    def outcome(self, results: Sequence[Any]) -> tuple[Any, list[Write]]:
        """Forward's output, and what it does to Python's state and to its arguments."""
        made: dict[int, Any] = {}
        nestings = (self.returned, self.state_writes, self.argument_writes)
        output, of_state, of_arguments = (unflatten(each, results, self.known, made) for each in nestings)
        return output, [*of_state, *of_arguments]

    def writes_without_results(self) -> list[Write]:
        """Those to the state, where none of them stores a result."""
        return unflatten(self.state_writes, (), self.known)

    @property
    def stored(self) -> set[int]:
        """The results that forward stores in the state, or in its arguments without returning them."""
        return {*leaves_in(self.state_writes)} | {*leaves_in(self.argument_writes)}.difference(leaves_in(self.returned))

    @property
    def draws(self) -> bool:
        return any(facts(node).draw is not None for node in self.program.nodes)


def _addresses(tensor: torch.Tensor) -> range:
    if type(tensor) is not torch.Tensor or not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())
