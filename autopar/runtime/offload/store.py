"""Where offloaded tensors live, and how they reach the device and leave it.

A tensor's home in a store is an ordinary CPU tensor with a fixed address, so user code can read and edit it at any
time. Host memory is copied to and from the device. A file is mapped, and a CPU computes on the mapping itself: there
a fetch reads pages in, and an eviction writes them back and drops them.
"""

import ctypes
import errno
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeAlias

import torch

from autopar.errors import AutoparError
from autopar.ir.listing import format_bytes
from autopar.runtime.heap import make_room
from autopar.runtime.offload.space import Extent, Space

Fetch: TypeAlias = Callable[[], torch.Tensor]
"""Waits for a started fetch and gives the tensor on the device."""
_POPULATE_READ, _POPULATE_WRITE = 22, 23
_WRITE_AND_WAIT = 7
_TRIM_BYTES = 2**26
_LOST_WRITES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)
_DISKS: "weakref.WeakSet[DiskStore]" = weakref.WeakSet()


class Store:
    """Host memory, which is pinned and has a copy stream if the device is a GPU."""

    is_mapped = False
    """Whether the device computes on homes themselves."""

    def __init__(self, device: torch.device, space: Space | None = None) -> None:
        self.device = device
        self.read_bytes = self.written_bytes = 0
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and space is None else None
        self._space = space or Space(None, _pin if self._stream else None)

    def _complaint(self, error: OSError) -> str:
        return f"Host memory has no room for offload ({error.strerror}). Use offload='disk', or more nodes."

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AutoparError(self._complaint(error)) from error

    def reserve(self, nbytes: int) -> None:
        if nbytes:
            with self._explained():
                self._space.grow(nbytes)

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        with self._explained():
            return self._space.allocate(numel, dtype)

    def holds(self, tensor: torch.Tensor) -> bool:
        return self._space.find(tensor) is not None

    def put(self, value: torch.Tensor) -> torch.Tensor:
        """A new home that holds `value`, with its dimensions in the same order in memory."""
        order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
        dense = value.detach().permute(order)
        home = self.allocate(value.numel(), value.dtype).view(dense.shape)
        self.write(home, dense)
        return home.permute([order.index(dim) for dim in range(value.ndim)])

    def fetch(self, home: torch.Tensor, to_edit: bool = False) -> Fetch:
        self.read_bytes += home.nbytes
        copy = torch.empty_like(home, device=self.device)
        if self._stream is None:
            copy.copy_(home)
            return lambda: copy
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            copy.copy_(home, non_blocking=True)
        copy.record_stream(self._stream)
        done = self._stream.record_event()

        def wait() -> torch.Tensor:
            # The host waits too: it may edit the home next, and must not allocate many chunks ahead of the GPU.
            done.synchronize()
            return copy

        return wait

    def read_into(self, target: torch.Tensor, home: torch.Tensor) -> None:
        self.read_bytes += home.nbytes
        target.copy_(home)
        self.release(home)

    def write(self, home: torch.Tensor, value: torch.Tensor) -> None:
        """Evict `value` to its home. The host may read that after `flush`."""
        self.written_bytes += home.nbytes
        if self._stream is None or not value.is_cuda:
            home.data.copy_(value)
            return
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            home.data.copy_(value, non_blocking=True)
        value.record_stream(self._stream)

    def release(self, home: torch.Tensor) -> None:
        """Give up what reading or editing a home in place has brought into memory."""

    def flush(self) -> None:
        if self._stream:
            self._stream.synchronize()


def _pin(extent: Extent) -> None:
    """Torch's own pinned allocator rounds each block up to a power of two."""
    runtime: Any = torch.cuda.cudart()
    if code := int(runtime.cudaHostRegister(extent.address, len(extent.memory), 0)):
        raise OSError(0, f"CUDA error {code} on pinning {format_bytes(len(extent.memory))}")
    weakref.finalize(extent.memory, runtime.cudaHostUnregister, extent.address).atexit = False


