"""Training without a graph equals the reference, also beside ranks that have one."""

import copy
import ctypes
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.module.test_modes import Normalized, evaluate_between_steps
from tests.runtime.state.test_memory import measure_peak_bytes
from tests.support.marks import placements, stages, sweep
from tests.support.reference import assert_close, check_training, sgd, train, train_step, train_step_by_pieces, whole
from tests.support.zoo import FEATURES, ZOO, Mlp, Workload, loss_of

EAGER = {"capture": "eager"}


@pytest.mark.parametrize("name", sweep(ZOO, ["llama", "resnet"]))
@stages(3)
def test_models(ranks, name, zero):
    ranks.run(2, check_training, name, {"zero": zero, **EAGER})


@stages(3)
def test_evaluation_in_each_grad_mode(ranks, zero):
    ranks.run(2, check_training, Normalized, {"zero": zero, **EAGER}, evaluate_between_steps)


class Skipping(nn.Module):
    """`kept` lists the layers to run, in order. Given as an array's buffer, it rules out a graph."""

    def __init__(self, checkpointing=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(6))
        self.checkpointing = checkpointing

    def forward(self, x, kept=range(6), untraceable=False):
        if untraceable and x.sum().detach().numpy() > 1e9:
            return None
        for index in kept:
            if self.checkpointing is None or not x.requires_grad:
                x = self.block(index, x)
            else:
                x = checkpoint(self.block, index, x, use_reentrant=self.checkpointing)
        return x

    def block(self, index, x):
        return x + self.layers[index](x).tanh()


ROUTES = [[0, 1, 2, 3, 4], [4, 0], [3, 3, 1, 0, 3], [2], [0, 2, 4]]
"""The last layer is never used."""


def go_own_ways(run, eager_ranks=(0, 1, 2, 3), forwards=1, defer=False, penalty=False):
    optimizer = torch.optim.SGD(run.model.parameters(), 0.1, weight_decay=0.1)
    for step in range(4):
        for rank in run.turns():
            for is_last in (False, True) if defer else (True,):
                with nullcontext() if is_last else run.no_sync():
                    loss = 0
                    for call in range(forwards):
                        untraceable = (rank + call) % 4 in eager_ranks
                        route = ROUTES[(step + 2 * rank + call + is_last) % len(ROUTES)]
                        loss += loss_of(run.model(run.batch(step + call, rank)["x"], route, untraceable))
                        assert not run.is_parallel or bool(run.model.graphs) != untraceable
                    if penalty:
                        loss += 0.1 * sum(run.parameter(f"layers.{i}.weight").square().sum() for i in (1, 2))
                    run.backward(loss)
        run.update(optimizer)


@pytest.mark.parametrize("eager_ranks", [(0, 1), (1,)], ids=["all eager", "one eager"])
@placements((0, "auto"), (2, "even"), (3, "construction"))
def test_ranks_skip_and_repeat_different_layers(ranks, zero, partition, eager_ranks):
    strategy = {"zero": zero, "partition": partition, "bucket_mb": 0.001}
    ranks.run(2, check_training, Skipping, strategy, go_own_ways, eager_ranks=eager_ranks)


HABITS = {
    "two forwards": {"forwards": 2},
    "no_sync": {"defer": True},
    "penalty": {"penalty": True},
    "all": {"forwards": 2, "defer": True, "penalty": True},
}


@pytest.mark.parametrize("habit", sweep(HABITS, ["all"]))
@stages(1, 3)
def test_loops_that_mix_graphs_and_eager_calls(ranks, zero, habit):
    strategy = {"zero": zero, "bucket_mb": 0.001}
    ranks.run(2, check_training, Skipping, strategy, go_own_ways, eager_ranks=(0,), **HABITS[habit])


LAYOUTS = {
    "hybrid": (4, {"zero": 3, "shard_size": 2}),
    "three ranks": (3, {"zero": 3, "partition": "even"}),
    "overrides": (2, {"zero": 0, "overrides": {"layers.[13]": {"zero": 3}}}),
    "host": (2, {"zero": 3, "offload": "cpu"}),
    "disk": (2, {"zero": 1, "offload": "disk"}),
    "one rank offloaded": (1, {"offload": "cpu"}),
    "one rank": (1, {"zero": 3}),
}


@pytest.mark.parametrize("layout", sweep(LAYOUTS, ["hybrid", "overrides", "disk", "one rank offloaded"]))
def test_layouts(ranks, layout):
    size, strategy = LAYOUTS[layout]
    ranks.run(size, check_training, Skipping, {"bucket_mb": 0.001, **strategy}, go_own_ways, eager_ranks=(0, 3))


