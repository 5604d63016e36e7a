"""The weight exchange runs on after `step()`, and nobody can see a weight that has not arrived."""

import copy

import pytest
import torch

import autopar
from autopar.runtime.comm.transport import Transfer, Transport
from tests.support.reference import check_training, sgd
from tests.support.stack import Stack
from tests.support.zoo import Workload

READS = {
    "data": lambda parameter: parameter.data,
    "arithmetic": lambda parameter: parameter + 0,
    "deepcopy": copy.deepcopy,
    "list": lambda parameter: torch.stack([parameter])[0],
    "edit": lambda parameter: parameter.detach().mul_(1.5),
}


def delayed(broadcast):
    """Stands for a network that delivers only when someone waits."""

    def start(transport, flat, root):
        transfer, pending = broadcast(transport, flat.clone(), root), [flat]

        def deliver(arrived):
            if pending:
                pending.pop().data.copy_(arrived)
            return flat

        return Transfer(transfer.works, transfer.result, finish=deliver)

    return start


def on_a_slow_network(function, *args):
    original, Transport.broadcast = Transport.broadcast, delayed(Transport.broadcast)
    try:
        return function(*args)
    finally:
        Transport.broadcast = original


def is_pending(model):
    return bool(model._engine.weights.arrivals._expected)


def reads_right_after_the_step(run):
    optimizer = sgd(run.model.parameters())
    for step, (label, read) in enumerate([*READS.items(), ("forward", None), ("alias", None)]):
        aliases = [each.detach() for each in run.model.parameters()] if label == "alias" else []
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)
        assert not run.is_parallel or is_pending(run.model) == (run.model.strategy.tp > 1)
        with torch.no_grad():
            for each in (*aliases, *(map(read, run.model.parameters()) if read else ())):
                run.record(label, each)


@pytest.mark.parametrize("tp", [1, 2])
def test_split_weights_wait_for_any_access_and_plain_ones_arrive_in_the_step(ranks, tp):
    strategy = {"zero": 2, "tp": tp, "sequence_parallel": False}
    ranks.run(2 * tp, on_a_slow_network, check_training, Stack, strategy, reads_right_after_the_step)


def losses_in_bf16(zero):
    workload, losses = Workload(Stack, dtype=torch.float32), []
    model = autopar.compile(workload.model(), {"zero": zero, "precision": "bf16"})
    optimizer = sgd(model.parameters())
    for step in range(3):
        losses.append(workload.loss(model(workload.batch(step + 10 * model.dp_rank)["x"].float())))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        assert is_pending(model) == (zero == 2)
    return [each.item() for each in losses]


def test_working_copies_arrive_under_the_next_forward(ranks):
    assert ranks.run(2, on_a_slow_network, losses_in_bf16, 2) == ranks.run(2, losses_in_bf16, 0)
