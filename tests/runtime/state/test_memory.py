"""Sharding frees memory, as the allocator sees it."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import autopar
from tests.support.marks import sweep

# By path, because FairScale installs a package named `benchmarks` that hides ours.
measure_peak_bytes = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/peak_memory.py"))["measure_peak_bytes"]

LAYERS, WIDTH = 24, 128
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4


def peak_in_models(zero, partition, backward=True):
    """The peak of a steady step in multiples of the weights' size. Activations are tiny and plain SGD has no state."""

    def step(state):
        model, optimizer = state
        with torch.set_grad_enabled(backward):
            loss = model(torch.ones(2, WIDTH)).sum()
        if backward:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def build():
        layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        model = autopar.compile(layers, {"zero": zero, "partition": partition, "bucket_mb": WIDTH * WIDTH * 4 / 2**20})
        state = model, torch.optim.SGD(model.parameters(), lr=0.1)
        step(state)
        return state

    return measure_peak_bytes(build, step)[1] / MODEL_BYTES


def test_stage_0_holds_all_weights_and_all_gradients(ranks):
    assert ranks.run(2, peak_in_models, 0, "auto") == pytest.approx([2, 2], abs=0.1)


@pytest.mark.parametrize("partition", sweep(["construction", "even"], ["construction"]))
def test_stage_2_never_holds_all_gradients(ranks, partition):
    for peak in ranks.run(2, peak_in_models, 2, partition):
        assert 0.5 <= peak - 1 < 0.75


@pytest.mark.parametrize("partition", sweep(["construction", "even"], ["construction"]))
def test_stage_3_holds_less_in_all_than_the_weights_alone(ranks, partition):
    for peak in ranks.run(4, peak_in_models, 3, partition):
        assert 0.5 <= peak < 0.95


@pytest.mark.parametrize("partition", sweep(["construction", "even"], ["construction"]))
def test_stage_3_frees_each_gather_in_evaluation(ranks, partition):
    for peak in ranks.run(2, peak_in_models, 3, partition, backward=False):
        assert 0.5 <= peak < 0.7
