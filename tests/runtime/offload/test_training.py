"""Offloaded training equals the reference, on both tiers and with everything else that a strategy can ask for."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import autopar
from tests.module.test_pipeline import pipelined
from tests.support.marks import sweep
from tests.support.reference import adamw, check_training, sgd, train, whole
from tests.support.stack import STRATEGIES, Stack
from tests.support.zoo import FEATURES, Workload

TIERS = ("cpu", "disk")
STACK = Workload(Stack)


class Twice(nn.Module):
    """Uses one layer at both ends, and has a frozen and an unused one."""

    def __init__(self) -> None:
        super().__init__()
        self.shared, self.frozen, self.unused = (nn.Linear(FEATURES, FEATURES) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.stack = Stack()

    def forward(self, x):
        return self.shared(self.frozen(self.stack(self.shared(x))))


class Counting(torch.optim.Optimizer):
    """Counts steps per group and in an attribute, and replaces its state tensors, as some third-party ones do."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                state["mean"] = 0.5 * state.get("mean", 0) + parameter.grad
                parameter.data = parameter - group["lr"] * state["mean"] / (group["step"] + self.calls)


class Normalised(torch.optim.Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        parameters = [each for group in self.param_groups for each in group["params"] if each.grad is not None]
        norm = sum(each.grad.square().sum() for each in parameters) ** 0.5
        for parameter in parameters:
            parameter.sub_(self.defaults["lr"] * parameter.grad / norm)


def two_optimizers(run):
    train(run, sgd)
    train(run, adamw, max_norm=0.1)


QUICK = [("zero2 even", "disk"), ("zero3", "cpu"), ("sequence", "disk")]


@pytest.mark.parametrize(("name", "tier"), sweep(product(STRATEGIES, TIERS), QUICK))
def test_offload_composes_with_sharding(ranks, name, tier):
    ranks.run(2, check_training, STACK, STRATEGIES[name] | {"offload": tier}, two_optimizers)


@pytest.mark.wide
@pytest.mark.parametrize(("zero", "tier"), list(product((1, 2, 3), TIERS)))
def test_offload_composes_with_replicas(ranks, zero, tier):
    ranks.run(4, check_training, STACK, {"zero": zero, "shard_size": 2, "offload": tier}, two_optimizers)


@pytest.mark.parametrize(("zero", "tier"), sweep(product(range(4), TIERS), [(0, "cpu")]))
def test_shared_frozen_and_unused_weights_under_full_recompute(ranks, zero, tier):
    ranks.run(2, check_training, Twice, {"zero": zero, "offload": tier, "recompute": "full"}, two_optimizers)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "resnet", "lora_llama"])
@pytest.mark.parametrize("strategy", [{"zero": 0, "offload": "cpu"}, {"zero": 3, "offload": "disk"}], ids=str)
def test_real_models(ranks, name, strategy):
    ranks.run(2, check_training, name, strategy | {"recompute": "full"})


def several_backwards(run):
    optimizer = adamw(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            with run.no_sync():
                run.backward(run.loss(step, rank))
            first, second = run.loss(step + 10, rank, length=5), run.loss(step + 20, rank)
            first.backward(retain_graph=True)
            run.backward(second)
            run.backward(first + run.parameter("gain").square().sum())
        run.update(optimizer, set_to_none=step != 1)


@pytest.mark.parametrize(("zero", "tier"), sweep(product(range(4), TIERS), [(0, "disk"), (1, "cpu")]))
def test_several_backwards_per_step(ranks, zero, tier):
    ranks.run(2, check_training, STACK, {"zero": zero, "offload": tier}, several_backwards)


def edits(run):
    optimizer, weight = sgd(run.model.parameters(), momentum=0.9), run.parameter("blocks.0.up.weight")
    start, kept = {name: whole(each) for name, each in run.model.state_dict().items()}, []
    for step in range(4):
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        kept.append(weight.grad)
        run.update(optimizer)
        if step == 0:
            weight.data.mul_(0.5)
        elif step == 1:
            run.model.load_state_dict(start)
        else:
            weight.data = weight.data * 1.5
    for gradient in kept:
        run.record("a gradient that the loop kept", gradient)


@pytest.mark.parametrize(("zero", "tier"), sweep(product(range(4), TIERS), [(0, "disk"), (1, "cpu")]))
def test_edits_reach_the_store_and_kept_gradients_stay(ranks, zero, tier):
    ranks.run(2, check_training, STACK, {"zero": zero, "offload": tier}, edits)


def watched(run, make):
    parameters = list(run.model.parameters())
    groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.02}]
    optimizer, seen = make(groups), []
    for step in range(4):
        if step in (0, 2):
            saved, optimizer = optimizer.state_dict(), make([dict(each) for each in groups])
            optimizer.load_state_dict(saved)
            optimizer.register_step_pre_hook(lambda each, *_: seen.append(len(each.param_groups[0]["params"])))
            optimizer.register_step_post_hook(lambda each, *_: seen.append(len(each.param_groups[1]["params"])))
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)
        schedule.step()
    run.record("hook calls", seen)


