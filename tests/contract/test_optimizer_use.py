"""Hooks on an optimizer, its saved state, and optimizers that do not skip missing gradients."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import autopar
from tests.support.marks import stages
from tests.support.reference import adamw, check_training, sgd, train
from tests.support.zoo import ZOO, loss_of

WHOLE = {"zero": 2, "partition": "construction"}


def train_with_step_hooks(run):
    def clip(*_):
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)

    def read(*_):
        for name, parameter in run.model.named_parameters():
            run.record(name, parameter)

    optimizer = sgd(run.model.parameters())
    optimizer.register_step_pre_hook(clip)
    optimizer.register_step_post_hook(read)
    train(run, lambda _: optimizer)


@stages(2)
def test_step_hooks_see_global_gradients_and_new_weights(ranks, zero):
    ranks.run(2, check_training, "mlp", WHOLE | {"zero": zero}, train_with_step_hooks)


def train_through_a_round_trip(run):
    first, second = adamw(run.model.parameters()), adamw(run.model.parameters())
    train(run, lambda _: first)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(run, lambda _: second)


@stages(2)
def test_each_rank_may_reload_its_own_optimizer_state(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, train_through_a_round_trip)


def compiled_with_gradients(partition="construction"):
    model = autopar.compile(ZOO["mlp"].model(), WHOLE | {"partition": partition})
    loss_of(model(**ZOO["mlp"].batch())).backward()
    return model


def load_the_state_of_rank_zero(partition):
    model = compiled_with_gradients(partition)
    first, second = adamw(model.parameters()), adamw(model.parameters())
    first.step()
    saved = [first.state_dict()]
    dist.broadcast_object_list(saved)
    second.load_state_dict(saved[0])
    with pytest.raises(autopar.AutoparError, match="one per rank"):
        second.step()


@pytest.mark.parametrize("partition", ["construction", "even"])
def test_optimizer_state_of_another_rank_is_refused_on_all(ranks, partition):
    ranks.run(2, load_the_state_of_rank_zero, partition)


class AlwaysDecays(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.mul_(0.9)
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=0.1)


def step_without_gradients(run):
    optimizer = AlwaysDecays(run.model.parameters())
    train(run, lambda _: optimizer, steps=1)
    optimizer.step()
    train(run, lambda _: optimizer, steps=1)


@stages(2)
def test_optimizer_may_move_a_parameter_that_has_no_gradient(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero, "partition": "even"}, step_without_gradients)


class NeedsEveryGradient(AlwaysDecays):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(0.1 * parameter.grad)


def step_needing_every_gradient():
    with pytest.raises(autopar.AutoparError, match="grad is None"):
        NeedsEveryGradient(compiled_with_gradients().parameters()).step()


def test_optimizer_that_needs_every_gradient_is_refused(ranks):
    ranks.run(2, step_needing_every_gradient)


def step_with_a_frozen_parameter():
    model = compiled_with_gradients()
    next(model.parameters()).requires_grad_(False)
    with pytest.raises(autopar.AutoparError, match="frozen"):
        AlwaysDecays(model.parameters()).step()


def test_optimizer_that_moves_frozen_parameters_is_refused(ranks):
    ranks.run(2, step_with_a_frozen_parameter)
