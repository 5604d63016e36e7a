"""`model.profile()` on real ranks. How near the prediction comes is a matter for the benchmark."""

import json
import time

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.planner.test_plan import Deep, tokens
from tests.support.marks import sweep

PAUSE = 0.05
CASES = {
    "stage 2": {"zero": 2},
    "stage 3 in bf16": {"zero": 3, "precision": "bf16"},
    "micro-batches": {"zero": 1, "micro_batches": 2},
    "tensor parallel": {"tp": 2},
    "pipeline": {"pp": 2, "micro_batches": 2, "schedule": "zero_bubble"},
}


def train(fields, path=None, steps=3, late_rank=None):
    torch.manual_seed(0)
    model, batch = autopar.compile(Deep(2), {"recompute": "none"} | fields, example_inputs=tokens(4, 16)), tokens(4, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    with model.profile() as report:
        for _ in range(steps):
            time.sleep(PAUSE * (dist.is_initialized() and dist.get_rank() == late_rank))
            model.train_step(batch)
            optimizer.step()
            optimizer.zero_grad()
    if path and model.dp_rank == 0:
        report.write_timeline(path)
    return report, model


def figures(fields):
    report, model = train(fields)
    planned = report._expected.memory_bytes
    return report.seconds, report.tokens_per_second * report.step_seconds / model.dp_size, report.memory_bytes, planned


@pytest.mark.parametrize("name", sweep(CASES, ["stage 2"]))
def test_all_ranks_report_one_step_with_the_tokens_and_the_memory_that_were_planned(ranks, name):
    first, second = ranks.run(2, figures, CASES[name])
    seconds, tokens_of_a_replica, memory, planned = first
    assert first[:3] == second[:3] and all(each > 0 for each in seconds.values())
    assert tokens_of_a_replica == pytest.approx(4 * 16)
    assert memory == pytest.approx(planned, rel=0.1)


def with_a_late_rank(path):
    report, _ = train({"zero": 2}, path, late_rank=1)
    return report.slowest_rank, report.seconds["host"], str(report)


def test_a_rank_that_is_slow_to_load_its_batch_is_named_and_shows_in_the_timeline(ranks, tmp_path):
    (slowest, host_seconds, text), _ = ranks.run(2, with_a_late_rank, tmp_path / "deep" / "trace.json")
    assert slowest == 1 and host_seconds >= PAUSE
    assert all(
        each in text for each in ("Slowest rank: 1", "Rank 1 works", "exposed communication", "MFU", "predicted")
    )
    events = json.loads((tmp_path / "deep" / "trace.json").read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    assert list(names.values()) == ["rank 0", "rank 1", "predicted"]
    for process in (1, 2):
        slices = [each for each in events if each["ph"] == "X" and each["pid"] == process]
        assert [each["name"] for each in slices if each["cat"] != "communication"] == [
            "forward",
            "backward",
            "AdamW",
        ] * 3
        ends = []
        for each in slices:
            ends = [end for end in ends if end > each["ts"]]
            assert all(each["ts"] + each["dur"] <= end for end in ends), "Perfetto drops slices that are not nested"
            ends.append(each["ts"] + each["dur"])


def test_a_step_that_compiles_is_left_out_and_accumulated_calls_are_one_step():
    model = autopar.compile(Deep(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.profile() as report:
        for _ in range(3):
            for _ in range(2):
                model(tokens(2, 8)).backward()
            optimizer.step()
            optimizer.zero_grad()
        with pytest.raises(autopar.AutoparError, match="after the"):
            str(report)
    assert report.steps == 2 and "without 1 that compiled" in str(report)
    assert report.tokens_per_second * report.step_seconds == pytest.approx(2 * 2 * 8)
    assert 0 < report.mfu < 1 and report.predicted_seconds.keys() == report.seconds.keys()


@pytest.mark.wide
def test_eager_calls_are_measured_without_a_prediction():
    report, _ = train({"capture": "eager"})
    assert report.predicted_seconds is None and report.seconds["compute"] > 0 and "ran eagerly" in str(report)


def test_a_block_without_a_step_or_inside_another_is_refused_and_leaves_no_hook():
    model = autopar.compile(torch.nn.Linear(2, 2))
    with pytest.raises(autopar.AutoparError, match="no training step"), model.profile():
        pass
    with pytest.raises(autopar.AutoparError, match="profiled already"), model.profile(), model.profile():
        pass
    with model.profile() as report:
        model(torch.ones(3, 2)).sum().backward()
    assert report.steps == 1 and report.seconds["optimizer"] == 0
    assert model._engine.world.stopwatch is None is model._engine.observer


def test_a_closure_is_not_counted_as_the_optimizer():
    model, batch = autopar.compile(Deep(2), example_inputs=tokens(4, 16)), tokens(4, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def closure():
        time.sleep(PAUSE)
        return model.train_step(batch)

    optimizer.step(closure)
    with model.profile() as report:
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(closure)
    assert report.steps == 3 and report.seconds["host"] >= PAUSE and report.memory_bytes["gradients"] > 0
