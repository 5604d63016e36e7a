"""Fused regions train like the reference, and one compilation serves every length."""

import pytest
import torch
from torch._dynamo.utils import counters

import autopar
from autopar.ir.regions import regions
from tests.module.test_pipeline import pipelined
from tests.passes.programs import after_passes, from_zoo
from tests.support.reference import check_training, sgd


def changing_lengths(run):
    optimizer, compiled = sgd(run.model.parameters()), []
    for step, (size, length) in enumerate(((3, 7), (5, 9), (6, 14), (2, 22))):
        for rank in run.turns():
            run.backward(run.loss(step, rank, size=size, length=length))
        run.update(optimizer)
        compiled.append(counters["stats"]["unique_graphs"])
    if run.is_parallel:
        assert "region" in run.model.graphs["backward"].code
        assert compiled[0] == compiled[-1] > 0


@pytest.mark.wide
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("llama", {"zero": 2}),
        ("gpt2", {"zero": 3, "recompute": "full"}),
        ("nanogpt", {"tp": 2, "sequence_parallel": True}),
    ],
)
def test_lengths_change_without_compiling_again(ranks, name, strategy):
    ranks.run(2, check_training, name, {**strategy, "compiler": "inductor"}, changing_lengths, deadline=800)


@pytest.mark.wide
@pytest.mark.timeout(900)
def test_in_a_pipeline(ranks):
    strategy = {"pp": 2, "zero": 0, "micro_batches": 2, "compiler": "inductor"}
    ranks.run(2, check_training, "nanogpt", strategy, pipelined, deadline=800)


def regions_run_uncompiled():
    with torch.compiler.set_stance("force_eager"):
        check_training("llama", {"zero": 3, "compiler": "inductor"})


@pytest.mark.wide
def test_cutting_the_graph_into_regions_keeps_its_meaning(ranks):
    ranks.run(2, regions_run_uncompiled)


def test_regions_hold_no_product_and_no_collective():
    program = after_passes(from_zoo("nanogpt"), 4, tp=2, zero=3, sequence_parallel=True, compiler="inductor")
    names = {getattr(node.target, "__name__", "") for region in regions(program.nodes) for node in region}
    assert names and not any("mm" in name or "start_" in name or name == "wait" for name in names)


def test_an_unknown_compiler_is_refused():
    with pytest.raises(autopar.AutoparError, match="Did you mean 'inductor'"):
        autopar.Strategy(compiler="induktor")
