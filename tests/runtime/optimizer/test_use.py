"""Hooks on an optimizer, its saved state, and optimizers that do not skip missing gradients."""

import copy

import pytest
import torch
from torch import nn, optim

import autopar
from tests.support.marks import stages, sweep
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


def compiled_with_gradients():
    model = autopar.compile(ZOO["mlp"].model(), WHOLE)
    loss_of(model(**ZOO["mlp"].batch())).backward()
    return model


def train_with_a_reset(run, make):
    optimizer = make(run.model.parameters())
    train(run, lambda _: optimizer, steps=2)
    for name in ("first.weight", "head.bias"):
        del optimizer.state[run.parameter(name)]
    train(run, lambda _: optimizer, steps=2)


RESETS = [({"zero": 1, "partition": "construction"}, adamw), ({"zero": 3, "partition": "even"}, optim.Adafactor)]
RESETS += [({"tp": 2}, adamw), ({"tp": 2}, optim.Adafactor), ({"zero": 2, "partition": "even"}, adamw)]


@pytest.mark.parametrize(("strategy", "make"), sweep(RESETS, RESETS[:2]))
def test_every_rank_may_delete_the_state_of_a_parameter(ranks, strategy, make):
    ranks.run(2, check_training, "mlp", strategy, train_with_a_reset, make=make)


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
