"""Local computations on split tensors that ATen has no op for. Emitted graphs call them as they are.

Those that replace an ATen op take its arguments after `span`: this rank's first row or class, how many it has, and
how many there are.
"""

from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.ops import MEAN
from autopar.ir.split import Split

aten = torch.ops.aten
_ELSEWHERE = -100


def take(whole: torch.Tensor, split: Sequence[Any], rank: int, ranks: int) -> torch.Tensor:
    return Split(*split).take(whole, rank, ranks)


def pad(local: torch.Tensor, shape: Sequence[int], split: Sequence[Any], rank: int, ranks: int) -> torch.Tensor:
    """This rank's part among zeros: the ranks' results add up to the whole."""
    whole = local.new_zeros(shape)
    Split(*split).put(whole, local, rank, ranks)
    return whole


def _wide(dtype: torch.dtype) -> torch.dtype:
    """What torch's kernels keep a sum in. In fp16, a sum overflows long before its mean does."""
    return torch.promote_types(dtype, torch.float32)


def split_mean(count: int, local: torch.Tensor, *dims: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    dtype = dtype or local.dtype
    return (torch.sum(local, *dims, dtype=_wide(dtype)) / count).to(dtype)


def _is_elsewhere(indices: torch.Tensor, span: Sequence[int]) -> torch.Tensor:
    """An index that is out of range for every rank is not elsewhere, so that it fails as it would in one process."""
    first, count, size = span
    return ((indices >= 0) & (indices < first)) | ((indices >= first + count) & (indices < size))


def split_embedding(span: Sequence[int], weight: torch.Tensor, indices: torch.Tensor, *options: Any) -> torch.Tensor:
    elsewhere = _is_elsewhere(indices, span)
    rows = aten.embedding(weight, (indices - span[0]).masked_fill_(elsewhere, 0))
    return rows.masked_fill_(elsewhere.unsqueeze(-1), 0)


def split_embedding_backward(
    span: Sequence[int], gradient: torch.Tensor, indices: torch.Tensor, size: int, padding: int, by_frequency: bool
) -> torch.Tensor:
    first, count, _ = span
    local = (indices - first).masked_fill_(_is_elsewhere(indices, span) | (indices == padding), count)
    return aten.embedding_dense_backward(gradient, local, count + 1, count, by_frequency)[:count]


def _local_classes(span: Sequence[int], target: torch.Tensor, weight: torch.Tensor | None, ignore: int) -> Any:
    first, count, _ = span
    invalid = (target < 0) & (target != ignore)
    local = (target - first).masked_fill_(invalid, -1)
    local.masked_fill_(_is_elsewhere(target, span) | (target == ignore), _ELSEWHERE)
    return local, None if weight is None else weight[first : first + count]


def split_nll_loss(
    span: Sequence[int],
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of the loss, and the whole total weight."""
    classes = _local_classes(span, target, weight, ignore)
    forward = aten.nll_loss2d_forward if scores.dim() > 2 else aten.nll_loss_forward
    loss, _ = forward(scores, *classes, 0, _ELSEWHERE)
    counted, wide = target != ignore, _wide(scores.dtype)
    total = counted.sum() if weight is None else (weight[target * counted] * counted).sum(dtype=wide)
    if reduction:
        loss = loss.sum(dtype=wide)
    return (loss / total if reduction == MEAN else loss).to(scores.dtype), total.to(scores.dtype)


def split_nll_loss_backward(
    span: Sequence[int],
    gradient: torch.Tensor,
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore: int,
    total: torch.Tensor,
) -> torch.Tensor:
    classes = _local_classes(span, target, weight, ignore)
    backward = aten.nll_loss2d_backward if scores.dim() > 2 else aten.nll_loss_backward
    return backward(gradient, scores.contiguous(), *classes, reduction, _ELSEWHERE, total)


def positions(like: torch.Tensor, count: int, dim: int) -> torch.Tensor:
    return torch.arange(count, device=like.device).view([-1 if each == dim else 1 for each in range(4)])
