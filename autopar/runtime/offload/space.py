"""Address space for offloaded tensors: mapped from a private file, or from host memory."""

import mmap
import os
import weakref
from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

# Each mapping costs a file descriptor, so the space grows by at least this share of its size.
_GROWTH = 8


def in_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


@dataclass(eq=False)
class Extent:
    """One mapping. `offset` is its place in the file."""

    memory: mmap.mmap
    offset: int
    address: int
    free: list[tuple[int, int]]
    """Starts and stops, ascending."""
    returned: deque[tuple[int, int]] = field(default_factory=deque)
    """Blocks whose tensors have died. That can happen on any thread at any time, so they wait here."""

    def take(self, nbytes: int) -> int | None:
        if self.returned:
            while self.returned:
                insort(self.free, self.returned.pop())
            merged = self.free[:1]
            for start, stop in self.free[1:]:
                merged[-1:] = [(merged[-1][0], stop)] if merged[-1][1] == start else [merged[-1], (start, stop)]
            self.free = merged
        for position, (start, stop) in enumerate(self.free):
            if stop - start >= nbytes:
                self.free[position : position + 1] = [(start + nbytes, stop)] if stop - start > nbytes else []
                return start
        return None


class Space:
    """Hands out blocks of whole pages. A block is used again only once no tensor shows it."""

    def __init__(self, descriptor: int | None, on_growth: Callable[[Extent], None] | None = None) -> None:
        self._descriptor, self._on_growth = descriptor, on_growth
        self._extents: list[Extent] = []
        self.nbytes = 0

    def grow(self, nbytes: int) -> None:
        """Add zeroed space. Raises `OSError` if there is none."""
        nbytes = in_pages(nbytes)
        if self._descriptor is None:
            memory = mmap.mmap(-1, nbytes)
        else:
            # A write to a hole in a mapped file on a full disk would kill the process with SIGBUS.
            os.posix_fallocate(self._descriptor, self.nbytes, nbytes)
            memory = mmap.mmap(self._descriptor, nbytes, offset=self.nbytes)
        extent = Extent(memory, self.nbytes, np.frombuffer(memory, np.uint8).ctypes.data, [(0, nbytes)])
        if self._on_growth:
            self._on_growth(extent)
        self._extents.append(extent)
        self.nbytes += nbytes

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat tensor with a storage of its own."""
        if not numel:
            return torch.empty(0, dtype=dtype, device="cpu")
        nbytes = in_pages(numel * dtype.itemsize)
        for extent in self._extents:
            if (start := extent.take(nbytes)) is not None:
                block = np.frombuffer(extent.memory, np.uint8, numel * dtype.itemsize, start)
                weakref.finalize(block, extent.returned.append, (start, start + nbytes))
                return torch.frombuffer(block, dtype=dtype)
        self.grow(max(nbytes, self.nbytes // _GROWTH))
        return self.allocate(numel, dtype)

    def find(self, tensor: torch.Tensor) -> Extent | None:
        """The extent in which a plain tensor lies."""
        if not tensor.is_cpu or tensor.layout is not torch.strided or not tensor.numel():
            return None
        address = tensor.data_ptr()
        return next((each for each in self._extents if 0 <= address - each.address < len(each.memory)), None)
