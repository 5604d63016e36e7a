"""Any optimizer either follows the reference or is refused before its first update."""

from functools import partial

import pytest
import torch
from torch import optim

import autopar
from tests.support.marks import stages, sweep
from tests.support.reference import adamw, assert_close, check_training, sgd, train
from tests.support.zoo import ZOO, loss_of


class SignSgd(optim.Optimizer):
    """Unknown to the compiler, and elementwise."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def scale(self, gradient, gradients):
        return gradient.abs() + 1e-3

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            for p in parameters:
                p.sub_(group["lr"] * p.grad / self.scale(p.grad, [other.grad for other in parameters]))


class TensorNormalized(SignSgd):
    """Unknown, and needs each tensor whole."""

    def scale(self, gradient, gradients):
        return gradient.norm() + 1e-3


class GloballyNormalized(SignSgd):
    """Unknown, and couples all tensors."""

    def scale(self, gradient, gradients):
        return sum(other.square().sum() for other in gradients).sqrt() + 1e-3


def muon(parameters):
    return optim.Muon([p for p in parameters if p.ndim == 2], lr=0.02)


ELEMENTWISE = {
    "nesterov": partial(sgd, momentum=0.9, nesterov=True, weight_decay=0.1),
    "fused_adamw": partial(adamw, fused=True),
    "foreach_adamw": partial(adamw, foreach=True),
    "adagrad": partial(optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
    "rmsprop": partial(optim.RMSprop, lr=0.001),
    "unknown_elementwise": SignSgd,
}
PER_TENSOR = {"adafactor": optim.Adafactor, "muon": muon, "unknown_per_tensor": TensorNormalized}
COUPLED = {"lbfgs": partial(optim.LBFGS, lr=0.5, max_iter=3, tolerance_change=0), "unknown_coupled": GloballyNormalized}
OPTIMIZERS = ELEMENTWISE | PER_TENSOR | COUPLED


@pytest.mark.parametrize("name", sweep(ELEMENTWISE | PER_TENSOR, quick=["fused_adamw", "adagrad", *PER_TENSOR]))
@stages(2)
def test_optimizer_that_treats_tensors_separately_is_exact_on_whole_tensors(ranks, zero, name):
    ranks.run(2, check_training, "mlp", {"zero": zero, "partition": "construction"}, optimizer=OPTIMIZERS[name])


@pytest.mark.parametrize("name", sweep(ELEMENTWISE, quick=["fused_adamw", "adagrad", "unknown_elementwise"]))
@stages(3)
def test_elementwise_optimizer_is_exact_on_cut_tensors(ranks, zero, name):
    ranks.run(3, check_training, "mlp", {"zero": zero, "partition": "even"}, optimizer=OPTIMIZERS[name])


@stages(3)
def test_automatic_partition_suits_a_declared_adafactor(ranks, zero):
    ranks.run(4, check_training, "mlp", {"zero": zero, "optimizer": "adafactor"}, optimizer=optim.Adafactor)


def train_with_closure(run, make_optimizer):
    optimizer = make_optimizer(run.model.parameters())

    def closure(step):
        optimizer.zero_grad()
        for rank in run.turns():
            loss = run.loss(step, rank)
            run.backward(loss)
        return loss

    for step in range(3):
        optimizer.step(partial(closure, step))


def test_lbfgs_works_when_nothing_is_sharded(ranks):
    ranks.run(2, check_training, "mlp", {"zero": 0}, train_with_closure, make_optimizer=COUPLED["lbfgs"])


@stages(2)
def test_step_may_run_forward_and_backward_in_a_closure(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, train_with_closure, make_optimizer=adamw)


def refuse_optimizer(strategy, name):
    workload = ZOO["mlp"]
    model = autopar.compile(workload.model(), strategy)

    def closure():
        loss = loss_of(model(**workload.batch(model.dp_rank)))
        loss.backward()
        return loss

    closure()
    with pytest.raises(autopar.AutoparError) as refusal:
        OPTIMIZERS[name](model.parameters()).step(closure if name == "lbfgs" else None)
    assert_close(dict(autopar.full_state_dict(model)), dict(workload.model().state_dict()), tolerance=0)
    return str(refusal.value)


@pytest.mark.parametrize(("name", "class_name"), [("lbfgs", "LBFGS"), ("unknown_coupled", "GloballyNormalized")])
@stages(1, among=[1, 2, 3])
def test_optimizer_that_couples_tensors_is_refused_when_sharded(ranks, zero, name, class_name):
    for message in ranks.run(2, refuse_optimizer, {"zero": zero, "partition": "construction"}, name):
        assert class_name in message
        assert "zero" in message


def two_optimizers(run):
    parameters = list(run.model.parameters())
    optimizers = muon(parameters), adamw([p for p in parameters if p.ndim < 2])
    for step in range(3):
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(*optimizers)


@stages(1, 3)
def test_two_optimizers_share_the_parameters_by_ndim(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero, "partition": "construction"}, two_optimizers)


def groups_and_schedule(run):
    named = list(run.model.named_parameters())
    optimizer = adamw([p for name, p in named if name.endswith("weight")])
    optimizer.add_param_group({"params": [p for name, p in named if name.endswith("bias")], "weight_decay": 0})
    schedule = optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 0.5**step, lambda step: 1 + step])
    for step in range(3):
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)
        schedule.step()


@stages(2)
def test_groups_by_name_follow_their_own_schedules(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, groups_and_schedule)


def optimizer_first(run):
    optimizer = adamw(run.module.parameters())
    train(run, lambda _: optimizer)


@stages(0, 2, among=[0, 1, 2])
def test_optimizer_made_before_compile_works_while_weights_are_whole(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, optimizer_first)


def refuse_early_optimizer():
    workload = ZOO["mlp"]
    module = workload.model()
    optimizer = adamw(module.parameters())
    with pytest.raises(autopar.AutoparError) as refusal:
        model = autopar.compile(module, {"zero": 3})
        loss_of(model(**workload.batch())).backward()
        optimizer.step()
    return str(refusal.value)


def test_optimizer_made_before_compile_is_refused_when_weights_are_sharded(ranks):
    for message in ranks.run(2, refuse_early_optimizer):
        assert "compile" in message


class SparesSome(SignSgd):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.spared = {id(each) for each in self.param_groups[0]["params"] if each.ndim == 1}


class NoisyWhenLarge(SignSgd):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None and parameter.numel() > 1000:
                parameter.grad.add_(torch.randn_like(parameter))
        super().step()


def refuse_class(kind, message):
    model = autopar.compile(ZOO["mlp"].model(), {"zero": 3})
    with pytest.raises(autopar.AutoparError, match=message):
        kind(model.parameters()).step()


@pytest.mark.parametrize(("kind", "message"), [(SparesSome, "by identity"), (NoisyWhenLarge, "random numbers")])
def test_what_tiny_tensors_would_not_show_is_refused(ranks, kind, message):
    ranks.run(2, refuse_class, kind, message)


class FailsOnce(optim.SGD):
    fails = False

    def step(self, closure=None):
        if vars(self).pop("fails", False):
            raise KeyboardInterrupt
        super().step()


def go_on_after_a_failed_step(run):
    optimizer = FailsOnce(run.model.parameters(), 0.1)
    for step in range(3):
        for rank in run.turns():
            run.backward(loss_of(run.model(**run.batch(step, rank))))
        optimizer.fails = True
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        if step == 1:
            optimizer = FailsOnce(run.model.parameters(), 0.1)
        run.update(optimizer)


def test_after_a_step_that_raised_the_same_or_another_optimizer_goes_on(ranks):
    ranks.run(2, check_training, "mlp", {"zero": 1, "partition": "construction"}, go_on_after_a_failed_step)
