from itertools import combinations

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopar
from tests.support.marks import sweep
from tests.support.reference import assert_close, whole
from tests.support.zoo import FEATURES, MLP_WIDTH, Workload

LENGTH = 8


class Dropping(nn.Module):
    """Returns what dropout left of the split width and of the sum that follows, or applies the given masks."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(FEATURES, MLP_WIDTH), nn.Linear(MLP_WIDTH, FEATURES)

    def forward(self, x, masks=None):
        inner = self.up(x).tanh()
        inner = inner * masks[0] * 2 if masks else F.dropout(inner, 0.5)
        outer = self.down(inner)
        return inner, outer * masks[1] * 2 if masks else F.dropout(outer, 0.5)


def masks_of_two_steps(sequence_parallel, seed_by_rank):
    """Also checks that backward used the masks of forward."""
    workload = Workload(Dropping)
    batch, reference = workload.batch(length=LENGTH), workload.model()
    strategy = {"tp": 2, "zero": 0, "sequence_parallel": sequence_parallel}
    model = autopar.compile(workload.model(), strategy, example_inputs=batch)
    torch.manual_seed(dist.get_rank() if seed_by_rank else 0)
    steps = []
    for _ in range(2):
        x, twin = (batch["x"].clone().requires_grad_() for _ in range(2))
        outputs = model(x)
        steps.append([whole(each) != 0 for each in outputs])
        outputs[1].square().sum().backward()
        reference(twin, steps[-1])[1].square().sum().backward()
        assert_close(x.grad, twin.grad, "the input's gradient")
    return steps


def are_independent(left, right):
    return 0.3 < (left == right).double().mean() < 0.7


CASES = [(False, False), (False, True), (True, False), (True, True)]


@pytest.mark.parametrize(("sequence_parallel", "seed_by_rank"), sweep(CASES, [(False, True), (True, False)]))
def test_masks_are_shared_by_replicas_and_independent_elsewhere(ranks, sequence_parallel, seed_by_rank):
    by_rank = ranks.run(4, masks_of_two_steps, sequence_parallel, seed_by_rank)
    for first, second in (by_rank[:2], by_rank[2:]):
        assert_close(first, second, "the masks within a tensor-parallel group")
    draws = [*by_rank[0], *by_rank[2]]
    for left, right in combinations(draws, 2):
        assert all(map(are_independent, left, right))
    for inner, outer in draws:
        assert are_independent(*inner.chunk(2, dim=2))
        assert are_independent(*outer.chunk(2, dim=1))
