"""The lowering for NCCL, run over gloo."""

from contextlib import nullcontext

import pytest

from tests.runtime.traffic import nccl_lowering, sent_bytes
from tests.support.marks import sweep
from tests.support.reference import check_training, sgd


def accumulate_and_count(run):
    """Accumulate two backwards a step, once with both under `no_sync`, then return the calls of an ordinary step."""
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            with run.no_sync():
                run.backward(run.loss(step, rank))
            with run.no_sync() if step == 2 else nullcontext():
                run.backward(run.loss(step + 10, rank))
        run.update(optimizer)
    with sent_bytes(run.model) if run.is_parallel else nullcontext(()) as sent:
        for rank in run.turns():
            run.backward(run.loss(3, rank))
        optimizer.step()
    return set(sent)


def train_as_under_nccl(strategy):
    with nccl_lowering():
        return check_training("mlp", strategy, accumulate_and_count)


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize(
    ("partition", "calls"), [("construction", {"reduce", "broadcast"}), ("even", {"reduce_scatter", "all_gather"})]
)
@pytest.mark.parametrize(("world_size", "shard_size"), sweep([(2, 2), (3, 3), (4, 2)], [(2, 2)]))
def test_backends_own_collectives_train_like_the_reference(ranks, world_size, shard_size, partition, calls, zero):
    strategy = {"zero": zero, "partition": partition, "shard_size": shard_size, "bucket_mb": 0.002}
    expected = calls | ({"all_reduce"} if shard_size < world_size else set())
    assert ranks.run(world_size, train_as_under_nccl, strategy) == [expected] * world_size