@cache
def _libc() -> Any:
    """Python's own `madvise` holds the interpreter lock while it waits for the disk."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    libc.sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return libc


class DiskStore(Store):
    """One file without a name: nobody else can open it, and it goes when the process does, however that ends."""

    def __init__(self, device: torch.device, folder: str | os.PathLike[str] | None) -> None:
        if sys.platform != "linux":
            raise AutoparError("offload='disk' needs Linux. Use offload='cpu'.")
        self._folder = os.path.expanduser(folder or tempfile.gettempdir())
        self._wanted_bytes = self._untrimmed_bytes = 0
        with self._explained():
            os.makedirs(self._folder, 0o700, exist_ok=True)
            with tempfile.TemporaryFile(prefix="autopar-", dir=self._folder) as file:
                self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        super().__init__(device, Space(self._descriptor))
        self.is_mapped = device.type == "cpu"
        self._reader, self._writer = (ThreadPoolExecutor(1, f"autopar-{each}") for each in ("fetch", "evict"))
        self._failure: OSError | None = None
        _DISKS.add(self)

    def _complaint(self, error: OSError) -> str:
        size = f" with room for {format_bytes(self._wanted_bytes)} or more per rank" if self._wanted_bytes else ""
        return (
            f"Offload cannot write to offload_dir={self._folder!r} ({error.strerror}). Give a writable folder{size}, "
            "or a larger memory_budget."
        )

    def reserve(self, nbytes: int) -> None:
        self._wanted_bytes += nbytes
        super().reserve(nbytes)

    def _pages(self, home: torch.Tensor) -> tuple[Extent, int, int] | None:
        """The start and length of a home's pages in their extent. Advice on any other memory could wipe it."""
        if (extent := self._space.find(home)) is None:
            return None
        first = home.data_ptr() - extent.address
        start = first - first % mmap.PAGESIZE
        return extent, start, min(first + home.nbytes, len(extent.memory)) - start

    def fetch(self, home: torch.Tensor, to_edit: bool = False) -> Fetch:
        self.read_bytes += home.nbytes
        pages = self._pages(home)
        reading = pages and self._reader.submit(_read_in, *pages, to_edit and self.is_mapped)

        def wait() -> torch.Tensor:
            if reading:
                reading.result()
            if self.is_mapped:
                return home.data
            copy = home.to(self.device)
            self.release(home)
            return copy

        return wait

    def write(self, home: torch.Tensor, value: torch.Tensor) -> None:
        self.written_bytes += home.nbytes
        extent = self._space.find(home)
        if extent and home.is_contiguous() and value.data_ptr() != home.data_ptr():
            # A write through the mapping would first read the old contents from the disk.
            dense = value.detach().to("cpu", home.dtype).resolve_conj().resolve_neg().contiguous()
            left = memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
            offset = extent.offset + home.data_ptr() - extent.address
            with self._explained():
                while left:
                    count = os.pwrite(self._descriptor, left, offset)
                    left, offset = left[count:], offset + count
            self._trim(dense.nbytes)
        elif not home.is_set_to(value.to(home.device)):
            home.data.copy_(value)
        self.release(home)

    def _trim(self, evicted_bytes: int) -> None:
        """Glibc keeps the memory of evicted tensors, and small allocations break it up so that it is not used again."""
        self._untrimmed_bytes += evicted_bytes
        if self.is_mapped and self._untrimmed_bytes >= _TRIM_BYTES:
            make_room(self._untrimmed_bytes)
            self._untrimmed_bytes = 0

    def release(self, home: torch.Tensor) -> None:
        if pages := self._pages(home):
            extent, start, length = pages
            _libc().madvise(extent.address + start, length, mmap.MADV_DONTNEED)
            with suppress(RuntimeError):  # No work is taken once Python is exiting, and the file is about to go.
                self._writer.submit(self._write_out, extent.offset + start, length)

    def _write_out(self, offset: int, length: int) -> None:
        if _libc().sync_file_range(self._descriptor, offset, length, _WRITE_AND_WAIT):
            code = ctypes.get_errno()
            self._failure = OSError(code, os.strerror(code)) if code in _LOST_WRITES else self._failure
        os.posix_fadvise(self._descriptor, offset, length, os.POSIX_FADV_DONTNEED)

    def flush(self) -> None:
        if self._failure:
            raise AutoparError(self._complaint(self._failure)) from self._failure


def _read_in(extent: Extent, start: int, length: int, to_edit: bool) -> None:
    if _libc().madvise(extent.address + start, length, _POPULATE_WRITE if to_edit else _POPULATE_READ):
        _libc().madvise(extent.address + start, length, mmap.MADV_WILLNEED)  # Linux before 5.14.


def has_disk_stores() -> bool:
    return bool(_DISKS)


def release(tensor: torch.Tensor) -> None:
    """For code that has used a plain tensor which may lie in a mapped file."""
    for store in _DISKS:
        store.release(tensor)


def open_stores(
    reserved_bytes: Mapping[str, int], device: torch.device, folder: str | os.PathLike[str] | None
) -> dict[str, Store]:
    """By tier, a store with that much space."""
    stores = {tier: DiskStore(device, folder) if tier == "disk" else Store(device) for tier in reserved_bytes}
    for tier, store in stores.items():
        store.reserve(reserved_bytes[tier])
    return stores
