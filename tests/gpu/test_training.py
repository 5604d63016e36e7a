"""Training over the collectives that are emitted for NCCL, under NCCL's rules, against the reference."""

from contextlib import nullcontext
from unittest import mock

import pytest

from autopar.passes import context_parallel
from autopar.passes.context_parallel.methods import BY_HEADS
from tests.checkpoint import test_resume
from tests.contract import test_experts
from tests.gpu.nccl_rules import nccl_rules
from tests.module.test_pipeline import Skipping, pipelined
from tests.support.marks import sweep
from tests.support.reference import check_training, sgd
from tests.support.zoo import padded_tokens


def accumulate(run):
    """Two backwards a step, the first under `no_sync`, and once both."""
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            with run.no_sync():
                run.backward(run.loss(step, rank))
            with run.no_sync() if step == 2 else nullcontext():
                run.backward(run.loss(step + 10, rank))
        run.update(optimizer)


def kinds_of_calls(*args, **kwargs):
    with nccl_rules() as rules:
        check_training(*args, **kwargs)
    return {each.kind for each in rules.issued}


def check(ranks, world_size, expected, *args, **kwargs):
    for kinds in ranks.run(world_size, kinds_of_calls, *args, **kwargs):
        assert expected <= kinds
        assert "send" in expected or "send" not in kinds, "NCCL's own collectives take the place of paired sends"


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("partition", ["construction", "even"])
@pytest.mark.parametrize(("world_size", "shard_size"), sweep([(2, 2), (3, 3), (4, 2)], [(4, 2)]))
def test_sharding_and_replicas(ranks, world_size, shard_size, partition, zero):
    strategy = {"zero": zero, "partition": partition, "shard_size": shard_size, "bucket_mb": 0.002}
    sharded = {"reduce_scatter", "all_gather"} if partition == "even" else {"reduce", "broadcast"}
    check(ranks, world_size, sharded if zero else {"all_reduce"}, "mlp", strategy, accumulate)


SPLITS = [(2, 2, False, 0), (4, 4, True, 0), (4, 2, True, 1), (4, 2, False, 3), (4, 2, True, 3)]


@pytest.mark.wide
@pytest.mark.parametrize(("world_size", "tp", "sequence", "zero"), sweep(SPLITS, [SPLITS[0], SPLITS[2]]))
def test_tensor_and_sequence_parallelism(ranks, world_size, tp, sequence, zero):
    expected = {"all_reduce", "all_gather", "reduce_scatter"} if sequence else {"all_reduce"}
    check(ranks, world_size, expected, "nanogpt", {"tp": tp, "sequence_parallel": sequence, "zero": zero})


PIPELINES = [("gpipe", 2, 3), ("1f1b", 4, 0), ("interleaved", 2, 1), ("1f1b", 2, 2)]


@pytest.mark.wide
@pytest.mark.parametrize(("schedule", "pp", "zero"), sweep(PIPELINES, PIPELINES[1:3]))
def test_pipelines_with_tied_weights(ranks, schedule, pp, zero):
    strategy = {"pp": pp, "schedule": schedule, "zero": zero, "micro_batches": 4}
    check(ranks, 4, {"send", "receive"}, Skipping, strategy, pipelined, count=4)


@pytest.mark.wide
@pytest.mark.parametrize("zero", [1, 3])
def test_all_three_axes(ranks, zero):
    strategy = {"pp": 2, "tp": 2, "zero": zero, "sequence_parallel": True, "micro_batches": 2, "recompute": "full"}
    check(ranks, 8, {"send", "receive", "reduce_scatter"}, "nanogpt", strategy, pipelined)


AXES = {
    "ep": (4, {"ep": 2, "zero": 3, "recompute": "full"}, {"all_to_all", "reduce_scatter"}),
    "cp": (4, {"cp": 4, "zero": 1}, {"all_to_all"}),
    "all": (
        8,
        {"ep": 2, "cp": 2, "pp": 2, "zero": 2, "micro_batches": 3, "schedule": "zero_bubble"},
        {"all_to_all", "send"},
    ),
}


@pytest.mark.wide
@pytest.mark.parametrize("name", AXES)
def test_experts_context_and_zero_bubble(ranks, name):
    size, strategy, expected = AXES[name]
    mixture = test_experts.workload("Mixtral", padded_tokens)
    for kinds in ranks.run(size, by_heads, mixture, strategy, test_experts.unequal_batches, deadline=400):
        assert expected <= kinds


def by_heads(*args):
    with mock.patch.object(context_parallel, "choose_method", lambda *_: BY_HEADS):
        return kinds_of_calls(*args)


MOVES = [("tp zero1 even", "pp zero2"), ("pp zero2", "zero3"), ("hybrid", "tp"), ("disk", "zero2 even")]


@pytest.mark.wide
@pytest.mark.parametrize(("saver", "loader"), sweep(MOVES, MOVES[:1]))
def test_checkpoints(ranks, tmp_path, saver, loader):
    test_resume.test_resumed_run_follows_the_uninterrupted_one(ranks, tmp_path, saver, loader, "adamw", 2)
