"""What the chunked loss runs. Emitted graphs call these as they are."""

from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.ops import MEAN, SUM

aten = torch.ops.aten


def projection(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return hidden @ weight if bias is None else torch.addmm(bias, hidden, weight)


def chunked_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    reduction: int,
    ignore: int,
    loss_dtype: torch.dtype,
    dtype: torch.dtype,
    rows: int,
    wanted: Sequence[bool],
) -> tuple[torch.Tensor | None, ...]:
    """The loss, the number of targets, and the summed loss's gradients for `hidden`, `weight.t()` and `bias`.

    The scores are normalised in `dtype`, which is fp32 or wider. On a CPU, rows without a label are left out.
    """
    wide = torch.promote_types(hidden.dtype, torch.float32)
    shapes = (hidden.shape, weight.t().shape, weight.shape[1:])
    by_hidden, by_weight, by_bias = (
        hidden.new_zeros(shape, dtype=wide) if on else None for shape, on in zip(shapes, wanted, strict=True)
    )
    counted, loss = targets != ignore, hidden.new_zeros((), dtype=dtype)
    # Finding the rows that have a label would make the host wait for a GPU.
    parts: Sequence[Any] = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
    for part in counted.nonzero().squeeze(1).split(rows) if hidden.is_cpu else parts:
        scores = projection(hidden[part], weight, bias).to(dtype).log_softmax(1)
        loss += aten.nll_loss_forward(scores, targets[part], None, SUM, ignore)[0]
        # Ignored rows are masked in the small factors, which saves a pass over the scores.
        mask = counted[part, None]
        scores = scores.exp_().scatter_add_(1, targets[part, None] * mask, -mask.to(dtype)).to(hidden.dtype)
        if by_hidden is not None:
            by_hidden[part] = (scores @ weight.t()).masked_fill_(~mask, 0).to(wide)
        if by_weight is not None and wide == hidden.dtype:
            by_weight.addmm_(scores.t(), hidden[part] * mask)
        elif by_weight is not None:
            by_weight += scores.t() @ (hidden[part] * mask)
        if by_bias is not None:
            by_bias += mask.squeeze(1).to(scores.dtype) @ scores
        del scores
    total = counted.sum()
    loss = loss / total if reduction == MEAN else loss
    return loss.to(loss_dtype), total.to(loss_dtype), by_hidden, by_weight, by_bias


def scaled_gradient(
    unit: torch.Tensor, tangent: torch.Tensor, total: torch.Tensor, reduction: int, dtype: torch.dtype
) -> torch.Tensor:
    factor = tangent.to(unit.dtype) / total.clamp(min=1) if reduction == MEAN else tangent
    return torch.mul(unit, factor, out=torch.empty_like(unit, dtype=dtype))


def row_numbers(like: torch.Tensor, count: int) -> torch.Tensor:
    return torch.arange(count, device=like.device).unsqueeze(1)


def spread_targets(targets: torch.Tensor, rows: torch.Tensor, count: int, ignore: int) -> torch.Tensor:
    return targets.new_full((count,), ignore).index_copy_(0, rows.reshape(-1), targets)
