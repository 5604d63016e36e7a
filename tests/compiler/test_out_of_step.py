"""A rank that waits for a peer who never comes gives up within `timeout`."""

import time

import pytest
import torch.distributed as dist

import autopar
from tests.support.marks import stages
from tests.support.reference import sgd
from tests.support.zoo import ZOO, loss_of

TIMEOUT_SECONDS = 3
SLACK_SECONDS = 3


def go_on_alone(zero, action):
    workload = ZOO["mlp"]
    module = workload.model()
    dist.barrier()  # A rank that is merely slow to start must not use up the short timeout.
    model = autopar.compile(module, {"zero": zero}, example_inputs=workload.batch(), timeout=TIMEOUT_SECONDS)
    optimizer = sgd(model.parameters())

    def step():
        loss_of(model(**workload.batch())).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    autopar.full_state_dict(model)  # Nothing of the shared step is still in flight after this.
    if model.dp_rank != 0:
        return None  # The pool keeps this rank's sockets open, so only the timeout can end the wait.
    start = time.monotonic()
    with pytest.raises(autopar.AutoparError):
        step() if action == "step" else autopar.full_state_dict(model)
    return time.monotonic() - start


@stages(2)
def test_rank_with_one_batch_more_raises_within_the_timeout(ranks, zero):
    seconds, _ = ranks.run(2, go_on_alone, zero, "step", deadline=40)
    assert seconds < TIMEOUT_SECONDS + SLACK_SECONDS


@pytest.mark.wide
def test_export_on_one_rank_only_raises_within_the_timeout(ranks):
    seconds, _ = ranks.run(2, go_on_alone, 3, "export", deadline=40)
    assert seconds < TIMEOUT_SECONDS + SLACK_SECONDS
