"""What the chunked loss runs. Emitted graphs call these as they are."""

from collections.abc import Sequence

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

    The scores are normalised in `dtype`, which is fp32 or wider. Rows without a label are left out.
    """
    wide = torch.promote_types(hidden.dtype, torch.float32)
    shapes = (hidden.shape, weight.t().shape, weight.shape[1:])
    by_hidden, by_weight, by_bias = (
        hidden.new_zeros(shape, dtype=wide) if on else None for shape, on in zip(shapes, wanted, strict=True)
    )
    counted, loss = targets != ignore, hidden.new_zeros((), dtype=dtype)
    for part in counted.nonzero().squeeze(1).split(rows):
        states, classes = hidden[part], targets[part]
        scores = projection(states, weight, bias).to(dtype).log_softmax(1)
        loss += aten.nll_loss_forward(scores, classes, None, SUM, ignore)[0]
        scores = scores.exp_().scatter_add_(1, classes[:, None], scores.new_full((len(part), 1), -1)).to(hidden.dtype)
        if by_hidden is not None:
            by_hidden.index_copy_(0, part, (scores @ weight.t()).to(wide))
        if by_weight is not None and wide == hidden.dtype:
            by_weight.addmm_(scores.t(), states)
        elif by_weight is not None:
            by_weight += scores.t() @ states
        if by_bias is not None:
            by_bias += scores.sum(0, dtype=wide)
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
