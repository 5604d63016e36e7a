"""Return the memory of tensors that were only passing through."""

import ctypes
import gc
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_WORTH_TRIMMING_BYTES = 2**20


@cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def transient(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    """An empty tensor. A large one on the host bypasses the allocator, so its pages go as soon as it does."""
    nbytes = math.prod(shape) * dtype.itemsize
    if torch.device(device).type != "cpu" or nbytes < _WORTH_TRIMMING_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)


def make_room(nbytes: int) -> None:
    """Glibc keeps freed blocks of up to 32 MiB and seldom reuses aligned ones, so they would add up to the model."""
    if nbytes >= _WORTH_TRIMMING_BYTES and (trim := _malloc_trim()):
        trim(0)


@contextmanager
def collector_paused() -> Iterator[None]:
    """While a graph grows, each full collection walks all of it and frees nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
