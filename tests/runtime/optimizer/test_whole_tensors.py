"""An optimizer that is not known to be elementwise gets whole tensors, each on one owner."""

from functools import partial
from itertools import pairwise, product

import pytest
import torch
from torch import nn, optim

import autopar
from autopar.cost_models.model_state import model_state
from tests.runtime.offload.test_training import Counting, with_closure_and_scaler
from tests.runtime.optimizer.test_optimizers import GloballyNormalized, TensorNormalized, muon, two_optimizers
from tests.runtime.optimizer.test_use import AlwaysDecays
from tests.runtime.state.test_memory import measure_peak_bytes
from tests.support.marks import sweep
from tests.support.reference import assert_close, check_training, train
from tests.support.stack import Stack
from tests.support.zoo import ZOO, Workload, loss_of

STACK = Workload(Stack)
EVEN = {"zero": 2, "partition": "even"}
LAYOUTS = {
    "tp": (2, {"tp": 2}),
    "uneven tp": (3, {"tp": 3}),
    "zero1 even": (2, EVEN | {"zero": 1}),
    "zero2 even": (3, EVEN),
    "zero3 even": (2, EVEN | {"zero": 3, "bucket_mb": 0}),
    "replicas": (4, EVEN | {"zero": 3, "shard_size": 2}),
    "tp zero0": (4, {"tp": 2, "zero": 0}),
    "tp zero1": (4, {"tp": 2, "zero": 1, "partition": "construction"}),
    "tp zero3 even": (4, EVEN | {"tp": 2, "zero": 3}),
    "mixed stages": (4, EVEN | {"tp": 2, "overrides": {"blocks.0": {"zero": 0}}}),
    "disk": (2, EVEN | {"offload": "disk"}),
    "cpu zero3": (2, EVEN | {"zero": 3, "offload": "cpu"}),
    "tp disk": (2, {"tp": 2, "offload": "disk"}),
}


class BlockQuantised(optim.Optimizer):
    """Like the 8-bit optimizers, it is elementwise on tiny tensors and rounds the state of larger ones in blocks."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                moment = 0.9 * self.state[p].get("moment", 0) + 0.1 * p.grad.square()
                p.sub_(group["lr"] * p.grad / (moment.sqrt() + 1e-3))
                if p.numel() >= 64 and p.numel() % 16 == 0:
                    unit = moment.reshape(-1, 16).amax(1, keepdim=True).clamp_min(1e-30) / 15.3
                    moment = ((moment.reshape(-1, 16) / unit).round() * unit).reshape(p.shape)
                self.state[p]["moment"] = moment


class RowScaledAdamW(optim.AdamW):
    """A subclass of an elementwise class that is not elementwise, and edits the gradients."""

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None and p.numel() > 60):
                p.grad.data.div_(p.grad.norm(dim=-1, keepdim=True) + 1e-3)
        super().step()
        return loss


class Anchored(optim.Optimizer):
    """Makes state in its constructor: a copy of each weight, row statistics, and a mark that it reads for all."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        for p in (p for group in self.param_groups for p in group["params"]):
            rows = torch.ones(p.shape[:-1], dtype=p.dtype)
            self.state[p].update(anchor=p.detach().clone(), rows=rows, is_matrix=p.ndim == 2)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if state["is_matrix"] and p.grad is not None:
                    state["rows"] += p.grad.square().sum(-1)
                    p.sub_(group["lr"] * (p.grad / state["rows"][:, None] + p - state["anchor"]))


class Logging(TensorNormalized):
    """Counts its calls in a list, so a step cannot be made of several calls."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.calls = []

    def scale(self, gradient, gradients):
        return super().scale(gradient, gradients) * len(self.calls)

    def step(self, closure=None):
        self.calls.append(None)
        super().step()


def transformers_adafactor(parameters):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=0.01, relative_step=False)


def adafactor_on_matrices(parameters):
    """The gradient of attention's key bias is rounding noise, which Adafactor would scale up."""
    return optim.Adafactor([p for p in parameters if p.ndim == 2])


OPTIMIZERS = {
    "adafactor": optim.Adafactor,
    "muon": muon,
    "quantised": BlockQuantised,
    "subclass": RowScaledAdamW,
    "anchored": Anchored,
    "counting": Counting,
    "logging": Logging,
    "decaying": AlwaysDecays,
    "transformers": transformers_adafactor,
}
QUICK = [("tp", "muon"), ("zero2 even", "adafactor"), ("tp zero3 even", "anchored"), ("disk", "quantised")]
QUICK += [("zero1 even", "logging"), ("tp", "subclass")]
CASES = [
    *product(LAYOUTS, ("adafactor", "muon")),
    *product(("tp", "zero1 even", "tp zero3 even", "disk"), list(OPTIMIZERS)[2:]),
]
CASES.remove(("disk", "logging"))


