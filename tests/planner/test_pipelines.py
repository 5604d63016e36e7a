from dataclasses import replace

import pytest
import torch
from torch import nn

import autopar
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.pipeline import pipeline_seconds
from autopar.ir.pipeline import Timetable
from autopar.planner.degrees import with_degrees
from autopar.planner.estimator import Estimator
from autopar.planner.formulas import formulas
from autopar.strategy import Strategy
from tests.planner.test_plan import Deep, on_meta, small, tokens, whole_workload

wide = pytest.mark.wide


@pytest.mark.parametrize(("kind", "turns"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)])
def test_equal_stages_have_the_textbook_bubble(kind, turns):
    table = Timetable(kind, 4, turns, 4096)
    seconds = pipeline_seconds(table, [1.0] * table.stages, [2.0] * table.stages, [0.0] * table.stages)
    assert seconds == pytest.approx(3 * (4096 * turns + 3))


@pytest.mark.parametrize("count", [1, 5, 12, 64, 67])
@pytest.mark.parametrize(("kind", "turns"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)])
def test_uneven_stages_take_what_the_timetable_says(kind, turns, count):
    table = Timetable(kind, 4, turns, count)
    forward = [1 + 0.1 * (stage * 5 % 3) for stage in range(table.stages)]
    backward, messages = [2 * each for each in forward], [0.05 * (1 + stage) for stage in range(table.stages)]
    times = table.times(
        lambda task: (backward if task.is_backward else forward)[task.stage],
        lambda task: messages[task.stage - task.is_backward],
    )
    exact = max(stop for _, stop in times.values())
    assert pipeline_seconds(table, forward, backward, messages) == pytest.approx(
        exact, rel=0.02 if count > 12 else 1e-9
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"pp": 4, "zero": 0},
        pytest.param({"pp": 2, "tp": 2, "sequence_parallel": True}, marks=wide),
        pytest.param({"pp": 2, "zero": 1, "schedule": "gpipe", "recompute": "full"}, marks=wide),
        pytest.param({"pp": 2, "zero": 3, "schedule": "interleaved", "precision": "bf16"}, marks=wide),
    ],
    ids=str,
)
def test_estimate_of_a_pipeline_matches_the_passes_at_full_depth(fields):
    estimator = Estimator(whole_workload(), Cluster.load("4xa100"))
    given = {"micro_batches": 4, "recompute": "none", "zero": 0, "sequence_parallel": False, "partition": "even"}
    strategy = with_degrees(Strategy(**given | fields), 4)
    folded, whole = (estimator.estimate(strategy, 8, whole=each) for each in (False, True))
    assert folded.prediction.heaviest.program.repeats
    assert folded.resolution.settled.cut.homes == whole.resolution.settled.cut.homes
    assert 0.995 * whole.peak_bytes <= folded.peak_bytes <= 1.08 * whole.peak_bytes
    assert folded.step_seconds == pytest.approx(whole.step_seconds, rel=0.03)


def train_under(strategy):
    torch.manual_seed(0)
    model = autopar.compile(Deep(depth=2), strategy, example_inputs=tokens(4, 16))
    return float(model.train_step(tokens(4, 16)))


def test_compile_accepts_a_pipeline_at_the_peak_that_was_planned(ranks):
    fields = {"pp": 2, "micro_batches": 4, "recompute": "none", "optimizer": "sgd"}
    plan = autopar.estimate(Deep(depth=2), fields, tokens(4, 16), cluster="2xcpu")
    first, second = ranks.run(2, train_under, replace(plan.strategy, memory_budget=plan.peak_bytes))
    assert first == second > 0


def test_a_pipeline_wins_where_the_links_are_slow():
    cluster = Cluster.load("2xa100")
    slow = replace(cluster, within_node=replace(cluster.within_node, bytes_per_second=1e6))
    fixed = {"tp": 1, "recompute": "none"}
    plans = autopar.plan(on_meta(), tokens(length=2), cluster=slow, global_batch=4, fixed=fixed)
    assert plans[0].strategy.pp == 2 and any(each.strategy.pp == 1 for each in plans)


@wide
def test_formulas_of_a_pipeline_count_the_micro_batches_in_flight():
    def at(length):
        fields = {"pp": 4, "micro_batches": 4, "recompute": "none", "memory_budget": "20MB"}
        return autopar.estimate(on_meta(), fields, tokens(8, length), cluster="4xa100")

    longest = formulas(at(64)._estimate).largest("seq")
    assert at(longest).peak_bytes == pytest.approx(20e6, rel=0.05)


def test_degrees_that_do_not_fit_a_cluster_are_refused_without_torchrun():
    with pytest.raises(autopar.AutoparError, match=r"pp=3 does not fit a cluster of 4.*plan for 3 devices"):
        autopar.estimate(small(), {"pp": 3}, tokens(), cluster="4xa100")


def test_offload_is_planned_only_into_host_memory_that_the_cluster_has():
    def best(host_bytes, **fixed):
        cluster = Cluster.load("1xa100")
        cluster = replace(cluster, device=replace(cluster.device, host_memory_bytes=host_bytes))
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(32)))
        fixed = {"recompute": "none", "memory_budget": "12MB"} | fixed
        return autopar.plan(model, torch.zeros(2, 256), cluster=cluster, global_batch=2, fixed=fixed)[0]

    offloading, roomy = best(2**30), best(2**30, memory_budget="1GB")
    assert offloading.fits and offloading.strategy.offload == "cpu" and roomy.strategy.offload is None
    assert offloading.step_seconds > roomy.step_seconds
    assert not any(each.fits for each in (best(0), best(2**20), best(2**20, offload="cpu"), best(2**30, offload=None)))
