"""A kernel that reads and writes through raw pointers. Only a machine with a GPU imports this."""

import torch
import triton
import triton.language as tl

_BLOCK = 256


@triton.jit
def _copy(source, target, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + offsets, tl.load(source + offsets, mask=offsets < count), mask=offsets < count)


def copy(source: torch.Tensor, target: torch.Tensor) -> None:
    _copy[(triton.cdiv(source.numel(), _BLOCK),)](source, target, source.numel(), block=_BLOCK)