@pytest.mark.parametrize(("layout", "name"), sweep(CASES, QUICK))
def test_per_tensor_optimizer_equals_the_reference_on_split_and_cut_tensors(ranks, layout, name):
    world_size, strategy = LAYOUTS[layout]
    ranks.run(world_size, check_training, STACK, strategy, optimizer=OPTIMIZERS[name])


@pytest.mark.parametrize(("name", "layout"), sweep(product(["nanogpt", "llama"], ["tp", "tp zero3 even"]), []))
def test_rows_of_fused_and_tied_matrices_come_together_in_their_order(ranks, name, layout):
    ranks.run(LAYOUTS[layout][0], check_training, name, LAYOUTS[layout][1], optimizer=adafactor_on_matrices)


def train_in_a_pipeline(run):
    optimizer = adafactor_on_matrices(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            if run.is_parallel:
                run.model.train_step(run.batch(step, rank), loss_fn=lambda output, _: loss_of(output))
            else:
                run.loss(step, rank).backward()
        run.update(optimizer)


@pytest.mark.parametrize("strategy", sweep([EVEN, {"tp": 2}, EVEN | {"offload": "cpu"}], []), ids=str)
def test_pipeline_stages_have_owners_of_their_own(ranks, strategy):
    ranks.run(4, check_training, "nanogpt", strategy | {"pp": 2}, train_in_a_pipeline)


def train_with_groups_added_later(run):
    parameters = list(run.model.parameters())
    optimizer = optim.Adafactor(parameters[::2])
    for step in range(3):
        if step == 1:
            optimizer.add_param_group({"params": parameters[1::2], "lr": 0.05})
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)


class Clearing(TensorNormalized):
    def step(self, closure=None):
        super().step()
        for p in self.param_groups[0]["params"]:
            p.grad = None


class Halving(TensorNormalized):
    def step(self, closure=None):
        super().step()
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            p.grad.data.mul_(0.5)


def train_without_zero_grad(run, make):
    optimizer = make(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        optimizer.step()


LOOPS = {
    "two optimizers": two_optimizers,
    "groups": train_with_groups_added_later,
    "closure and scaler": partial(with_closure_and_scaler, make=partial(RowScaledAdamW, fused=True)),
    "cleared gradients": partial(train_without_zero_grad, make=Clearing),
    "edited gradients": partial(train_without_zero_grad, make=Halving),
}


@pytest.mark.parametrize(
    ("layout", "loop"), sweep(product(["tp", "zero1 even", "zero3 even"], LOOPS), [("zero1 even", "edited gradients")])
)
def test_other_loops_equal_the_reference(ranks, layout, loop):
    ranks.run(LAYOUTS[layout][0], check_training, STACK, LAYOUTS[layout][1], LOOPS[loop])


def weights_after_muon(strategy):
    workload = Workload(Stack, dtype=torch.float32)
    model = autopar.compile(workload.model(), strategy | {"precision": "bf16"})
    batch, optimizer = workload.batch(model.dp_rank)["x"].float(), muon(model.parameters())
    for _ in range(3):
        loss_of(model(batch).float()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return autopar.full_state_dict(model)


@pytest.mark.parametrize("zero", sweep([1, 3], []))
def test_fp32_masters_move_as_they_do_unsharded(ranks, zero):
    expected = ranks.run(2, weights_after_muon, {"zero": 0})[0]
    assert_close(ranks.run(2, weights_after_muon, EVEN | {"zero": zero})[0], expected, tolerance=0)


def ladder():
    widths = [16, 48, 32, 64, 16, 80, 32, 48, 16, 64, 48, 32, 16]
    layers = (nn.Linear(*pair, bias=False) for pair in pairwise(widths))
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh())))


def state_bytes(strategy, name):
    batch = torch.ones(2, 16)
    model = autopar.compile(ladder(), strategy | {"optimizer": name}, example_inputs=batch)
    optimizer = OPTIMIZERS[name](model.parameters())
    model(batch).sum().backward()
    optimizer.step()
    program = model._engine.session.latest.program
    costs = model._engine.resolution.costs(program)
    predicted = model_state(program, costs.optimizer, program.mesh.index("shard", program.rank))
    held = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    return sum(value.untyped_storage().nbytes() for value in held), predicted.optimizer_bytes