@pytest.mark.parametrize("reentrant", [True, False])
@stages(3)
def test_the_models_own_checkpointing(ranks, zero, reentrant):
    strategy = {"zero": zero, "bucket_mb": 0.001}
    ranks.run(2, check_training, partial(Skipping, reentrant), strategy, go_own_ways)


def equals_the_graph_under_precision(zero):
    weights = []
    for capture in ("graph", "eager"):
        model = autopar.compile(
            Workload(Routed, dtype=torch.float32).model(), {"zero": zero, "precision": "bf16", "capture": capture}
        )
        optimizer = sgd(model.parameters())
        for step in range(3):
            loss_of(model(ZOO["mlp"].batch(2 * step + model.dp_rank)["x"].float())).backward()
            optimizer.step()
            optimizer.zero_grad()
        weights.append(autopar.full_state_dict(model))
    assert_close(*weights, tolerance=1e-6)


class Routed(Mlp):
    def forward(self, x):
        hidden = self.hidden(x)
        with torch.autocast("cpu", enabled=False):
            return self.head(hidden.float())


@stages(1, 3)
def test_precision_rounds_what_the_graph_rounds(ranks, zero):
    ranks.run(2, equals_the_graph_under_precision, zero)


class Dropping(Mlp):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        self.calls.append(len(x))
        hidden = self.hidden(x)
        return (loss_of(self.head(hidden if float(hidden.detach().max()) < 9 else -hidden)),)


def in_pieces(run, loss_fn):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            batch, before = run.batch(step, rank, size=4 - 3 * rank), len(run.module.calls)
            run.record("loss", train_step_by_pieces(run, batch, 3, loss_fn) if loss_fn else train_step(run, batch))
            run.record("calls", run.module.calls[before:])
        run.update(optimizer)


def first_squared(output, batch):
    return output[0].square()


@pytest.mark.parametrize("loss_fn", [None, first_squared])
@stages(3)
def test_train_step(ranks, zero, loss_fn):
    ranks.run(2, check_training, Dropping, {"zero": zero, "micro_batches": 3}, in_pieces, loss_fn=loss_fn)


def penalise_the_input_gradient(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            x = run.batch(step, rank)["x"].requires_grad_()
            output = run.model(x)
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
            run.backward(slope.square().mean() + (loss_of(output) if step else 0))
        run.update(optimizer)


@stages(0, 3)
def test_second_derivatives(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero, **EAGER}, penalise_the_input_gradient)


class RawScale(torch.autograd.Function):
    """Reads its weight by address, as a Triton kernel does."""

    @staticmethod
    def forward(context, x, weight):
        copied = torch.empty(weight.shape, dtype=weight.dtype)
        ctypes.memmove(copied.data_ptr(), weight.data_ptr(), copied.nbytes)
        context.save_for_backward(x, weight)
        return x * copied

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


class WithKernel(Mlp):
    def __init__(self):
        super().__init__()
        self.again = [self.second.bias]

    def forward(self, x):
        with torch.no_grad():
            self.head.weight.clamp_(-0.2, 0.2)
        return self.head(RawScale.apply(self.hidden(x), self.again[0]))


@stages(0, 3)
def test_raw_kernels_edits_of_weights_and_weights_in_lists(ranks, zero):
    ranks.run(2, check_training, WithKernel, {"zero": zero})


class Editing(Mlp):
    def forward(self, x):
        with torch.no_grad():
            self.first.weight[0].zero_()
            self.second.weight.detach().clamp_(-0.1, 0.1)
            torch.clamp(self.head.weight, -0.2, 0.2, out=self.head.weight)
            nn.init.constant_(self.head.bias, 0.3)
        return super().forward(x)


@pytest.mark.parametrize("strategy", [{"zero": 3, "partition": "even"}, {"zero": 2, "offload": "cpu"}], ids=str)
def test_edits_of_weights_through_views_are_kept(ranks, strategy):
    ranks.run(2, check_training, Editing, strategy)


class Forces(Mlp):
    def forward(self, x, untraceable):
        if untraceable and x.sum().numpy() > 1e9:
            return None
        x = x.detach().requires_grad_()
        return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0], self.head.bias


def fit_forces(run):
    optimizer = sgd(run.model.parameters())
    for step in range(2):
        for rank in run.turns():
            forces, bias = run.model(run.batch(step, rank)["x"], rank == 0)
            run.backward(loss_of(forces) + bias.square().sum())
        run.update(optimizer)


