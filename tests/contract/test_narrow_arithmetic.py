"""Torch's kernels widen 16-bit tensors inside. An op that we split or chunk must be as accurate as they are."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.ir import ops

WIDTH, CLASSES = 16, 512


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels)


def as_under_cuda_autocast(logits, labels):
    return F.nll_loss(logits.log_softmax(1).float(), labels)


def summed_cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, reduction="sum")


def large_cross_entropy(logits, labels):
    """In fp16 the sum of these losses overflows, and their mean does not."""
    return F.cross_entropy(-40 * logits, labels)


def logsumexp(logits, labels):
    return logits.logsumexp(1)


def large_mean(logits, labels):
    return (100 * logits.abs()).mean(1)


def cancelling_sum(logits, labels):
    """The ranks' terms are large and of opposite signs."""
    sign = 1 - 2 * (torch.arange(CLASSES) >= CLASSES // 2).to(logits.dtype)
    return ((logits + 32) * sign).sum(1)


class Confident(nn.Module):
    """A head that is nearly sure of the label, so that the loss is a small difference of large numbers."""

    def __init__(self, readout):
        super().__init__()
        self.head, self.readout = nn.Linear(WIDTH, CLASSES, bias=False), readout
        # With so few bits in weights and inputs, the logits are exact in every type.
        codes = (torch.arange(CLASSES)[:, None] * 40503 >> torch.arange(WIDTH)) % 2
        self.head.weight.data = 2.0 * codes - 1

    def forward(self, x, labels):
        return self.readout(self.head(x), labels)


def errors(readout, dtype, strategy, tokens):
    """Of the result and of the weight's gradient against float64: eager's, then ours."""
    labels = torch.arange(tokens) * 37 % CLASSES
    x = Confident(readout).head.weight.data[labels] * (1 + torch.arange(tokens)[:, None] % 4 / 4)
    model = autopar.compile(Confident(readout).to(dtype), strategy, example_inputs=(x.to(dtype), labels))
    sides = [
        (Confident(readout).double(), x.double()),
        (Confident(readout).to(dtype), x.to(dtype)),
        (model, x.to(dtype)),
    ]
    values = []
    for side, inputs in sides:
        result = side(inputs, labels)
        result.float().mean().backward()
        gradient = next(side.parameters()).grad
        values.append(
            [torch.empty(each.shape, dtype=torch.float64).copy_(each.detach()) for each in (result, gradient)]
        )
    exact, *others = values
    relative = [[((a - b).norm() / b.norm()).item() for a, b in zip(each, exact, strict=True)] for each in others]
    return *relative, model.graphs["forward"].code


def check(ranks, world_size, readout, dtype, strategy, tokens=32):
    eager, ours, code = ranks.run(world_size, errors, readout, dtype, strategy, tokens)[0]
    rounding = torch.finfo(dtype).eps / 2
    # The CPU's 16-bit loss kernel adds in 16 bits, so the standard for the result is not eager but one rounding.
    assert ours[0] <= 2 * rounding, "the result"
    assert ours[1] <= 2 * max(eager[1], rounding), "the gradient"
    return code


@pytest.mark.parametrize(
    ("readout", "dtype"),
    [
        (cross_entropy, torch.bfloat16),
        (as_under_cuda_autocast, torch.bfloat16),
        (summed_cross_entropy, torch.float16),
        (logsumexp, torch.bfloat16),
        (large_mean, torch.float16),
        (cancelling_sum, torch.bfloat16),
    ],
)
def test_an_op_over_a_split_dimension_rounds_once(ranks, readout, dtype):
    code = check(ranks, 2, readout, dtype, {"tp": 2, "sequence_parallel": False})
    assert ops.start_all_reduce.__name__ in code or ops.start_all_gather.__name__ in code


def test_a_split_mean_of_large_losses_does_not_overflow(ranks):
    check(ranks, 2, large_cross_entropy, torch.float16, {"tp": 2, "sequence_parallel": False}, tokens=128)


@pytest.mark.parametrize("readout", [cross_entropy, as_under_cuda_autocast])
def test_the_chunked_loss_rounds_once(ranks, readout):
    assert "chunked_cross_entropy" in check(ranks, 1, readout, torch.bfloat16, {}, tokens=520)
