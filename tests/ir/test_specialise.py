"""An output that the loss ignores costs nothing in backward."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import autopar
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.specialise import specialise
from tests.passes.programs import after_passes, from_zoo, traced


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.small, self.large = nn.Linear(6, 8), nn.Linear(8, 2), nn.Linear(8, 50)

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return self.small(hidden), self.large(hidden)


def backward_flops(model, used):
    outputs = model(torch.ones(3, 6))
    in_place = {torch.ops.aten.addmm_: lambda target, left, right, **_: 2 * target.numel() * left[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        sum(outputs[index].sum() for index in used).backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(("used", "ignored"), [(0, "large"), (1, "small")])
def test_backward_has_no_node_of_an_ignored_head(used, ignored):
    program = traced(TwoHeads(), x=torch.ones(3, 6))
    before, after = (
        {facts(node).module for node in each.phase("backward")} for each in (program, specialise(program, {used}))
    )
    assert before - after == {ignored}


def test_ignored_logits_need_no_zeros_and_no_sum():
    program = from_zoo("nanogpt")
    before, after = (
        [ops.name_of(node) for node in each.phase("backward")] for each in (program, specialise(program, {1}))
    )
    assert after.count("zeros") == before.count("zeros")
    assert after.count("add") == before.count("add") - 1


def test_collectives_stay_because_other_ranks_may_use_the_output():
    program = after_passes(traced(TwoHeads(), x=torch.ones(3, 6)), 2, zero=2, bucket_mb=0)
    assert len(specialise(program, {0}).calls(ops.start_reduce)) == len(program.parameters)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_compiled_backward_does_the_flops_of_eager(used):
    assert backward_flops(autopar.compile(TwoHeads()), used) == backward_flops(TwoHeads(), used) > 0