def test_a_forward_that_differentiates_and_returns_a_parameter(ranks):
    ranks.run(2, check_training, Forces, {"zero": 3}, fit_forces)


class Centred(Mlp):
    def forward(self, x):
        hidden = self.hidden(x)
        total = hidden.detach().mean()
        dist.all_reduce(total)
        return self.head(hidden - total)


def trains_as_under_ddp(zero):
    models = [
        autopar.compile(Workload(Centred).model(), {"zero": zero}),
        nn.parallel.DistributedDataParallel(Workload(Centred).model()),
    ]
    for model in models:
        loss_of(model(**ZOO["mlp"].batch(dist.get_rank()))).backward()
    assert_close(*([whole(each.grad) for each in model.parameters()] for model in models))


@stages(3)
def test_collectives_inside_the_model(ranks, zero):
    ranks.run(2, trains_as_under_ddp, zero)


def call_layers_directly(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            x = run.model.layers[5](run.batch(step, rank)["x"])
            run.backward(loss_of(run.model(x, [0, 1]) if step else x))
        run.update(optimizer)


@stages(2, 3)
def test_direct_calls_of_submodules(ranks, zero):
    ranks.run(2, check_training, Skipping, {"zero": zero}, call_layers_directly)


def keep_a_moving_average(run):
    train(run, steps=1)
    average, optimizer = copy.deepcopy(run.model).requires_grad_(False), sgd(run.model.parameters())
    for step in range(2):
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)
        with torch.no_grad():
            for own, other in zip(average.parameters(), run.model.parameters(), strict=True):
                own.lerp_(other, 0.3)
            run.record("the average's output", average(**run.batch(9, 0)))


@pytest.mark.parametrize("strategy", [{"zero": 0}, {"zero": 3}, {"tp": 2}, {"zero": 1, "offload": "cpu"}], ids=str)
def test_deep_copy_for_a_moving_average(ranks, strategy):
    ranks.run(2, check_training, "mlp", strategy, keep_a_moving_average)


class Calibrating(nn.Linear):
    def forward(self, x):
        self.bias.data.copy_(x.mean(0))
        return super().forward(x)


def drift(capture):
    model = autopar.compile(Calibrating(4, 4), {"zero": 0, "capture": capture})
    with pytest.raises(autopar.AutoparError, match=r"changes bias .* drift apart"):
        model(torch.full((2, 4), float(model.dp_rank))).sum().backward()


@pytest.mark.parametrize("capture", ["auto", "eager"])
def test_weights_that_forward_changes_differently_on_the_ranks_are_refused(ranks, capture):
    ranks.run(2, drift, capture)


def tower():
    return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(32)))


def peak_of_a_step(strategy, rows=4):
    def step(model):
        model(torch.ones(rows, 128)).sum().backward()
        model.zero_grad()

    def build():
        step(model := autopar.compile(tower(), {"optimizer": "sgd", **strategy, **EAGER}))
        return model

    return measure_peak_bytes(build, step)[1]


def test_stage_3_holds_a_few_buckets_at_a_time(ranks):
    model_bytes = sum(each.nbytes for each in tower().parameters())
    assert max(ranks.run(2, peak_of_a_step, {"zero": 3, "bucket_mb": 0.07})) < 1.25 * model_bytes


def refuse_or_keep(budget):
    try:
        return peak_of_a_step({"zero": 3, "memory_budget": budget}, rows=256)
    except autopar.AutoparError as error:
        return str(error)


def test_a_memory_budget_is_kept_or_refused(ranks):
    needed = max(ranks.run(2, peak_of_a_step, {"zero": 3}, 256))
    assert all("runs eagerly" in each for each in ranks.run(2, refuse_or_keep, needed - 1))
    assert max(ranks.run(2, refuse_or_keep, int(1.5 * needed))) <= 1.5 * needed


def edit_before_backward():
    model = autopar.compile(tower(), {"zero": 3, **EAGER})
    output = model(torch.ones(2, 128))
    with pytest.raises(autopar.AutoparError, match="inplace"):
        output.mul_(2).sum().backward()
    model(torch.ones(2, 128)).sum().backward()
    return all(each.grad is not None for each in model.parameters())


def test_an_edit_of_a_saved_tensor_is_refused_and_training_goes_on(ranks):
    assert ranks.run(2, edit_before_backward) == [True, True]
