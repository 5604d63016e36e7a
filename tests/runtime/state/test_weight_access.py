"""Weights that are read or edited right after a step are never stale and never lost."""

import pytest
import torch

from tests.support.marks import placements
from tests.support.reference import check_training, sgd


def read(run):
    for name, tensor in run.model.state_dict().items():
        run.record(name, tensor)
    weight = run.parameter("second.weight").detach()
    run.record("norm", weight.norm().item())
    run.record("mean", weight.mean().item())
    run.record("row", weight[3])
    run.record("product", weight @ weight.t())


def edit_in_place(run):
    with torch.no_grad():
        for parameter in run.model.parameters():
            parameter.mul_(0.9).clamp_(-0.15, 0.15)


def edit_through_data(run):
    for parameter in run.model.parameters():
        parameter.data.add_(0.01)
    bias = run.parameter("head.bias")
    bias.data.copy_(torch.arange(4.0) / 10)


def load_whole_tensors(run):
    state = run.workload.model(seed=1).state_dict()
    del state["head.weight"]
    assert run.model.load_state_dict(state, strict=False).missing_keys == ["head.weight"]


def train_with(run, after_step):
    optimizer = sgd(run.model.parameters(), momentum=0.9)
    for step in range(3):
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)
        after_step(run)


@pytest.mark.parametrize("access", [read, edit_in_place, edit_through_data, load_whole_tensors])
@placements((2, "construction"), (3, "construction"), (3, "even"))
def test_weights_can_be_read_and_edited_right_after_a_step(ranks, zero, partition, access):
    strategy = {"zero": zero, "partition": partition, "optimizer": "sgd"}
    ranks.run(2, check_training, "mlp", strategy, train_with, after_step=access)


def evaluate_moving_average(run):
    parameters = list(run.model.parameters())
    averages = [parameter.detach().clone() for parameter in parameters]
    optimizer = sgd(parameters)

    def swap():
        for parameter, average in zip(parameters, averages, strict=True):
            held = parameter.detach().clone()
            parameter.data.copy_(average)
            average.copy_(held)

    for step in range(3):
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)
        for parameter, average in zip(parameters, averages, strict=True):
            average.lerp_(parameter.detach(), 0.3)
        swap()
        for rank in run.turns():
            run.record("loss of the average", run.loss(step + 10, rank))
        swap()


@placements((2, "construction"), (3, "construction"), (3, "even"))
def test_moving_average_can_be_swapped_in_and_out(ranks, zero, partition):
    strategy = {"zero": zero, "partition": partition, "optimizer": "sgd"}
    ranks.run(2, check_training, "mlp", strategy, evaluate_moving_average)
