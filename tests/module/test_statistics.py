from dataclasses import astuple

import pytest
import torch
from torch import nn

import autopar
from tests.support.marks import sweep
from tests.support.reference import Run, check_training, sgd
from tests.support.zoo import FEATURES, HIDDEN

SETUPS = {
    "zero0": (2, {"zero": 0}),
    "zero1": (2, {"zero": 1}),
    "even": (2, {"zero": 2, "partition": "even"}),
    "zero3": (2, {"zero": 3}),
    "disk": (2, {"zero": 3, "offload": "disk"}),
    "cpu": (2, {"zero": 1, "offload": "cpu"}),
    "replicas": (4, {"zero": 3, "shard_size": 2, "partition": "even"}),
    "tp": (4, {"zero": 1, "tp": 2}),
    "pp": (4, {"zero": 2, "pp": 2}),
}


class Uneven(nn.Module):
    """Has a tied, a frozen, an unused and a one-element parameter."""

    def __init__(self) -> None:
        super().__init__()
        layers = [(nn.Linear(FEATURES, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, FEATURES)) for _ in range(2)]
        self.blocks = nn.ModuleList(nn.Sequential(*each) for each in layers)
        self.blocks[1][2].bias = self.blocks[0][2].bias
        self.blocks[0][0].bias.requires_grad_(False)
        self.unused, self.gain = nn.Parameter(torch.randn(5)), nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return (x * self.gain).square().mean()


def moments(tensor):
    return (None, None) if tensor is None else (tensor.mean().item(), tensor.std(correction=0).item())


def by_hand(model, step):
    before = {name: (p.detach().clone(), moments(p.grad)) for name, p in model.named_parameters()}
    step()
    return {
        name: (*moments(before[name][0]), *before[name][1], *moments(p - before[name][0] if p.requires_grad else None))
        for name, p in model.named_parameters()
    }


def log_each_step(run: Run):
    optimizer = sgd(run.model.parameters())
    for step in range(2):
        for rank in run.turns():
            batch = run.batch(step, rank)
            if run.is_parallel and run.model.strategy.pp > 1:
                run.model.train_step(batch)
            else:
                with run.no_sync():
                    run.model(**batch).backward()
        if run.is_parallel:
            rows = {k: astuple(v) for k, v in autopar.parameter_statistics(run.model, step=optimizer.step).items()}
        else:
            rows = by_hand(run.model, optimizer.step)
        for name, row in rows.items():
            run.record(f"{name} {[each is None for each in row]}", [each or 0.0 for each in row])
        optimizer.zero_grad()
    return rows


@pytest.mark.parametrize("setup", sweep(SETUPS, ["zero1", "even"]))
def test_statistics_equal_those_of_one_process_on_every_rank(ranks, setup):
    world_size, strategy = SETUPS[setup]
    results = ranks.run(world_size, check_training, Uneven, strategy, log_each_step)
    assert all(each == results[0] for each in results)


def measure_far_from_zero(precision):
    layer = nn.Linear(1500, 1500, bias=False, dtype=torch.float32 if precision else torch.float64)
    layer.weight.data += 1e4 if precision else 1e8
    expected = moments(layer.weight.detach().double())
    model = autopar.compile(layer, {"zero": 3, "partition": "even", "precision": precision})
    row = astuple(autopar.parameter_statistics(model)["weight"])
    assert row[:2] == pytest.approx(expected, rel=1e-6) and row[2:] == (None,) * 4


@pytest.mark.parametrize("precision", sweep([None, "bf16"], [None]))
def test_a_small_spread_survives_a_large_mean(ranks, precision):
    ranks.run(2, measure_far_from_zero, precision)


def test_misuse_is_refused():
    with pytest.raises(autopar.AutoparError, match="not a Linear"):
        autopar.parameter_statistics(nn.Linear(2, 2))
    model = autopar.compile(nn.Linear(2, 2), {"zero": 0})
    with pytest.raises(autopar.AutoparError, match=r"step=optimizer\.step"):
        autopar.parameter_statistics(model, step=sgd(model.parameters()))
