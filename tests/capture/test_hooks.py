"""Custom gradients, hooks and inputs that require grad."""

import pytest
import torch

import autopar
from tests.support.marks import stages
from tests.support.reference import check_training, sgd, train
from tests.support.zoo import ZOO, Mlp, Workload, loss_of


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class Adversarial(Mlp):
    def forward(self, x):
        return self.head(ReverseGradient.apply(self.hidden(x)))


@stages(3)
def test_custom_function_keeps_its_backward(ranks, zero):
    ranks.run(2, check_training, Adversarial, {"zero": zero})


class HookedActivation(Mlp):
    def forward(self, x):
        hidden = self.hidden(x)
        hidden.register_hook(lambda gradient: 3 * gradient)
        return self.head(hidden)


@stages(2)
def test_hook_on_an_activation_changes_the_gradient(ranks, zero):
    ranks.run(2, check_training, HookedActivation, {"zero": zero})


def hooked_modules():
    model = Mlp()
    model.register_forward_pre_hook(lambda module, args, kwargs: (args, {"x": kwargs["x"] + 1}), with_kwargs=True)
    model.register_forward_hook(lambda module, args, output: 0.5 * output)
    model.first.register_forward_hook(lambda module, args, output: output.sin())
    model.second.register_forward_pre_hook(lambda module, args: (2 * args[0],))
    model.head.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    return model


@stages(3)
def test_module_hooks_change_values_and_gradients_once(ranks, zero):
    ranks.run(2, check_training, hooked_modules, {"zero": zero})


def add_and_remove_hook(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        if step == 1:
            handle = run.module.second.register_forward_hook(lambda module, args, output: 2 * output)
        if step == 2:
            handle.remove()
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)


@stages(2)
def test_module_hook_may_come_and_go_during_training(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, add_and_remove_hook)


def store_activations(run, in_loss):
    stored = {}
    run.module.second.register_forward_hook(lambda module, args, output: stored.update(second=output))
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            loss = run.loss(step, rank)
            run.record("stored activation", stored["second"])
            run.backward(loss + loss_of(stored["second"]) if in_loss else loss)
        run.update(optimizer)


@pytest.mark.parametrize("in_loss", [False, True], ids=["logged", "in_loss"])
@stages(2)
def test_forward_hook_stores_the_activation_of_each_call(ranks, zero, in_loss):
    ranks.run(2, check_training, "mlp", {"zero": zero}, store_activations, in_loss=in_loss)


def differentiate_inputs(run):
    train(run, steps=1)
    optimizer = sgd(run.model.parameters())
    for step in range(1, 3):
        for rank in run.turns():
            x = run.batch(step, rank)["x"].requires_grad_()
            output = run.model(x)
            output.register_hook(lambda gradient: 2 * gradient)
            run.backward(loss_of(output))
            run.record("input gradient", x.grad)
        run.update(optimizer)


@stages(0, 3)
def test_input_that_requires_grad_gets_its_own_unaveraged_gradient(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, differentiate_inputs)


def hook_parameters(run, before_compile):
    calls = []
    weight = run.module.head.weight if before_compile else run.parameter("head.weight")
    weight.register_hook(lambda gradient: calls.append(gradient.shape) or gradient.clamp(-0.01, 0.01))
    train(run)
    run.record("calls per batch", len(calls) / len(list(run.turns())))


@pytest.mark.parametrize("before_compile", [True, False], ids=["before_compile", "after_compile"])
@stages(2, 3)
def test_hook_on_a_parameter_sees_and_changes_each_ranks_gradient(ranks, zero, before_compile):
    ranks.run(2, check_training, "mlp", {"zero": zero}, hook_parameters, before_compile=before_compile)


def norms_after_accumulation(zero):
    model, norms = autopar.compile(ZOO["mlp"].model(), {"zero": zero}), []
    model.head.weight.register_post_accumulate_grad_hook(lambda each: norms.append(each.grad.norm().item()))
    loss_of(model(**ZOO["mlp"].batch(model.dp_rank))).backward()
    return norms, [model.head.weight.grad.norm().item()]


@stages(3)
def test_hook_after_accumulation_sees_the_reduced_gradient(ranks, zero):
    for seen, final in ranks.run(2, norms_after_accumulation, zero):
        assert seen == final


class Staged(Mlp):
    def forward(self, x):
        hidden = self.hidden(x)
        return hidden, hidden[:, :2], loss_of(self.head(hidden) + hidden.mean())


def watch_inner_output(run, also_direct):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            hidden, _, loss = run.model(**run.batch(step, rank))
            if step:
                hidden.register_hook(lambda gradient: gradient.abs() * 3)
            hidden.retain_grad()
            run.backward(loss + hidden.square().mean() if also_direct else loss)
            run.record("retained gradient", hidden.grad)
        run.update(optimizer)


@pytest.mark.parametrize("also_direct", [False, True])
@stages(3)
def test_output_that_the_loss_is_computed_from_shows_its_whole_gradient(ranks, zero, also_direct):
    strategy = {"zero": zero, "capture": "graph", "recompute": "full"}
    ranks.run(2, check_training, Staged, strategy, watch_inner_output, also_direct=also_direct)


class WithView(Mlp):
    def forward(self, x):
        return (output := super().forward(x)), output[:, :2]


def test_what_a_graph_cannot_show_of_its_outputs_is_refused():
    model, batch = autopar.compile(Workload(Staged).model()), ZOO["mlp"].batch()
    hidden, _, loss = model(**batch)
    with pytest.raises(autopar.AutoparError, match="retain_grad"):
        torch.autograd.grad(loss + hidden.sum(), hidden)
    output, part = autopar.compile(Workload(WithView).model())(**batch)
    output.mul_(3)
    with pytest.raises(autopar.AutoparError, match="view of it"):
        part.sum().backward()


def hook_in_a_pipeline():
    def loss_fn(output, batch):
        output[0].register_hook(torch.neg)
        return output[2]

    model = autopar.compile(Workload(Staged).model(), {"pp": 2}, example_inputs=(batch := ZOO["mlp"].batch()))
    with pytest.raises(autopar.AutoparError, match="whole gradient"):
        model.train_step(batch, loss_fn=loss_fn)


def test_a_pipeline_refuses_a_hook_that_would_see_part_of_a_gradient(ranks):
    ranks.run(2, hook_in_a_pipeline)
