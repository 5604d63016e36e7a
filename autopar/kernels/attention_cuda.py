"""The blocks of a mask on a GPU: all full ones and all causal ones in one variable-length flash call each.

The efficient kernel takes the masked blocks, and all blocks of a type or a head size that flash refuses.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autopar.kernels.masks import Block, Kind

aten = torch.ops.aten
_BIAS_ALIGNMENT = 8
_LOGSUMEXP_ALIGNMENT = 32


def is_used(query: Tensor) -> bool:
    return not query.is_cpu


def has_flash(query: Tensor, value: Tensor) -> bool:
    size = query.shape[3]
    fits = query.dtype.itemsize == 2 and size == value.shape[3] and size % 8 == 0 and size <= 256
    return fits and torch.backends.cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(query.device)[0] >= 8


def aligned_rows(bias: Tensor | None) -> Tensor | None:
    """Efficient attention reads its bias in aligned blocks. A gather, a message or a fetch undoes torch's padding."""
    if bias is None:
        return None
    *row_strides, stride = bias.stride()
    if stride == 1 and all(each % _BIAS_ALIGNMENT == 0 for each in (bias.storage_offset(), *row_strides)):
        return bias
    distinct = bias[tuple(slice(1) if each == 0 else slice(None) for each in row_strides)]
    length = bias.shape[-1]
    padded = bias.new_zeros(*distinct.shape[:-1], length + -length % _BIAS_ALIGNMENT)
    return padded[..., :length].copy_(distinct).expand(bias.shape)


def _whole_bias(bias: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    return None if bias is None else aligned_rows(bias.expand(*query.shape[:3], key.shape[2]))


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    """The efficient kernel takes no grouped keys."""
    repeats = query.shape[1] // tensor.shape[1]
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, 1)


def attend(tile: Sequence[Tensor], bias: Tensor | None, is_causal: bool, scale: float | None) -> tuple[Tensor, Tensor]:
    query, key, value = (_for_each_head(each, tile[0]) for each in tile)
    output, logsumexp, _, _ = aten._scaled_dot_product_efficient_attention(
        query, key, value, _whole_bias(bias, query, key), True, 0.0, is_causal, scale=scale
    )
    return output, logsumexp[..., : query.shape[2]]


def differentiate(tile: Sequence[Tensor], bias: Tensor | None, is_causal: bool, scale: float | None) -> list[Tensor]:
    gradient, query, key, value, out, logsumexp = tile
    logsumexp = functional.pad(logsumexp, (0, -query.shape[2] % _LOGSUMEXP_ALIGNMENT), value=torch.inf).contiguous()
    unused = torch.zeros((), dtype=torch.int64, device="cpu")
    repeated, bias = [_for_each_head(each, query) for each in (key, value)], _whole_bias(bias, query, key)
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    saved, wanted = (out, logsumexp, unused, unused), [True, True, True, False]
    by_query, *others, _ = aten._scaled_dot_product_efficient_attention_backward(
        gradient, query, *repeated, bias, *saved, 0.0, wanted, is_causal, scale=scale
    )
    return [by_query, *(each.unflatten(1, (key.shape[1], -1)).sum(2, dtype=logsumexp.dtype) for each in others)]


class _Runs:
    """Runs of positions, which the flash kernel takes side by side."""

    def __init__(self, runs: Sequence[tuple[int, int, int]], device: torch.device) -> None:
        samples, starts, ends = np.array(runs).T
        offsets = np.append(0, np.cumsum(lengths := ends - starts))
        positions = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        self.longest = int(lengths.max())
        self.offsets, self._samples, self._positions = (
            torch.tensor(each, device="cpu").to(device, non_blocking=True)
            for each in (offsets.astype(np.int32), np.repeat(samples, lengths), positions)
        )

    def take(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2)[self._samples, self._positions].contiguous()

    def put(self, tensor: Tensor, rows: Tensor, adds: bool = False) -> None:
        tensor.transpose(1, 2).index_put_((self._samples, self._positions), rows.to(tensor.dtype), adds)


class Group:
    """Blocks of one kind."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        self._queries = queries = _Runs([(each.sample, each.first_query, each.query_end) for each in blocks], device)
        self._keys = keys = _Runs([(each.sample, each.first_key, each.key_end) for each in blocks], device)
        is_causal = blocks[0].kind == Kind.CAUSAL
        self._options: tuple[Any, ...] = (queries.offsets, keys.offsets, queries.longest, keys.longest, 0.0, is_causal)

    def _inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        return self._queries.take(query), self._keys.take(key), self._keys.take(value)

    def attend(self, inputs: Sequence[Tensor], output: Tensor, logsumexp: Tensor, scale: float | None) -> None:
        rows, sums, *_ = aten._flash_attention_forward(*self._inputs(*inputs), *self._options, False, scale=scale)
        self._queries.put(output, rows)
        self._queries.put(logsumexp, sums.t())

    def differentiate(self, saved: Sequence[Tensor], gradients: Sequence[Tensor], scale: float | None) -> None:
        gradient, query, key, value, out, logsumexp = saved
        take, unused = self._queries.take, query.new_zeros(2, dtype=torch.int64).view(torch.uint64)
        tensors = (take(gradient), *self._inputs(query, key, value), take(out), take(logsumexp).t().contiguous())
        terms = aten._flash_attention_backward(*tensors, *self._options, unused, query.new_empty(0), scale=scale)
        self._queries.put(gradients[0], terms[0])
        for total, term in zip(gradients[1:], terms[1:], strict=True):
            self._keys.put(total, term, adds=True)


_group = lru_cache(maxsize=16)(Group)
"""Every layer has the same blocks."""


def grouped(blocks: Sequence[Block], query: Tensor, value: Tensor) -> tuple[list[Group], Sequence[Block]]:
    """The groups for the flash kernel, and the blocks that are left."""
    if not is_used(query) or not has_flash(query, value):
        return [], blocks
    full, causal, masked = (tuple(each for each in blocks if each.kind == kind) for kind in Kind)
    return [_group(each, query.device) for each in (full, causal) if each], masked
