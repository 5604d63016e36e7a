"""Partitions, shard groups and bucket sizes change the cost and never the result."""

from itertools import product

import pytest

from tests.support.marks import stages, sweep
from tests.support.reference import check_training

PARTITIONS = ["construction", "use", "greedy", "even"]


@pytest.mark.parametrize(
    ("name", "partition", "zero"),
    sweep(
        product(["mlp", "nanogpt"], PARTITIONS, [1, 2, 3]),
        quick=[("mlp", "use", 2), ("mlp", "use", 3), ("mlp", "greedy", 2), ("mlp", "even", 1), ("mlp", "even", 2)],
    ),
)
def test_every_partition_follows_the_reference(ranks, name, partition, zero):
    ranks.run(3, check_training, name, {"zero": zero, "partition": partition, "optimizer": "sgd"})


@pytest.mark.parametrize(
    ("shard_size", "partition", "zero"),
    sweep(
        product([1, 2, 4], ["construction", "even"], [1, 2, 3]),
        quick=[(2, "construction", 1), (2, "even", 2), (2, "construction", 3), (1, "construction", 3)],
    ),
)
def test_sharding_inside_groups_follows_the_reference(ranks, shard_size, partition, zero):
    strategy = {"dp": 4, "zero": zero, "shard_size": shard_size, "partition": partition, "optimizer": "sgd"}
    ranks.run(4, check_training, "mlp", strategy, max_norm=0.5)


@pytest.mark.wide
@pytest.mark.parametrize(("world_size", "shard_size"), [(6, 2), (6, 3), (8, 4), (8, 8)])
def test_larger_worlds_follow_the_reference(ranks, world_size, shard_size):
    ranks.run(world_size, check_training, "mlp", {"zero": 3, "shard_size": shard_size})


@pytest.mark.parametrize("bucket_mb", sweep([0, 0.002, 100], quick=[0, 0.002]))
@stages(0, 2, 3)
def test_every_bucket_size_follows_the_reference(ranks, zero, bucket_mb):
    ranks.run(2, check_training, "mlp", {"zero": zero, "bucket_mb": bucket_mb})
