"""Train and eval, grad mode and Python values act as they do in eager mode."""

import torch
from torch import nn

import autopar
from tests.support.marks import stages
from tests.support.reference import check_training, sgd
from tests.support.zoo import ZOO, Mlp, loss_of


class Normalized(Mlp):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(16)

    def forward(self, x):
        return self.head(self.norm(self.hidden(x).flatten(0, 1)))


def evaluate_between_steps(run):
    optimizer = sgd(run.model.parameters())
    for step, grad_mode in enumerate([torch.no_grad, torch.inference_mode, torch.enable_grad]):
        run.model.train()
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)
        run.model.eval()
        for rank in run.turns():
            with grad_mode():
                output = run.model(**run.batch(step + 10, rank))
            run.record("evaluation", output)
            run.record("requires_grad", output.requires_grad)


@stages(0, 2, 3)
def test_evaluation_between_steps_uses_fresh_weights_and_own_statistics(ranks, zero):
    ranks.run(2, check_training, Normalized, {"zero": zero}, evaluate_between_steps)


def evaluate_first(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            with torch.no_grad():
                run.record("loss without gradients", run.loss(step + 10, rank))
            run.backward(run.loss(step, rank))
        run.update(optimizer)


@stages(2, 3)
def test_first_call_may_be_under_no_grad_and_still_updates_statistics(ranks, zero):
    ranks.run(2, check_training, Normalized, {"zero": zero}, evaluate_first)


def toggle_submodule(run):
    optimizer = sgd(run.model.parameters())
    for step in range(4):
        run.module.norm.train(step % 2 == 0)
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)


@stages(3)
def test_one_submodule_may_be_in_eval(ranks, zero):
    ranks.run(2, check_training, Normalized, {"zero": zero}, toggle_submodule)


class Tempered(Mlp):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def forward(self, x, shift=0.0, squash=False):
        output = super().forward(x) / self.temperature + shift
        return output.tanh() if squash else output


def change_arguments(run):
    optimizer = sgd(run.model.parameters())
    for step, options in enumerate([{}, {"shift": 0.5}, {"shift": 0.25}, {"shift": 0.25, "squash": True}, {}]):
        for rank in run.turns():
            run.backward(loss_of(run.model(**run.batch(step, rank), **options)))
        run.update(optimizer)


def change_attribute(run):
    optimizer = sgd(run.model.parameters())
    for step, temperature in enumerate([1.0, 2.0, 0.5, 1.0]):
        run.module.temperature = temperature
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)


@stages(2)
def test_python_arguments_may_change(ranks, zero):
    ranks.run(2, check_training, Tempered, {"zero": zero}, change_arguments)


@stages(3)
def test_python_attributes_may_change(ranks, zero):
    ranks.run(2, check_training, Tempered, {"zero": zero}, change_attribute)


def call_twice_in_each_mode():
    model = autopar.compile(ZOO["mlp"].model(dropout=0.5), {"zero": 2})
    batch = ZOO["mlp"].batch()
    repeatable = []
    for training in (True, False, True):
        model.train(training)
        repeatable.append(torch.equal(model(**batch), model(**batch)))
    return repeatable


def test_dropout_draws_a_new_mask_on_each_call_and_none_in_eval(ranks):
    assert ranks.run(2, call_twice_in_each_mode) == [[False, True, False]] * 2
