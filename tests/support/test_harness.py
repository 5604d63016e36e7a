"""The other tests are only as good as the pool and the reference."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.pool import RankFailure
from tests.support.reference import Reference, assert_close, check_training, sgd, train
from tests.support.zoo import ZOO, loss_of


def sum_of_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return dist.get_rank(), total.item()


def misbehave(how):
    if dist.get_rank() == 1:
        if how == "raise":
            raise ValueError("a mistake on one rank")
        if how == "die":
            os._exit(3)
        time.sleep(60)


def test_each_run_has_a_group_of_its_own_size(ranks):
    assert ranks.run(3, sum_of_ranks) == [(0, 3), (1, 3), (2, 3)]
    assert ranks.run(2, sum_of_ranks) == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("how", "deadline", "report"),
    [
        ("raise", 60, "rank 1 raised.*a mistake on one rank"),
        ("die", 60, "rank 1 died with exit code 3"),
        ("hang", 1, "rank 1 was still running"),
    ],
)
def test_pool_reports_a_failure_and_recovers(ranks, how, deadline, report):
    with pytest.raises(RankFailure, match=f"(?s){report}"):
        ranks.run(2, misbehave, how, deadline=deadline)
    assert ranks.run(2, sum_of_ranks) == [(0, 1), (1, 1)]


def test_reference_equals_training_on_the_joined_batch():
    workload = ZOO["mlp"]
    reference = Reference(workload, workload.model(), dp_rank=0, dp_size=3)
    train(reference, steps=3)

    model = workload.model()
    optimizer = sgd(model.parameters())
    for step in range(3):
        loss_of(model(torch.cat([reference.batch(step, rank)["x"] for rank in range(3)]))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(reference.state_dict(0), dict(model.state_dict()))


def train_slightly_off(run):
    train(run, lambda parameters: sgd(parameters, lr=0.1 if isinstance(run, Reference) else 0.10001))


def test_check_notices_a_small_difference(ranks):
    with pytest.raises(RankFailure, match="differs from the reference"):
        ranks.run(1, check_training, "mlp", {"zero": 0}, train_slightly_off)
