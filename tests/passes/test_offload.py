"""The offload pass, graph in and graph out."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import autopar
from autopar.cost_models.profile import Profile
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.passes.context import Context
from autopar.passes.offload import offload
from autopar.verification.check import check_rank

LAYERS, WIDTH = 6, 32
LAYER_BYTES = WIDTH * WIDTH * 4


class Chain(nn.Module):
    """Its first layer is also its last."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))

    def forward(self, x):
        for layer in (*self.layers, self.layers[0]):
            x = layer(x).tanh()
        return x.sum()


def paging(phase):
    """The fetches and products of one phase, in order."""
    strategy = {"offload": "cpu", "recompute": "none"}
    model = autopar.compile(Chain(), strategy, example_inputs=torch.ones(64, WIDTH))
    model(torch.ones(64, WIDTH))
    program = model._engine.session.latest.program
    assert not any(node.users for node in program.placeholders("parameter").values())
    return [
        ops.literal(node) if node.target is ops.start_fetch else ops.name_of(node)
        for node in program.nodes
        if facts(node).phase == phase and ops.name_of(node) in ("start_fetch", "mm", "evict")
    ]


def test_each_fetch_starts_one_chunk_ahead_and_a_shared_weight_comes_twice(ranks):
    (events,) = ranks.run(1, paging, "forward")
    assert events == [0, *(each for chunk in (1, 2, 3, 4, 5, 0) for each in (chunk, "mm", "evict")), "mm", "evict"]


def fetches_with_room(layers):
    model = autopar.compile(Chain(), {"offload": "cpu", "recompute": "none"}, example_inputs=torch.ones(64, WIDTH))
    engine = model._engine
    programs = {each.name: each.program for each in engine.explanation.outcomes}
    bucketed, leanest = programs["bucket_communication"], programs["offload"]
    costs = engine.resolution.costs(leanest)
    profile = Profile(leanest, costs)
    budget = profile.peak_bytes + layers * LAYER_BYTES
    paged = offload(bucketed, Context(replace(model.strategy, memory_budget=budget), costs))
    assert Profile(paged, costs).peak_bytes <= budget
    return [ops.literal(node) for node in paged.calls(ops.start_fetch) if facts(node).phase == "backward"]


def test_the_farthest_next_use_is_evicted_first(ranks):
    none, some, plenty = (ranks.run(1, fetches_with_room, layers)[0] for layers in (0, 3, 100))
    assert len(none) > len(some) > len(plenty) == 0
    assert some == none[-len(some) :]


@pytest.mark.wide
@pytest.mark.parametrize("strategy", [{"zero": 3, "offload": "disk"}, {"zero": 1, "offload": "cpu"}], ids=str)
def test_verify_covers_the_pass(ranks, strategy):
    report = ranks.run(2, checked, strategy)[0]
    assert report.ok, report
    assert "unchanged" not in next(line for line in str(report).splitlines() if line.strip().startswith("offload"))


def checked(strategy):
    torch.manual_seed(0)
    passes = [autopar.Pass("nothing", after="offload", run=lambda graph, facts: None)]
    return check_rank(Chain().double(), autopar.Strategy(**strategy), torch.ones(3, WIDTH).double(), passes)
