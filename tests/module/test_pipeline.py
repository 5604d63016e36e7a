"""Pipelines against the uncut batch in one process."""

import pytest
import torch
from torch import nn

import autopar
from tests.support.marks import stages, sweep
from tests.support.reference import adamw, check_training, sgd, train_step, train_step_by_pieces, with_unequal_labels
from tests.support.zoo import FEATURES, ZOO, Workload, loss_of


def step_of(run, batch, count):
    """Batch norm works per piece, and a model without a loss needs a `loss_fn`."""
    if run.workload is ZOO["resnet"]:
        return train_step_by_pieces(run, batch, count)
    if run.workload in (ZOO["mlp"], ZOO["transformer_encoder"]):
        return train_step_by_pieces(run, batch, count, lambda output, piece: loss_of(output))
    return train_step(run, with_unequal_labels(batch))


def pipelined(run, count=2, size=4, optimizer=sgd, max_norm=1e9):
    stepper = optimizer(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            run.record("loss", step_of(run, run.batch(step, rank, size=size), count))
        run.update(stepper, max_norm=max_norm)


def check(ranks, world, workload, strategy, loop=pipelined, **options):
    strategy = {"pp": 2, "micro_batches": 2, "zero": 0, "sequence_parallel": False, **strategy}
    return ranks.run(world, check_training, workload, strategy, loop, **options)


MODELS = [(name, 2) for name in ZOO] + [(name, 4) for name in ("gpt2", "llama", "t5", "nanogpt")]


@pytest.mark.wide
@pytest.mark.parametrize(("name", "pp"), sweep(MODELS, [("t5", 2), ("resnet", 2)]))
def test_models(ranks, name, pp):
    check(ranks, pp, name, {"pp": pp})


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "sequence"),
    sweep(
        [(name, on) for name in ("gpt2", "llama", "t5", "nanogpt", "lora_llama") for on in (True, False)],
        [("nanogpt", True)],
    ),
)
def test_with_tensor_parallelism(ranks, name, sequence):
    check(ranks, 4, name, {"tp": 2, "sequence_parallel": sequence})


@pytest.mark.wide
@pytest.mark.parametrize("name", sweep(["nanogpt", "gpt2", "llama", "t5"], ["nanogpt"]))
@stages(1, 3)
def test_with_data_parallelism(ranks, name, zero):
    check(ranks, 4, name, {"zero": zero})


@pytest.mark.wide
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_three_axes_with_recompute(ranks, name):
    check(ranks, 8, name, {"tp": 2, "zero": 3, "sequence_parallel": True, "recompute": "full"})


