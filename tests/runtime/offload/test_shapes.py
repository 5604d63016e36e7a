"""Offload takes tensors of any size, whether a chunk holds one bucket or several."""

from itertools import pairwise, product

import pytest
import torch
from torch import nn

from autopar.errors import VerifierError
from autopar.ir import ops
from autopar.ir.verifier import verify
from tests.passes.programs import after_passes, of_shapes
from tests.runtime.offload.test_training import two_optimizers
from tests.support.marks import sweep
from tests.support.pool import RankFailure
from tests.support.reference import check_training

SHAPES = [(16, 12), (32, 12), (), (12,), (12,), (16, 12), (32, 12)]
WITH_EMPTY = [(0,), (16, 12), (), (3, 0), (1,), (), (32, 12), (0,), (5,), (1, 1), (), (16, 12), (0, 4)]
BUCKET_MB = (0, 64 / 2**20, 2**-10, "auto")


class Assorted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(each) / 4 for each in (*SHAPES, *WITH_EMPTY))

    def forward(self, x):
        for weight in self.weights:
            x = (x + (weight * x.mean()).sin().sum() / 4).tanh()
        return x


CASES = [
    *product([3], ["use"], BUCKET_MB, ["cpu"]),
    *product([3], ("greedy", "even"), [0], ["disk"]),
    *product(range(3), ["use"], [0], ["disk"]),
]


@pytest.mark.parametrize(("zero", "partition", "bucket_mb", "tier"), sweep(CASES, [(3, "use", 0, "cpu")]))
def test_scalar_empty_and_tiny_tensors_train(ranks, zero, partition, bucket_mb, tier):
    strategy = {"zero": zero, "partition": partition, "bucket_mb": bucket_mb, "offload": tier}
    ranks.run(2, check_training, Assorted, strategy, two_optimizers)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("world_size", "more"),
    [(1, {}), (4, {}), (4, {"shard_size": 2}), (2, {"memory_budget": "84 KiB"}), (2, {"recompute": "full"})],
    ids=str,
)
def test_they_train_under_other_layouts(ranks, world_size, more):
    strategy = {"zero": 3, "bucket_mb": 0, "offload": "cpu"} | more
    ranks.run(world_size, check_training, Assorted, strategy, two_optimizers, example_inputs="memory_budget" in more)


@pytest.mark.wide
def test_a_budget_that_only_an_example_would_have_met_says_so(ranks):
    strategy = {"zero": 3, "bucket_mb": 0, "offload": "cpu", "memory_budget": "84 KiB"}
    with pytest.raises(RankFailure, match="this batch as example_inputs"):
        ranks.run(2, check_training, Assorted, strategy, two_optimizers)


@pytest.mark.parametrize("bucket_mb", BUCKET_MB)
@pytest.mark.parametrize("shapes", [SHAPES, WITH_EMPTY], ids=["scalar", "empty"])
def test_every_rank_gets_a_valid_program(shapes, bucket_mb):
    for rank in range(2):
        verify(after_passes(of_shapes(shapes), 2, rank, zero=3, offload="cpu", bucket_mb=bucket_mb))


@pytest.mark.parametrize("damage", ["overlap", "evict"])
def test_the_part_of_a_chunk_that_travels_is_still_guarded(damage):
    program = after_passes(of_shapes(SHAPES), 2, zero=3, offload="cpu", bucket_mb=0)
    sent = [ops.operand(each) for each in program.calls(ops.start_gather) if ops.part_of_chunk(ops.operand(each))]
    first, second = next((a, b) for a, b in pairwise(sent) if ops.operand(a) is ops.operand(b))
    if damage == "overlap":
        second.update_arg(2, first.args[3] - 1)
    else:
        second.append(next(each for each in ops.operand(first).users if each.target is ops.evict))
    with pytest.raises(VerifierError, match="is using it"):
        verify(program)
