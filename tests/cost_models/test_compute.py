"""Predicted FLOPs against those that torch counts in eager mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from autopar.cost_models.compute import work
from autopar.cost_models.sizes import Sizes
from autopar.ir.op_table import is_attention
from autopar.ir.specialise import specialise
from tests.passes.programs import after_passes, from_zoo, traced
from tests.support.marks import sweep
from tests.support.zoo import ZOO


def counted_flops(step):
    with FlopCounterMode(display=False) as counter:
        step().backward()
    return sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if "attention" not in str(op))


def predicted_flops(program, sizes=None):
    """Without fused attention, whose CPU kernel only some releases of torch count."""
    sizes = Sizes(sizes or program.hints)
    nodes = specialise(program, program.expected_results).nodes
    return sum(sizes(work(node).flops) for node in nodes if not is_attention(node))


@pytest.mark.parametrize("name", sweep(["mlp", "nanogpt", "resnet", "gpt2", "llama", "t5", "vit"], ["mlp", "nanogpt"]))
def test_flops_equal_torchs_count_before_and_after_the_passes(name):
    workload, program = ZOO[name], from_zoo(name)
    counted = counted_flops(lambda: workload.loss(workload.model()(**workload.batch())))
    assert predicted_flops(program) == predicted_flops(after_passes(program, 2, zero=3)) == counted > 0


def test_flops_hold_at_sizes_that_were_not_traced():
    workload, program = ZOO["nanogpt"], from_zoo("nanogpt")
    counted = counted_flops(lambda: workload.loss(workload.model()(**workload.batch(size=5, length=11))))
    assert predicted_flops(program, dict(zip(program.hints, (5, 11), strict=True))) == counted


def test_convolution_flops_equal_torchs_count():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.ConvTranspose2d(4, 5, 2)), torch.ones(2, 3, 9, 9)
    assert predicted_flops(traced(model, input=x)) == counted_flops(lambda: model(x).sum())


class Attention(nn.Module):
    def forward(self, q, causal):
        return F.scaled_dot_product_attention(q, q, q, is_causal=causal)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_flops_follow_torchs_formula_halved_if_causal(causal):
    shape = (2, 3, 10, 8)
    program = traced(Attention(), q=torch.ones(shape, requires_grad=True), causal=causal)
    predicted = [Sizes(program.hints)(work(node).flops) for node in program.nodes if is_attention(node)]
    full = [sdpa_flop_count(*[shape] * 3), sdpa_backward_flop_count(*[shape] * 4)]
    assert predicted == [each // (1 + causal) for each in full]
