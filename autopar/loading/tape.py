"""Record initialisers on fake tensors, and later compute one tensor's value alone.

Each random op has a seed of its own, so a value does not depend on which others are computed, or in which order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from autopar.heap import transient
from autopar.torch_private import (
    DATA_DEPENDENT_ERRORS,
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    pytree,
    unset_fake_temporarily,
    written_arguments,
)

_OVERWRITING = {"normal_", "uniform_", "fill_", "zero_", "copy_", "random_", "bernoulli_"}
_UNDEFINED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_READING_NOTHING = {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones"}


@dataclass(frozen=True)
class View:
    """Where a tensor lies in one of the tape's storages."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    arguments: Any
    results: list[View | None]
    """Per tensor that the function returns, its place if it is a new one."""
    reads: set[int]
    writes: set[int]
    replaces: set[int]
    """The storages whose earlier contents no longer matter."""
    seed: int


class Tape(TorchDispatchMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._mode = seed, FakeTensorMode(allow_non_fake_inputs=True)
        self._steps: list[_Step] = []
        self._storages: dict[int, torch.UntypedStorage] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"), self._mode, self:
            yield

    def stand_in(self, like: torch.Tensor, value: Callable[[], torch.Tensor] | None) -> torch.Tensor:
        """A fake tensor that starts as `value()`, or undefined."""
        with self._mode:
            fake = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        if value:
            self._add(lambda: value().to("cpu", copy=True), ((), {}), [self.view(fake)], set(), set(), set(), 0)
        return fake

    def view(self, fake: torch.Tensor) -> View:
        storage = fake.untyped_storage()
        self._storages[id(storage)] = storage
        return View(id(storage), fake.dtype, tuple(fake.shape), fake.stride(), int(fake.storage_offset()))

    def _add(
        self,
        function: Any,
        arguments: Any,
        results: list[View | None],
        reads: set[int],
        writes: set[int],
        replaces: set[int],
        seed: int,
    ) -> None:
        new = {each.storage for each in results if each}
        seed += len(self._steps)
        self._steps.append(_Step(function, arguments, results, reads, writes | new, replaces | new, seed % 2**63))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        with unset_fake_temporarily():
            arguments = pytree.tree_map_only(
                torch.Tensor,
                lambda each: self.view(each) if isinstance(each, FakeTensor) else each.clone(),
                (args, kwargs),
            )
        try:
            out = func(*args, **kwargs)
        except DATA_DEPENDENT_ERRORS:
            with unset_fake_temporarily():
                args, kwargs = pytree.tree_map_only(View, self.value, arguments)
                out = func(*args, **kwargs)
            return pytree.tree_map_only(torch.Tensor, lambda real: self.stand_in(real, lambda: real), out)
        name = func.overloadpacket.__name__
        given = [each for each in pytree.tree_leaves(arguments) if isinstance(each, View)]
        reads = {each.storage for each in given}
        views = [self.view(each) for each in pytree.tree_leaves(out) if isinstance(each, torch.Tensor)]
        results = [None if each.storage in reads else each for each in views]
        written = written_arguments(func, args, kwargs)
        writes = {self.view(each).storage for each in written}
        if name in _UNDEFINED or not (writes or any(results)):
            return out
        replaces = set()
        if name in _OVERWRITING and written[0].nbytes == written[0].untyped_storage().nbytes():
            replaces, reads = writes, {each.storage for each in given[1:]}
        generator = kwargs.get("generator")
        seed = self._seed if generator is None else generator.initial_seed()
        self._add(func, arguments, results, set() if name in _READING_NOTHING else reads, writes, replaces, seed)
        return out

    def _history(self, view: View) -> tuple[list[_Step], set[int]]:
        """The steps that lead to a value, and the storages whose undefined contents they may pass on."""
        needed, steps = {view.storage}, []
        for step in reversed(self._steps):
            if not needed.isdisjoint(step.writes):
                steps.append(step)
                needed = needed - step.replaces | step.reads
        return steps[::-1], needed

    def is_defined(self, view: View) -> bool:
        steps, undefined = self._history(view)
        if not undefined or 0 in view.shape:
            return True
        # Writes to slices may add up to the whole, and then it does not matter what was there before.
        return bool(steps) and torch.equal(self.value(view, 0), self.value(view, 1))

    def value(self, view: View, filler: int = 0) -> torch.Tensor:
        steps, undefined = self._history(view)
        memory: dict[int, torch.Tensor] = {}

        def tensor(place: View) -> torch.Tensor:
            if place.storage not in memory:
                numel = -(-self._storages[place.storage].nbytes() // place.dtype.itemsize)
                memory[place.storage] = transient([numel], place.dtype)
                if place.storage in undefined:
                    memory[place.storage].fill_(filler)
            return memory[place.storage].view(place.dtype).as_strided(place.shape, place.stride, place.offset)

        def real(argument: Any) -> Any:
            if isinstance(argument, View):
                return tensor(argument)
            if isinstance(argument, torch.Tensor):
                return argument.to("cpu", copy=True)
            if isinstance(argument, torch.device):
                return torch.device("cpu")
            return None if isinstance(argument, torch.Generator) else argument

        def run(step: _Step) -> None:
            torch.default_generator.manual_seed(step.seed)
            args, kwargs = pytree.tree_map(real, step.arguments)
            made = [each for each in pytree.tree_leaves(step.function(*args, **kwargs)) if torch.is_tensor(each)]
            for place, result in zip(step.results, made, strict=True):
                if place:
                    tensor(place).copy_(result)

        last_use = {storage: step for step in steps for storage in step.reads | step.writes}
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            for step in steps:
                run(step)
                for storage in [each for each in memory if each != view.storage and last_use.get(each, step) is step]:
                    del memory[storage]
        return tensor(view)
