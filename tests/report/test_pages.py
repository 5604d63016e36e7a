from dataclasses import replace
from functools import cache
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import autopar
from autopar.ir.listing import format_bytes
from autopar.planner.estimator import Estimate
from autopar.report.drawing import heaviest_per_column
from autopar.report.explanation import Explanation
from autopar.report.figures import Run, columns, verdict
from autopar.report.pages import write_dumps, write_plan_report
from autopar.report.step import drawn_step
from tests.passes.programs import resolved, traced
from tests.support.marks import sweep

NAME = '<img src=x onerror="f()">&amp;'


class Blocks(nn.Module):
    def __init__(self, depth: int, width: int, name: str = "blocks") -> None:
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(depth))
        self.add_module(name, nn.Sequential(*blocks))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return next(self.children())(x).square().mean()


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.tags: list[tuple[str, dict[str, str | None]]] = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data: str) -> None:
        self.text += data

    def all(self, name: str) -> list[dict[str, str | None]]:
        return [attributes for tag, attributes in self.tags if tag == name]


@cache
def compiled(zero: int = 3) -> Explanation:
    program = traced(Blocks(2, 16, NAME), x=torch.ones(4, 16))
    resolution = resolved(program, 4, zero=zero)
    return Explanation(NAME, resolution, resolution.run_passes(program, 0))


@cache
def estimated(depth: int, ranks: int, zero: int, tp: int = 1) -> Estimate:
    with torch.device("meta"):
        model = Blocks(depth, 1024)
    strategy = {"zero": zero, "tp": tp, "partition": "even", "bucket_mb": 16, "recompute": "none", "micro_batches": 1}
    return autopar.estimate(model, strategy, {"x": torch.ones(4, 64, 1024)}, cluster=f"{ranks}xa100-80gb")._estimate


def test_names_from_the_model_stay_text_and_nothing_is_fetched(tmp_path: Path) -> None:
    write_dumps(tmp_path, compiled())
    first = estimated(6, 4, 2)
    overridden = replace(first, strategy=replace(first.strategy, overrides={NAME: {"zero": 3}}))
    write_plan_report(tmp_path / "plan.html", NAME, [replace(overridden, outcomes=compiled().outcomes)], Run())
    for page in map(Page, (tmp_path / "report.html", tmp_path / "plan.html")):
        assert f"# {NAME}.0.0" in page.text
        assert not {"img", "script", "link"} & {tag for tag, _ in page.tags}
        assert not any({"src", "onerror"} & attributes.keys() for _, attributes in page.tags)
        assert all(str(each["href"]).startswith("#") for each in page.all("a"))


@pytest.mark.parametrize("zero", [0, 3])
def test_a_program_report_repeats_exactly_with_every_pass_collapsed(tmp_path: Path, zero: int) -> None:
    for name in ("first", "second"):
        write_dumps(tmp_path / name, compiled(zero))
    assert (tmp_path / "first/report.html").read_bytes() == (tmp_path / "second/report.html").read_bytes()
    page, outcomes = Page(tmp_path / "first/report.html"), compiled(zero).outcomes
    assert [each["id"] for each in page.all("section")] == ["candidates", "memory", "timeline", "partition", "passes"]
    assert page.all("details") == [{}] * len(outcomes)
    assert all(str(decision) in page.text for each in outcomes for decision in each.decisions)


def test_charts_of_a_program_agree_with_its_prediction() -> None:
    prediction = compiled().prediction
    step = drawn_step(prediction.heaviest)
    peak = np.argmax(sum(step.memory_bytes.values()))
    assert {kind: each[peak] for kind, each in step.memory_bytes.items()} == prediction.memory_bytes
    assert np.sum(list(step.lanes.compute.values())) == pytest.approx(
        prediction.compute_seconds + prediction.optimizer_seconds + prediction.host_seconds
    )
    assert np.sum(list(step.lanes.collectives.values())) == pytest.approx(
        sum(each.communication_seconds for each in prediction.heaviest.timelines.values())
    )


@pytest.mark.parametrize(("zero", "tp"), [(2, 1), (3, 2)])
def test_the_timeline_of_a_plan_agrees_with_its_estimate(zero: int, tp: int) -> None:
    estimate = estimated(6, 4, zero, tp)
    lanes = drawn_step(estimate.prediction.heaviest).lanes
    parts = estimate.prediction.parts
    assert lanes.seconds == pytest.approx(estimate.step_seconds - parts["slow ranks"])
    assert np.sum(list(lanes.compute.values())) == pytest.approx(parts["compute"] + parts["optimizer"] + parts["host"])
    assert ("tp" in lanes.collectives) == (tp > 1)


def test_a_plan_over_its_budget_says_so(tmp_path: Path) -> None:
    first = estimated(6, 4, 2)
    tight = replace(first, strategy=replace(first.strategy, memory_budget=first.peak_bytes - 2**20))
    write_plan_report(tmp_path / "report.html", "Blocks", [tight], Run())
    assert f"{format_bytes(first.peak_bytes)}, 1.0 MiB over the budget" in Page(tmp_path / "report.html").text


@pytest.mark.wide
def test_a_deep_model_on_many_ranks_makes_a_small_page(tmp_path: Path) -> None:
    write_plan_report(
        tmp_path / "report.html", "Blocks", [replace(estimated(80, 1024, 3), outcomes=compiled().outcomes)] * 20, Run()
    )
    assert (tmp_path / "report.html").stat().st_size < 100_000


def test_downsampling_keeps_the_peak() -> None:
    totals = np.ones(10_000)
    totals[4321] = 2
    assert 4321 in heaviest_per_column(totals, 100)


def test_plans_that_cannot_be_told_apart_are_ties_and_a_nearly_full_device_is_tight() -> None:
    first = estimated(6, 4, 2)

    def slower(factor: float) -> Estimate:
        return replace(first, prediction=replace(first.prediction, step_seconds=factor * first.step_seconds))

    assert columns([first, slower(1.02), slower(1.2)], Run())["note"] == ["tie", "tie", ""]
    assert "note" not in columns([first, slower(1.2)], Run())
    devices = (replace(first.cluster.device, memory_bytes=int(first.peak_bytes * each)) for each in (1.2, 1.3, 1.5))
    verdicts = [verdict(replace(first, cluster=replace(first.cluster, device=each))) for each in devices]
    assert verdicts == ["does not fit", "fits, but it is tight", "fits"]


@pytest.mark.parametrize("schedule", sweep(["interleaved", "zero_bubble"], ["zero_bubble"]))
def test_the_page_of_a_pipeline_has_every_stage_and_the_passes_of_that_plan(tmp_path: Path, schedule: str) -> None:
    with torch.device("meta"):
        model = Blocks(8, 64, NAME)
    strategy = {"pp": 4, "micro_batches": 8, "schedule": schedule, "recompute": "none"}
    found = autopar.estimate(model, strategy, {"x": torch.ones(8, 64)}, cluster="4xa100")._estimate
    write_plan_report(tmp_path / "report.html", NAME, [found], Run())
    page, stages = Page(tmp_path / "report.html"), len(found.prediction.stages)
    assert all(f"pp rank {rank}" in page.text for rank in range(4)) and not page.all("img")
    assert len(page.all("tr")) == 2 + 1 + stages and f"{NAME}.7" in page.text
    assert found.outcomes[-1].program is found.prediction.heaviest.profile.source and "pp 4 x" in page.text
