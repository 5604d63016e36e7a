"""Who owns what."""

import random
from itertools import combinations_with_replacement, pairwise

import pytest
import torch
from torch import nn

import autopar
from autopar.passes.sharding_partition import contiguous_owners, greedy_owners
from tests.passes.programs import of_shapes, resolved, traced


def random_loads(seed):
    """With ties, zeros, giants and fewer tensors than ranks."""
    draw = random.Random(seed)
    for _ in range(100):
        yield [draw.randint(0, draw.choice((2, 20, 1000))) for _ in range(draw.randint(1, 9))], draw.randint(1, 5)


def totals(loads, owners, ranks):
    return [sum(load for load, owner in zip(loads, owners, strict=True) if owner == rank) for rank in range(ranks)]


def owned_numels(partition, ranks):
    """Per parameter, how many of its elements each rank owns."""
    return {
        index: [len(segment.bucket.owned(slot, rank, ranks)) for rank in range(ranks)]
        for index, (segment, slot) in partition.places.items()
    }


@pytest.mark.parametrize("seed", range(3))
def test_contiguous_split_is_as_light_as_the_best_by_brute_force(seed):
    for loads, ranks in random_loads(seed):
        owners = contiguous_owners(loads, ranks)
        best = min(
            max(sum(loads[start:stop]) for start, stop in pairwise((0, *cuts, len(loads))))
            for cuts in combinations_with_replacement(range(len(loads) + 1), ranks - 1)
        )
        assert owners == sorted(owners)
        assert max(totals(loads, owners, ranks)) == best, (loads, ranks)


@pytest.mark.parametrize("seed", range(3))
def test_no_rank_is_empty_while_another_has_two_tensors(seed):
    for loads, ranks in random_loads(seed):
        assert len(set(contiguous_owners(loads, ranks))) == min(ranks, len(loads)), (loads, ranks)


def test_greedy_gives_each_tensor_to_the_least_loaded_rank():
    assert greedy_owners([5, 1, 1, 4, 2], 2) == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("kind", ["construction", "use", "greedy", "even"])
@pytest.mark.parametrize("seed", range(4))
def test_every_element_has_exactly_one_owner(kind, seed):
    draw = random.Random(seed)
    program = of_shapes((draw.randint(1, 30), draw.randint(1, 30)) for _ in range(draw.randint(1, 15)))
    ranks = draw.randint(2, 7)
    partition = resolved(program, ranks, zero=2, partition=kind, bucket_mb=0.002).settled.partition
    placed = [index for segment in partition.segments for index in segment.bucket.parameters]
    assert sorted(placed) == list(range(len(program.parameters)))
    for index, numels in owned_numels(partition, ranks).items():
        assert sum(numels) == program.parameters[index].numel
        assert kind == "even" or max(numels) == sum(numels)


@pytest.mark.parametrize("bucket_mb", ["auto", 0, 25])
def test_even_balances_gpt2_over_64_ranks_within_two_percent(bucket_mb):
    layer = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
    program = of_shapes([(50257, 768), (1024, 768), *layer * 12, (768,)])
    partition = resolved(program, 64, zero=2, partition="even", bucket_mb=bucket_mb).settled.partition
    loads = [sum(column) for column in zip(*owned_numels(partition, 64).values(), strict=True)]
    mean = sum(each.numel for each in program.parameters) / 64
    assert 0.98 * mean <= min(loads) <= max(loads) <= 1.02 * mean


@pytest.mark.parametrize(
    ("first", "optimizer", "kind"),
    [
        (1000, "adamw", "even"),
        (1000, "adafactor", "even"),
        (1000, None, "even"),
        (10, "adamw", "construction"),
    ],
)
def test_auto_cuts_unbalanced_models_whatever_the_optimizer(first, optimizer, kind):
    program = of_shapes([(first, 8), (10, 8), (10, 8), (10, 8)])
    assert resolved(program, 2, zero=2, optimizer=optimizer).strategy.partition == kind


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(4))

    def forward(self, x):
        for layer in reversed(self.layers):
            x = layer(x)
        return x


@pytest.mark.parametrize(("kind", "runs"), [("construction", [[0, 1], [2, 3]]), ("use", [[3, 2], [1, 0]])])
def test_runs_follow_the_order_asked_for(kind, runs):
    partition = resolved(traced(Backwards(), x=torch.ones(3, 4)), 2, zero=2, partition=kind).settled.partition
    assert [(each.bucket.owner, each.bucket.parameters) for each in partition.segments] == list(enumerate(runs))


def test_default_partition_scales_as_well_as_with_the_optimizer_named():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(128_000, 4096), *(nn.Linear(4096, 4096) for _ in range(4)))
    ids = torch.zeros(1, 8, dtype=torch.long)
    unnamed, named = (
        autopar.estimate(model, {"zero": 3, "optimizer": name}, ids, cluster="64xh100").peak_bytes
        for name in (None, "adamw")
    )
    assert unnamed == named
