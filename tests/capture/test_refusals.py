"""What cannot be done raises on every rank, names the cause, and leaves the user's model alone."""

import inspect
import random
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.support.reference import assert_close, sgd
from tests.support.zoo import ZOO, Mlp, Workload, loss_of


def refuse_compile(workload, strategy, **options):
    """Returns the message, having checked that the model is the same and still trains in eager mode."""
    model, twin = workload.model(dist.get_rank()), workload.model(dist.get_rank())
    before = [(id(p), type(p), p.data_ptr()) for p in model.parameters()]
    with pytest.raises(autopar.AutoparError) as refusal:
        autopar.compile(model, strategy, **options)
    assert [(id(p), type(p), p.data_ptr()) for p in model.parameters()] == before
    for module in (model, twin):
        loss_of(module(**workload.batch())).backward()
        sgd(module.parameters()).step()
    assert_close(model.state_dict(), twin.state_dict(), "the refused model", tolerance=0)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        ({"zeros": 2}, ["zeros"]),
        ({"zero": 4}, ["zero", "4"]),
        ({"zero": "two"}, ["zero", "two"]),
        ({"dp": 3}, ["dp", "3", "2"]),
        ({"dp": 0}, ["dp", "0"]),
        ({"zero": 2, "shard_size": 3}, ["shard_size", "3"]),
        ({"partition": "random"}, ["random", "construction"]),
        ({"bucket_mb": -1}, ["bucket_mb", "-1"]),
        ({"capture": "eager", "tp": 2}, ["tp", "capture='eager'"]),
        ({"capture": "eager", "recompute": "full"}, ["recompute", "capture='eager'"]),
        ({"zero": 2, "partition": "use"}, ["example_inputs"]),
        ("no-such-plan.json", ["no-such-plan.json"]),
    ],
    ids=str,
)
def test_bad_strategy_is_refused_with_the_offending_value(ranks, strategy, words):
    for message in ranks.run(2, refuse_compile, ZOO["mlp"], strategy):
        assert all(word in message for word in words), message


class BranchOnValue(Mlp):
    def forward(self, x):
        hidden = self.hidden(x)
        if hidden.sum() > 0:  # untraceable
            hidden = -hidden
        return self.head(hidden)


class BranchOnItem(Mlp):
    def forward(self, x):
        hidden = self.hidden(x)
        if hidden.max().item() > 0.5:  # untraceable
            hidden = -hidden
        return self.head(hidden)


class TorchLayerDrop(Mlp):
    def forward(self, x):
        hidden = self.hidden(x)
        if torch.rand([]) < 0.5:  # untraceable
            hidden = -hidden
        return self.head(hidden)


class PythonLayerDrop(Mlp):
    def forward(self, x):
        hidden = self.hidden(x)
        if random.random() < 0.5:  # untraceable
            hidden = -hidden
        return self.head(hidden)


def assert_points_at_the_branch(message, model_class):
    lines, first = inspect.getsourcelines(model_class)
    line = first + next(index for index, text in enumerate(lines) if "# untraceable" in text)
    assert Path(__file__).name in message
    assert str(line) in message, f"line {line} is missing from: {message}"


def refuse_call(model_class):
    workload = Workload(model_class)
    with pytest.raises(autopar.AutoparError) as refusal:
        autopar.compile(workload.model(), {"zero": 2, "capture": "graph"})(**workload.batch(dist.get_rank()))
    return str(refusal.value)


@pytest.mark.parametrize("model_class", [BranchOnValue, BranchOnItem, TorchLayerDrop, PythonLayerDrop])
def test_branch_that_a_graph_would_freeze_is_refused_with_file_and_line(ranks, model_class):
    for message in ranks.run(2, refuse_call, model_class):
        assert_points_at_the_branch(message, model_class)


@pytest.mark.parametrize("strategy", [{"zero": 3, "partition": "use"}, {"tp": 2}, {"pp": 2}], ids=str)
def test_model_is_untouched_when_compile_needs_a_graph_and_gets_none(ranks, strategy):
    workload = Workload(BranchOnValue)
    for message in ranks.run(2, refuse_compile, workload, strategy, example_inputs=workload.batch()):
        assert_points_at_the_branch(message, BranchOnValue)


def wider_head():
    model = Mlp()
    model.head = nn.Linear(16, 6)
    return model


def extra_layer():
    model = Mlp()
    model.extra = nn.Linear(2, 2)
    return model


def frozen_bias():
    model = Mlp()
    model.second.bias.requires_grad_(False)
    return model


def refuse_odd_rank_out(construct, strategy):
    if dist.get_rank() != 2:
        construct, strategy = Mlp, {"zero": 2}
    start = time.monotonic()
    return refuse_compile(Workload(construct), strategy, timeout=30), time.monotonic() - start


@pytest.mark.parametrize(
    ("construct", "strategy", "difference"),
    [
        (wider_head, {"zero": 2}, "head."),
        (extra_layer, {"zero": 2}, "extra."),
        (frozen_bias, {"zero": 2}, "second.bias"),
        (Mlp, {"zero": 3}, "zero"),
        (Mlp, {"zero": 2, "bucket_mb": 1}, "bucket_mb"),
        (Mlp, {"zero": 7}, "zero"),
    ],
    ids=["shape", "extra_layer", "requires_grad", "stage", "bucket_size", "invalid_on_one_rank"],
)
def test_ranks_that_disagree_all_raise_at_once_and_name_the_difference(ranks, construct, strategy, difference):
    for message, seconds in ranks.run(3, refuse_odd_rank_out, construct, strategy):
        assert difference in message
        assert seconds < 20
