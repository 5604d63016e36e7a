"""The ops that lead to one tensor's value, as data that any rank can replay on its CPU.

A random op carries the state that its generator had, so a value does not depend on which others are computed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from autopar.runtime.heap import transient
from autopar.torch_private import pytree, without_dispatch_modes

_FILLER = 0x40
"""As every byte of a float, it gives an ordinary number other than zero."""


@dataclass(frozen=True)
class View:
    """Where a tensor lies in a numbered storage."""

    storage: int
    storage_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conj: bool

    def of(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.stride)
        return tensor.conj() if self.is_conj else tensor


@dataclass(frozen=True, eq=False)
class Step:
    op: str
    """Its name in `torch.ops`."""
    arguments: Any
    """Positional and keyword arguments, with a `View` for each tensor that is not a constant."""
    results: tuple[View | None, ...]
    """Per value that the op returns, its place if it is a new tensor."""
    default_dtype: torch.dtype
    generator_state: bytes | None
    is_grad_enabled: bool = False
    """Some kernels, such as oneDNN's LSTM, round in another way for training."""

    def leaves(self, kind: type) -> list[Any]:
        return [each for each in pytree.tree_leaves((self.arguments, self.results)) if isinstance(each, kind)]


@dataclass(frozen=True, eq=False)
class Recipe:
    steps: tuple[Step, ...]
    view: View
    reads_blank: bool
    """Whether a step, or the result, may read memory that nothing has set."""

    @property
    def constant_bytes(self) -> int:
        return sum(each.nbytes for step in self.steps for each in step.leaves(torch.Tensor))

    def value(self, filler: int = 0) -> torch.Tensor:
        """Memory that nothing sets holds `filler` in each byte."""
        with replaying():
            return self._replay(filler)

    def generator_state(self) -> torch.Tensor:
        """As the last step leaves it."""
        with replaying():
            self._replay(0)
            return torch.default_generator.get_state()

    def is_defined(self) -> bool:
        if not self.reads_blank or 0 in self.view.shape:
            return True
        # Writes to slices may add up to the whole, and then it does not matter what was there before.
        return bool(self.steps) and torch.equal(self.value(), self.value(_FILLER))

    def _replay(self, filler: int) -> torch.Tensor:
        memory = _Memory(filler)
        last_use = {view.storage: step for step in self.steps for view in step.leaves(View)}
        for step in self.steps:
            _run(step, memory)
            for view in step.leaves(View):
                if last_use[view.storage] is step and view.storage != self.view.storage:
                    memory.storages.pop(view.storage, None)
        return memory.tensor(self.view)


@contextmanager
def replaying() -> Iterator[None]:
    """Compute on plain CPU tensors whatever the caller has switched on, and leave torch's settings as they were."""
    default_dtype = torch.get_default_dtype()
    with without_dispatch_modes(), torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            with torch.autocast("cpu", enabled=False):
                yield
        finally:
            torch.set_default_dtype(default_dtype)


class _Memory:
    def __init__(self, filler: int) -> None:
        self.storages: dict[int, torch.UntypedStorage] = {}
        self._filler = filler

    def tensor(self, view: View) -> torch.Tensor:
        earlier = self.storages.get(view.storage)
        if earlier is None or earlier.nbytes() < view.storage_bytes:
            data = transient([view.storage_bytes], torch.uint8).fill_(self._filler)
            if earlier is not None:  # It was resized.
                data[: earlier.nbytes()] = data.new_empty(0).set_(earlier)
            self.storages[view.storage] = data.untyped_storage()
        return view.of(self.storages[view.storage])

    def keep(self, view: View, result: torch.Tensor) -> None:
        storage = result.untyped_storage()
        found = (storage.nbytes(), result.dtype, result.stride(), result.storage_offset(), result.is_conj())
        if found == (view.storage_bytes, view.dtype, view.stride, view.offset, view.is_conj):
            self.storages[view.storage] = storage
        else:
            self.tensor(view).copy_(result)


def _run(step: Step, memory: _Memory) -> None:
    torch.set_default_dtype(step.default_dtype)
    torch.set_grad_enabled(step.is_grad_enabled)
    if step.generator_state:
        torch.default_generator.set_state(torch.frombuffer(bytearray(step.generator_state), dtype=torch.uint8))
    args, kwargs = pytree.tree_map_only(View, memory.tensor, step.arguments)
    results = pytree.tree_leaves(attrgetter(step.op)(torch.ops)(*args, **kwargs))
    for view, result in zip(step.results, results, strict=True):
        # A kernel's workspace is empty on the meta device, and may be left out without autograd.
        if view and view.storage_bytes and result is not None:
            memory.keep(view, result)
