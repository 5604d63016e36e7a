"""Decide, before a graph runs, whether a call's values take the branches that were traced.

A guard repeats the few ops that led from the inputs to the model's tests, such as "no padding". Inputs on the host are
tested there. Otherwise the answers of all of a call's guards come from the device in one transfer.
"""

from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import sympy
import torch
from torch import fx

from autopar.torch_private import PythonReferenceAnalysis, sympy_interp

Answer = TypeVar("Answer")
Evaluation: TypeAlias = Generator[list[torch.Tensor], list[Any], Answer]
"""Yields tensors of one element, and is sent their numbers."""
Choices: TypeAlias = tuple[tuple[Hashable, bool | int], ...]
"""The answers that the model's code got about its inputs' values, each with the place where it asked."""


@dataclass(frozen=True)
class Value:
    """The result of the step at this position."""

    position: int


@dataclass(frozen=True)
class Input:
    index: int


@dataclass(frozen=True)
class Op:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sizes: tuple[tuple[sympy.Symbol, tuple[int, ...]], ...]
    """The data-dependent sizes of its result, each with its place."""
    waits: bool
    """Whether it needs a number read so far, or could index out of range where an earlier test fails."""


@dataclass(frozen=True)
class Read:
    symbol: sympy.Symbol
    value: Value


@dataclass(frozen=True)
class Condition:
    expression: sympy.Basic


Instruction: TypeAlias = Input | Op | Read | Condition


@dataclass(frozen=True, eq=False)
class ValueGuard:
    steps: tuple[Instruction, ...] = ()
    sizes: tuple[tuple[sympy.Symbol, int, int], ...] = ()
    """Each symbolic size, with its tensor and dimension."""
    edits: bool = False
    """Whether a step works in place."""

    @cached_property
    def inputs(self) -> list[int]:
        return [step.index for step in self.steps if isinstance(step, Input)]

    def device(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        return next((tensors[index].device for index in self.inputs if not tensors[index].is_cpu), torch.device("cpu"))

    def run(self, tensors: Sequence[torch.Tensor]) -> Evaluation[dict[sympy.Symbol, Any] | None]:
        """The number of each symbol, or None if a condition fails."""
        device = self.device(tensors)
        numbers: dict[sympy.Symbol, Any] = {symbol: tensors[index].shape[dim] for symbol, index, dim in self.sizes}
        values: dict[int, Any] = {}
        unread: dict[sympy.Symbol, torch.Tensor] = {}
        untested: list[Condition] = []

        def catch_up() -> Evaluation[bool]:
            if unread:
                numbers.update(zip(unread, (yield list(unread.values())), strict=True))
            holds = all(evaluate(each.expression, numbers) for each in untested)
            unread.clear()
            untested.clear()
            return holds

        def lookup(argument: Any) -> Any:
            if isinstance(argument, Value):
                return values[argument.position]
            if isinstance(argument, sympy.Basic):
                return evaluate(argument, numbers)
            return device if isinstance(argument, torch.device) else argument

        for position, step in enumerate(self.steps):
            if isinstance(step, Input):
                values[position] = tensors[step.index].detach().to(device, copy=self.edits).contiguous()
            elif isinstance(step, Read):
                unread[step.symbol] = lookup(step.value).clone()
            elif isinstance(step, Condition):
                untested.append(step)
            else:
                if step.waits and not (yield from catch_up()):
                    return None
                args, kwargs = fx.node.map_aggregate((step.args, step.kwargs), lookup)  # type: ignore[misc]
                try:
                    with torch.autocast(device.type, enabled=False):
                        values[position] = step.target(*args, **kwargs)
                except (RuntimeError, IndexError):
                    if (yield from catch_up()):
                        raise
                    return None  # The model would not have come this far.
                numbers.update({symbol: _size_at(values[position], path) for symbol, path in step.sizes})
        return numbers if (yield from catch_up()) else None


@dataclass(frozen=True)
class ValueGuards:
    """All of a trace's conditions, and those that its graph does not check too."""

    everything: ValueGuard = ValueGuard()
    branches: ValueGuard = ValueGuard()
    choices: Choices = ()
    of_pieces: ValueGuard = ValueGuard()
    """What is left to test of a micro-batch whose whole batch made these choices."""

    def run(self, tensors: Sequence[torch.Tensor]) -> Evaluation[dict[sympy.Symbol, Any] | None]:
        is_free = self.everything.device(tensors).type == "cpu"
        return (self.everything if is_free else self.branches).run(tensors)


def evaluate(expression: Any, numbers: dict[sympy.Symbol, Any]) -> Any:
    return sympy_interp(PythonReferenceAnalysis, numbers, expression)


def run_together(evaluations: Sequence[Evaluation[Answer]]) -> list[Answer]:
    """Each one's answer. What they ask for at one time is read in one transfer."""
    answers: dict[int, Answer] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(evaluations)))
    while replies:
        requests: dict[int, list[torch.Tensor]] = {}
        for index, reply in replies.items():
            try:
                requests[index] = evaluations[index].send(reply)
            except StopIteration as end:
                answers[index] = end.value
        numbers = iter(read_numbers([each for request in requests.values() for each in request]) if requests else ())
        replies = {index: [next(numbers) for _ in request] for index, request in requests.items()}
    return [answers[index] for index in range(len(evaluations))]


def read_numbers(scalars: Sequence[torch.Tensor]) -> list[Any]:
    numbers: dict[int, Any] = {}
    for device in {each.device for each in scalars}:
        here = {index: each for index, each in enumerate(scalars) if each.device == device}
        # As bytes, so that numbers of any dtype share the transfer and lose nothing.
        data = torch.cat([each.reshape(1).view(torch.uint8) for each in here.values()]).cpu()
        parts = data.split([each.element_size() for each in here.values()])
        for (index, scalar), part in zip(here.items(), parts, strict=True):
            number = part.clone().view(scalar.dtype).item()
            numbers[index] = int(number) if scalar.dtype is torch.bool else number
    return [numbers[index] for index in range(len(scalars))]


def _size_at(value: Any, path: tuple[int, ...]) -> int:
    for index in path:
        value = value.shape[index] if isinstance(value, torch.Tensor) else value[index]
    return value