@pytest.mark.parametrize(
    ("layout", "name"),
    sweep(
        product(["tp", "uneven tp", "zero2 even", "tp zero1", "tp zero3 even"], ["muon", "adafactor"]),
        [("tp", "adafactor"), ("zero2 even", "muon")],
    ),
)
def test_state_is_within_a_tenth_of_an_even_share_and_as_predicted(ranks, layout, name):
    world_size, strategy = LAYOUTS[layout]
    held, predicted = zip(*ranks.run(world_size, state_bytes, strategy, name), strict=True)
    shapes = [parameter.shape for parameter in ladder().parameters()]
    assert sum(held) == 4 * sum(shape.numel() if name == "muon" else sum(shape) for shape in shapes)
    assert max(held) <= 1.1 * sum(held) / world_size
    assert held == predicted


def step_peak_in_layers():
    layers, width = 96, 64

    def build():
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        model = autopar.compile(model, EVEN | {"zero": 3})
        model(torch.ones(2, width)).sum().backward()
        (optimizer := TensorNormalized(model.parameters())).step()  # The first one also probes the class.
        return model, optimizer

    lasting, peak = (measure_peak_bytes(build, step)[1] for step in (lambda _: None, lambda state: state[1].step()))
    return (peak - lasting) / (4 * width * width)


@pytest.mark.wide
def test_a_step_holds_only_some_of_its_whole_tensors_at_a_time(ranks):
    # A rank owns 48 layers, and a round has an eighth of them: weights, gradients and two buffers.
    assert all(0 < peak <= 4 * 6 for peak in ranks.run(2, step_peak_in_layers))


class CoupledInFloat32(GloballyNormalized):
    def scale(self, gradient, gradients):
        return super().scale(gradient, gradients) if gradient.dtype is torch.float32 else 1


class Noisy(TensorNormalized):
    def scale(self, gradient, gradients):
        return 1 + torch.rand_like(gradient)


class WithBuffers(TensorNormalized):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.buffers = [torch.zeros_like(p) for p in self.param_groups[0]["params"]]


class Remembering(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.tensors = list(self.param_groups[0]["params"])

    @torch.no_grad()
    def step(self):
        for p in (p for p in self.tensors if p.grad is not None):
            p.sub_(0.1 * p.grad / p.grad.norm())


class LateClosure(optim.SGD):
    def step(self, closure=None):
        super().step()
        return closure() if closure else None


def refused(strategy, make, message):
    workload = Workload(Stack, dtype=torch.float32)
    batch = workload.batch()["x"].float()
    model = autopar.compile(workload.model(), strategy, example_inputs=batch)
    loss_of(model(batch)).backward()
    with pytest.raises(autopar.AutoparError, match=message):
        make(model.parameters()).step(lambda: None) if make is LateClosure else make(model.parameters()).step()
    assert_close(dict(autopar.full_state_dict(model)), dict(workload.model().state_dict()), tolerance=0)


REFUSALS = [(CoupledInFloat32, "couples"), (Noisy, "random"), (WithBuffers, "outside"), (Remembering, "param_groups")]
REFUSALS += [(LateClosure, "closure")]


@pytest.mark.parametrize(("make", "message"), sweep(REFUSALS, REFUSALS[:1]))
@pytest.mark.parametrize("layout", sweep(["tp", "zero3 even"], ["zero3 even"]))
def test_what_cannot_be_exact_is_refused_before_the_first_update(ranks, layout, make, message):
    ranks.run(2, refused, LAYOUTS[layout][1], make, message)


@pytest.mark.wide
def test_optimizer_may_keep_its_own_list_of_plain_parameters(ranks):
    ranks.run(2, check_training, "mlp", EVEN, train, optimizer=Remembering)


class FailsOnTheHead(TensorNormalized):
    def scale(self, gradient, gradients):
        if gradient.shape == (4, 16):
            raise ValueError("not this shape")
        return 1


def fail_on_one_owner():
    model = autopar.compile(ZOO["mlp"].model(), EVEN)
    loss_of(model(**ZOO["mlp"].batch())).backward()
    optimizer = FailsOnTheHead(model.parameters())
    with pytest.raises((ValueError, autopar.AutoparError), match="not this shape"):
        optimizer.step()
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_an_error_on_one_owner_reaches_every_rank(ranks):
    ranks.run(2, fail_on_one_owner)
