"""`train_step` against the uncut batch, and with a `loss_fn` against a loop over the pieces."""

from functools import partial

import pytest
import torch
from torch import nn

import autopar
from tests.support.marks import stages, sweep
from tests.support.reference import check_training, sgd, train_step, train_step_by_pieces
from tests.support.stack import STRATEGIES, Stack
from tests.support.zoo import FEATURES, Mlp, Workload, loss_of


class OwnLoss(Stack):
    """Counts the positions whose first feature is positive, which differ in number between the samples."""

    def forward(self, x):
        y, counted = super().forward(x), x[..., :1] > 0
        return y, ((y - 0.5).square() * counted).sum() / counted.sum() + y.abs().mean()


class Stateful(Mlp):
    """Moves a buffer in place, a buffer by assignment and a Python attribute."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(FEATURES)
        self.register_buffer("mean", torch.zeros(FEATURES))
        self.calls = torch.zeros(())

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean((0, 1))
        self.calls = self.calls + 1
        return super().forward(self.norm(x.mT).mT - self.mean * self.calls)


def two_calls_per_step(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            for call in range(2):
                run.record("loss", train_step(run, run.batch(10 * step + call, rank, size=5)))
        run.update(optimizer)


@pytest.mark.parametrize("name", sweep(STRATEGIES, ["zero1", "zero3 even", "sequence"]))
def test_five_samples_in_two_micro_batches_twice_per_step(ranks, name):
    ranks.run(2, check_training, OwnLoss, {**STRATEGIES[name], "micro_batches": 2}, two_calls_per_step)


def one_rank_runs_short(run, penalty):
    """Without the penalty, only the repeated micro-batch reduces what the earlier ones deferred."""

    def loss_fn(output, piece):
        return loss_of(output) + (run.parameter("head.weight").square().sum() if penalty else 0)

    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            batch = run.batch(step, rank, size=2 if rank == step else 6)
            run.record("loss", train_step_by_pieces(run, batch, 3, loss_fn))
        run.update(optimizer)


@stages(0, 3)
def test_a_rank_with_fewer_samples_than_micro_batches_adds_nothing(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero, "micro_batches": 3}, one_rank_runs_short, penalty=zero != 1)


def state_after_a_short_batch(zero):
    workload = Workload(Stateful)
    model, twin = autopar.compile(workload.model(), {"zero": zero, "micro_batches": 3}), workload.model()
    x = workload.batch(size=3 if model.dp_rank else 1)["x"]
    model.train_step(x, loss_fn=lambda output, piece: loss_of(output))
    for piece in x.split(1):
        twin(piece)
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()), rtol=1e-9, atol=1e-9)
    assert model.calls == len(x)


@stages(3, among=(0, 3))
def test_a_rank_with_fewer_samples_keeps_its_state_still(ranks, zero):
    ranks.run(2, state_after_a_short_batch, zero)


def labelled(run, as_tuple):
    optimizer, scaler = sgd(run.model.parameters()), torch.amp.GradScaler("cpu", init_scale=64.0)
    label = 1 if as_tuple and run.is_parallel else "y"

    def loss_fn(output, piece):
        return loss_of(output - piece[label])

    for step in range(3):
        for rank in run.turns():
            x = run.batch(step, rank, size=5)["x"]
            batch = (x, x[..., :4].sin()) if label == 1 else {"x": x, "y": x[..., :4].sin()}
            run.record("loss", train_step_by_pieces(run, batch, 2, loss_fn, scaler))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("as_tuple", [True, False])
def test_loss_fn_gets_labels_that_the_model_does_not_take_and_the_loss_is_scaled(ranks, as_tuple):
    ranks.run(2, check_training, "mlp", {"zero": 2, "micro_batches": 2}, labelled, as_tuple=as_tuple)


def bad_calls():
    model, x = autopar.compile(Mlp(), {"micro_batches": 2}), torch.randn(4, FEATURES)
    refused = partial(pytest.raises, autopar.AutoparError)
    for batch in (x[:0], {}, None, "text", torch.tensor(1.0)):
        with refused(match="at least one sample"):
            model.train_step(batch)
    with refused(match="no single scalar loss"):
        model.train_step(x)
    with refused(match="did not return a scalar"):
        model.train_step(x, loss_fn=lambda output, piece: output)
    with refused(match="loss_fn='mse'"):
        model.train_step(x, loss_fn="mse")
    with refused(match="GradScaler"):
        model.train_step(x, scaler=True)
    assert all(each.grad is None for each in model.parameters())


def test_bad_arguments_are_refused(ranks):
    ranks.run(1, bad_calls)


def one_rank_has_a_bad_batch():
    model, x = autopar.compile(OwnLoss(), {"micro_batches": 2}), torch.randn(4, 3, FEATURES)
    with pytest.raises(autopar.AutoparError, match="at least one sample"):
        model.train_step(x[:0] if model.dp_rank else x)
    assert model.train_step(x).isfinite()


def test_a_batch_that_one_rank_refuses_is_refused_by_all(ranks):
    ranks.run(2, one_rank_has_a_bad_batch)


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "2", None])
def test_a_bad_count_is_refused(value):
    with pytest.raises(autopar.AutoparError, match=r"micro_batches=.*1 or more"):
        autopar.Strategy(micro_batches=value)
