"""Let libraries test masks and positions as they do in eager.

Transformers skips its "no padding" and "not packed" tests for a fake tensor or while torch is compiling, and builds a
dense mask that rules out flash attention. Integer and boolean tensors that follow from the inputs alone can be tested,
so they do not look fake, and a function that is handed only such tensors hears that nothing is being compiled. All
other code stays on its traceable paths, which also keep fake tensors out of its caches.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autopar.torch_private import FakeTensor, no_torch_function, pytree


class Readable(torch.Tensor):
    """The class that a fake tensor has between ops. It stays one object, so views and in-place ops need no care."""

    __torch_function__ = no_torch_function
    tolist = FakeTensor.tolist  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return bool(self.item() if self.dtype is torch.bool else self.item() != 0)

    def item(self) -> Any:
        """A symbolic flag would fail `flag is True` without a word."""
        number = super().item()
        return bool(number) if self.dtype is torch.bool else number

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with as_fakes(pytree.tree_leaves((args, kwargs))):
            return func(*args, **(kwargs or {}))


def reveal(fake: torch.Tensor) -> None:
    if type(fake) is FakeTensor and not (fake.is_floating_point() or fake.is_complex()):
        fake.__class__ = Readable  # type: ignore[assignment]


def conceal(values: Iterable[Any]) -> list[torch.Tensor]:
    """Make plain fakes of the readable ones, and return those."""
    readable = [each for each in values if type(each) is Readable]
    for each in readable:
        each.__class__ = FakeTensor  # type: ignore[assignment]
    return list(readable)


@contextmanager
def as_fakes(values: Iterable[Any]) -> Iterator[None]:
    concealed = conceal(values)
    try:
        yield
    finally:
        for each in concealed:
            each.__class__ = Readable


class IsCompiling(int):
    """What `torch.compiler.is_compiling()` returns: true, except to a function whose tensors are all readable."""

    has_denied = False

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        arguments = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount])
        if {type(each) for each in arguments if isinstance(each, torch.Tensor)} != {Readable}:
            return True
        self.has_denied = True
        return False
