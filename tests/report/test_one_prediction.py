"""`estimate`, `explain()`, `decisions.txt` and the report give one plan the same figures."""

import pytest
import torch.distributed as dist

import autopar
from autopar.ir.listing import format_bytes, format_seconds
from tests.planner.test_plan import Deep, tokens
from tests.report.test_pages import Page
from tests.support.marks import sweep

CASES = {
    "auto": {},
    "micro-batches": {"zero": 1, "micro_batches": 2, "partition": "construction"},
    "pipeline": {"pp": 2, "micro_batches": 4, "recompute": "full"},
    "interleaved": {"pp": 2, "micro_batches": 4, "schedule": "interleaved"},
    "sequence": {"tp": 2, "recompute": "selective"},
    "budget": {"zero": 3, "memory_budget": 0.9},
    "offload": {"zero": 3, "offload": "cpu", "recompute": "none"},
    "partly offloaded": {"zero": 3, "offload": "cpu", "recompute": "none", "memory_budget": 1.1},
}


def compare(fields, folder):
    """A budget is given as a multiple of the peak without one."""
    fields = dict(fields)
    if share := fields.pop("memory_budget", None):
        fields["memory_budget"] = int(share * autopar.estimate(Deep(5), fields, tokens(), cluster="2xcpu").peak_bytes)
    plan = autopar.estimate(Deep(5), fields, tokens(), cluster="2xcpu")
    model = autopar.compile(Deep(5), fields, example_inputs=tokens(), cluster="2xcpu", dump_dir=folder)
    prediction = model._engine.explanation.prediction
    assert (prediction.step_seconds, prediction.peak_bytes) == (pytest.approx(plan.step_seconds), plan.peak_bytes)
    seconds, peak = format_seconds(plan.step_seconds), format_bytes(plan.peak_bytes)
    assert f"step {seconds}:" in model.explain() and f"peak {peak}:" in model.explain()
    if dist.get_rank() == 0:
        assert (
            f"step {seconds}:" in (decisions := (folder / "decisions.txt").read_text()) and f"peak {peak}:" in decisions
        )
        page = Page(folder / "report.html").text
        assert f"{seconds} a step and {peak}" in page and f"The peak (●) is {peak}" in page


@pytest.mark.parametrize("name", sweep(CASES, ["pipeline"]))
def test_all_show_one_step_time_and_one_peak(ranks, tmp_path, name):
    ranks.run(2, compare, CASES[name], tmp_path)
