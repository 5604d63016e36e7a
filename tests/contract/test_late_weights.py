"""The weight exchange runs on after `step()`, and nobody can see a weight that has not arrived."""

import copy

import pytest
import torch
from torch import nn

from autopar.runtime import transport
from tests.support.reference import check_training, sgd
from tests.support.stack import Stack

READS = {
    "data": lambda parameter: parameter.data,
    "arithmetic": lambda parameter: parameter + 0,
    "deepcopy": copy.deepcopy,
    "list": lambda parameter: torch.stack([parameter])[0],
    "edit": lambda parameter: parameter.detach().mul_(1.5),
}


def delayed(broadcast):
    """Stands for a network that delivers only when someone waits."""

    def start(world, axis, flat, root, pairwise):
        transfer = broadcast(world, axis, flat.clone(), root, pairwise)
        return transport.Transfer(transfer.works, transfer.result, finish=once(flat))

    def once(flat):
        pending = [flat]
        return lambda arrived: pending.pop().data.copy_(arrived) if pending else None

    return start


def reads_right_after_the_step(run):
    optimizer = sgd(run.model.parameters())
    for step, (label, read) in enumerate([*READS.items(), ("forward", None), ("alias", None)]):
        alias = [each.detach() for each in run.model.parameters()] if label == "alias" else []
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)
        if run.is_parallel:
            assert bool(run.model._engine.weights.arrivals._expected) == (label != "alias"), label
        run.record(label, torch.cat([torch.zeros(1), *(each.flatten() for each in alias)]))
        for parameter in run.model.parameters() if read else ():
            run.record(label, read(parameter))
    assert all(
        isinstance(each, nn.Parameter) and "Arriving" not in type(each).__name__ for each in run.model.parameters()
    )


def with_a_slow_network(strategy):
    original, transport.broadcast = transport.broadcast, delayed(transport.broadcast)
    try:
        check_training(Stack, strategy, reads_right_after_the_step)
    finally:
        transport.broadcast = original


@pytest.mark.parametrize(
    ("world", "strategy"),
    [(2, {"zero": 2}), pytest.param(3, {"zero": 1}, marks=pytest.mark.wide), (2, {"zero": 2, "partition": "even"})],
)
def test_every_kind_of_access_waits(ranks, world, strategy):
    ranks.run(world, with_a_slow_network, strategy)
