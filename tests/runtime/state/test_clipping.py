"""Stock clipping and gradient norms see the global gradient on every rank."""

import math

import pytest
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.support.marks import placements
from tests.support.reference import check_training, sgd


def clip_all(run):
    run.record("norm", clip_grad_norm_(run.model.parameters(), 0.05))
    run.record("norm without foreach", clip_grad_norm_(run.model.parameters(), 0.04, foreach=False))


def clip_subset(run):
    run.record("norm of a layer", clip_grad_norm_([run.parameter("head.weight"), run.parameter("head.bias")], 0.05))
    run.record("norm of a tensor", clip_grad_norm_(run.parameter("first.weight"), 0.01))


def clip_other_norms(run):
    run.record("inf norm", clip_grad_norm_(run.model.parameters(), 0.02, norm_type=math.inf))
    run.record("1-norm", clip_grad_norm_(run.model.parameters(), 0.5, norm_type=1, error_if_nonfinite=True))


def clip_values(run):
    clip_grad_value_(run.model.parameters(), 0.005)


def log_and_scale(run):
    for name, parameter in run.model.named_parameters():
        run.record(f"norm of {name}", parameter.grad.norm().item())
        run.record(f"largest of {name}", parameter.grad.abs().max().item())
        parameter.grad.mul_(0.5)


def train_with(run, inspect_gradients):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        inspect_gradients(run)
        run.update(optimizer)


@pytest.mark.parametrize("how", [clip_all, clip_subset, clip_other_norms, clip_values, log_and_scale])
@placements((2, "construction"), (3, "even"))
def test_clipping_and_logging_use_the_global_gradient(ranks, zero, partition, how):
    strategy = {"zero": zero, "partition": partition, "optimizer": "sgd"}
    ranks.run(2, check_training, "mlp", strategy, train_with, inspect_gradients=how)