class Skipping(nn.Module):
    """Tied first and last layers, a block that runs twice, a connection around everything, and an unused layer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(FEATURES, FEATURES)
        self.unused = nn.Linear(3, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(FEATURES, 20), nn.Tanh(), nn.Linear(20, FEATURES)) for _ in range(5)
        )
        self.last = nn.Linear(FEATURES, FEATURES)
        self.last.weight = self.first.weight

    def forward(self, x):
        early = hidden = self.first(x)
        for block in (*self.blocks, self.blocks[1]):
            hidden = hidden + block(hidden)
        errors, counted = (self.last(hidden * early) - 0.5).square().mean(-1), x[..., 0] > 0
        return early, (errors * counted).sum() / counted.sum().clamp(min=1)


def uneven(run):
    """Two calls per step, five samples or too few, a changing length, and clipping that bites."""
    optimizer = adamw(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            for call in range(2):
                batch = run.batch(10 * step + call, rank, size=2 if rank == step else 5, length=4 + step + call)
                with run.no_sync() if step == 1 and call == 0 else torch.enable_grad():
                    run.record("loss", train_step(run, batch))
        run.update(optimizer, max_norm=0.05, set_to_none=step != 0)


SCHEDULES = [
    (schedule, pp, zero, count)
    for schedule in ("1f1b", "gpipe", "interleaved")
    for pp, zero in ((3, 0), (2, 0), (2, 1), (2, 2), (2, 3))
    for count in (2, 4)
]


@pytest.mark.parametrize(
    ("schedule", "pp", "zero", "count"),
    sweep(SCHEDULES, [("1f1b", 2, 2, 2), ("interleaved", 3, 0, 2)]),
)
def test_schedules_with_tied_weights_and_uneven_batches(ranks, schedule, pp, zero, count):
    strategy = {"pp": pp, "schedule": schedule, "zero": zero, "micro_batches": count}
    check(ranks, 3 if pp == 3 else 4, Skipping, strategy, uneven)


@pytest.mark.parametrize("zero", sweep([1, 2, 3], []))
def test_cut_tensors(ranks, zero):
    check(ranks, 4, Skipping, {"zero": zero, "partition": "even", "optimizer": "adamw"}, uneven)


def early_output_and_evaluation(run):
    optimizer, scaler = sgd(run.model.parameters()), torch.amp.GradScaler("cpu", init_scale=8.0)
    for step, chosen in enumerate((0, 1, 0)):
        for rank in run.turns():
            loss_fn = lambda output, piece: loss_of(output[chosen])  # noqa: B023, E731
            run.record("loss", train_step_by_pieces(run, run.batch(step, rank, size=4), 2, loss_fn, scaler))
        run.record("which gradients are None", [each.grad is None for each in run.model.parameters()])
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        with torch.no_grad():
            for output in run.model.eval()(**run.batch(step, 0, size=1 + step)):
                run.record("output", output)
        run.model.train()


@pytest.mark.wide
@pytest.mark.parametrize(("schedule", "zero"), sweep([("1f1b", 0), ("interleaved", 3)], [("interleaved", 3)]))
def test_a_loss_on_an_early_output_a_scaler_and_evaluation(ranks, schedule, zero):
    check(ranks, 4, Skipping, {"schedule": schedule, "zero": zero}, early_output_and_evaluation)


def evaluation(run):
    with torch.no_grad():
        output = run.model.eval()(**run.batch(0, 0, length=5))
    run.record("logits", output.logits)
    run.record("loss", output.loss)
    run.model.train()
    pipelined(run)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_evaluation_gives_every_rank_the_logits(ranks, name):
    check(ranks, 4, name, {"tp": 2, "sequence_parallel": True}, evaluation)


class Selecting(Skipping):
    def forward(self, x):
        hidden = self.first(x)[x[..., 0] > 0]
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return (hidden.flatten().square().sum() / 1000,)


def test_a_size_that_depends_on_the_data_crosses_stages(ranks):
    check(ranks, 2, Selecting, {})


def held_elements():
    workload = Workload(Skipping)
    model = autopar.compile(workload.model(), {"pp": 2, "zero": "auto"}, example_inputs=workload.batch())
    assert model.mesh.mesh_dim_names == ("pp",) and (model.dp_rank, model.dp_size) == (0, 1)
    assert "idle" in model.explain()
    return {name: each.shard.local.numel() > 0 for name, each in model.named_parameters()}


def test_a_rank_holds_only_its_stage(ranks):
    first, second = ranks.run(2, held_elements)
    assert {name for name in first if first[name] and second[name]} == {
        name for name in first if name == "first.weight" or name.startswith("blocks.1.")
    }
    assert first["blocks.0.0.weight"] and second["blocks.4.0.weight"]


def dropout_losses(recompute):
    workload = ZOO["nanogpt"]
    strategy = {"pp": 2, "zero": 0, "micro_batches": 2, "recompute": recompute}
    model = autopar.compile(workload.model(dropout=0.3), strategy, example_inputs=workload.batch(size=4))
    torch.manual_seed(0)
    losses = [model.train_step(workload.batch(size=4)).item() for _ in range(2)]
    return losses, nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(), torch.rand(()).item()


def test_dropout_leaves_the_generators_alike_and_recompute_changes_nothing(ranks):
    first, second = ranks.run(2, dropout_losses, "none")
    assert first == second and first[0][0] != first[0][1]
    assert ranks.run(2, dropout_losses, "full") == [first, second]


def refusals():
    workload, strategy = Workload(Skipping), {"pp": 2, "zero": 0, "micro_batches": 2}
    batch = workload.batch(size=4)
    with pytest.raises(autopar.AutoparError, match="Pass example_inputs"):
        autopar.compile(workload.model(), strategy)
    with pytest.raises(autopar.AutoparError, match="only 1 layer"):
        autopar.compile(nn.Linear(FEATURES, 2).double(), strategy, example_inputs=batch["x"])
    model = autopar.compile(workload.model(), strategy, example_inputs=batch)
    with pytest.raises(autopar.AutoparError, match="train_step"):
        model(**batch)
    with pytest.raises(autopar.AutoparError, match="did not return a scalar"):
        model.train_step(batch, loss_fn=lambda output, piece: output[0])
    with pytest.raises(autopar.AutoparError, match="last pipeline stage alone"):
        model.train_step(batch, loss_fn=lambda output, piece: output[1] + model.last.bias.square().sum())
    temperature = nn.Parameter(torch.ones(()))
    with pytest.raises(autopar.AutoparError, match="not the model's"):
        model.train_step(batch, loss_fn=lambda output, piece: output[1] / temperature)
    with pytest.raises(autopar.AutoparError, match="requires grad"):
        model.train_step(batch["x"].clone().requires_grad_())
    with pytest.raises(autopar.AutoparError, match="dp_rank"):
        model.train_step(workload.batch(seed=torch.distributed.get_rank(), size=4))
    kept = []
    model.first.register_forward_hook(lambda module, inputs, output: kept.append(output))
    with pytest.raises(autopar.AutoparError, match="stores a tensor"):
        model.train_step(batch)


def test_refusals_reach_every_rank(ranks):
    ranks.run(2, refusals)