OPTIMIZERS = {
    "counting": Counting,
    "fused": partial(adamw, fused=True),
    "foreach": partial(adamw, foreach=True, amsgrad=True),
    "adafactor": torch.optim.Adafactor,
    "adagrad": torch.optim.Adagrad,
    "nesterov": partial(sgd, momentum=0.9, nesterov=True, foreach=True),
}


@pytest.mark.parametrize(
    ("name", "zero", "tier"),
    sweep(product(OPTIMIZERS, (0, 2), TIERS), [("counting", 0, "disk"), ("fused", 2, "disk")]),
)
def test_optimizers_hooks_schedulers_and_saved_state_see_one_step(ranks, name, zero, tier):
    ranks.run(2, check_training, STACK, {"zero": zero, "offload": tier}, watched, make=OPTIMIZERS[name])


def with_closure_and_scaler(run, make=adamw):
    optimizer, scaler = make(run.model.parameters()), torch.amp.GradScaler("cpu", init_scale=4.0)

    def closure():
        for rank in run.turns():
            run.backward(loss := run.loss(9, rank))
        return loss.detach()

    for step in range(3):
        for rank in run.turns():
            scaler.scale(run.loss(step, rank) * (float("inf") if (step, rank) == (1, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.record("scale", scaler.get_scale())
    assert optimizer.step(closure) is not None


@pytest.mark.parametrize(("zero", "tier"), sweep(product((0, 2), TIERS), [(0, "disk")]))
def test_closures_and_the_gradient_scaler(ranks, zero, tier):
    ranks.run(2, check_training, STACK, {"zero": zero, "offload": tier}, with_closure_and_scaler)


def same_with_and_without(strategy, tier):
    def trained(**more):
        workload = Workload(Stack, dtype=torch.float32)
        torch.manual_seed(0)
        batches = [workload.batch(step, size=4)["x"].float() for step in range(3)]
        model = autopar.compile(workload.model(dropout=0.2), strategy | more, example_inputs=batches[0])
        optimizer = adamw(model.parameters())
        for batch in batches:
            model.train_step(batch + model.dp_rank, loss_fn=lambda output, _: output.float().square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return autopar.full_state_dict(model)

    torch.testing.assert_close(trained(offload=tier), trained(), rtol=0, atol=0)


@pytest.mark.parametrize(("zero", "tier"), sweep(product(range(4), TIERS), [(1, "disk")]))
def test_mixed_precision_micro_batches_and_dropout_give_the_same_bits(ranks, zero, tier):
    ranks.run(2, same_with_and_without, {"zero": zero, "precision": "bf16", "micro_batches": 2}, tier)


def test_tiers_are_set_per_block(ranks):
    overrides = {"blocks.0": {"offload": None}, "blocks.1.up": {"offload": "cpu"}}
    ranks.run(2, check_training, STACK, {"zero": 2, "offload": "disk", "overrides": overrides}, two_optimizers)


def refuses(make):
    model = autopar.compile(STACK.model(), {"zero": 0, "offload": "cpu"})
    model(**STACK.batch()).sum().backward()
    with pytest.raises(autopar.AutoparError, match=r"couples different tensors.*offload=None"):
        make(model.parameters()).step()


@pytest.mark.parametrize("make", [Normalised, torch.optim.LBFGS])
def test_an_optimizer_that_couples_tensors_is_refused(ranks, make):
    ranks.run(1, refuses, make)


def edits_too_early():
    model = autopar.compile(STACK.model(), {"offload": "disk"})
    loss = model(**STACK.batch()).sum()
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(2)
    with pytest.raises(autopar.AutoparError, match="between this forward and its backward"):
        loss.backward()


def test_an_edit_between_forward_and_backward_is_refused(ranks):
    ranks.run(1, edits_too_early)


PIPELINES = {
    "plain": {},
    "zero1": {"dp": 2, "zero": 1},
    "zero3": {"dp": 2, "zero": 3, "recompute": "full"},
    "tp": {"tp": 2, "sequence_parallel": True},
    "interleaved": {"schedule": "interleaved"},
    "budget": {"memory_budget": "700KiB"},
}


@pytest.mark.parametrize(("name", "tier"), sweep(product(PIPELINES, TIERS), [("plain", "disk")]))
def test_offload_composes_with_pipelines(ranks, name, tier):
    strategy = {"pp": 2, "micro_batches": 2, "zero": 0, "offload": tier} | PIPELINES[name]
    world = 2 * strategy.get("dp", 1) * strategy.get("tp", 1)
    ranks.run(world, check_training, "nanogpt", strategy, pipelined, optimizer=adamw)
