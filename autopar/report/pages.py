"""The two reports: of the plans that a search found, and of a program that was compiled."""

import os
from collections.abc import Sequence
from pathlib import Path

from autopar.cost_models.prediction import Prediction
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.program import Program
from autopar.planner.estimator import Estimate
from autopar.report.candidates import alternatives, strategies
from autopar.report.document import write_document
from autopar.report.explanation import Explanation
from autopar.report.figures import Run, summary, verdict
from autopar.report.markup import Markup
from autopar.report.memory_chart import memory_chart
from autopar.report.partition_chart import partition_chart
from autopar.report.pass_diffs import pass_diffs
from autopar.report.pipeline_chart import pipeline_chart
from autopar.report.step import drawn_step
from autopar.report.timeline_chart import timeline_chart


def write_plan_report(path: str | os.PathLike[str], model_name: str, estimates: Sequence[Estimate], run: Run) -> None:
    """The charts and the passes are of `estimates[0]`."""
    first = estimates[0]
    title = f"{model_name} on {first.cluster.devices:,} x {first.cluster.device.name}"
    lead = (f"{_summary(first.prediction)}, which {verdict(first)}.", *summary(first, run), str(first.strategy))
    sections = {
        "Candidates": strategies(estimates, run),
        **_charts(first.prediction, first.budget_bytes),
        "Passes": pass_diffs(first.outcomes, _whose(first.outcomes[-1].program)),
    }
    write_document(path, title, "\n".join(lead), sections)


def _whose(program: Program) -> str:
    note = f"As they ran for this plan on rank {program.rank}" + (
        f", for stage {program.stage}." if program.cut else "."
    )
    if repeated := [f"{each.module} for {each.count}" for each in program.repeats if each.count > 1]:
        return f"{note} A few blocks stand for the others: {', '.join(repeated)}."
    return note


def write_dumps(folder: Path, explanation: Explanation) -> None:
    """The passes' dumps, and the report beside them."""
    explanation.write_dumps(folder)
    title, _, strategy = explanation.headline.partition("\n")
    sections = {
        "Candidates": alternatives(explanation),
        **_charts(explanation.prediction, explanation.resolution.budget_bytes),
        "Passes": pass_diffs(explanation.outcomes, ""),
    }
    write_document(folder / "report.html", title, f"{_summary(explanation.prediction)}.\n{strategy}", sections)


def _summary(prediction: Prediction) -> str:
    seconds, nbytes = format_seconds(prediction.step_seconds), format_bytes(prediction.peak_bytes)
    return f"Predicted: {seconds} a step and {nbytes} on the heaviest rank"


def _charts(prediction: Prediction, budget_bytes: int) -> dict[str, Markup]:
    step, rounds = drawn_step(prediction.heaviest), prediction.heaviest.costs.micro_batches
    program = step.program
    sizes = ", ".join(f"{each.symbol}={each.hint}" for each in program.symbols)
    whose = f"The heaviest rank at {sizes}" if sizes else "The heaviest rank"
    what = "One step" if rounds == 1 else f"The last of {rounds} micro-batches, and the update"
    pipeline = {"Pipeline": pipeline_chart(prediction, budget_bytes)} if program.cut else {}
    if program.cut:
        whose += f", while it runs stage {program.stage}"
        what += f", on stage {program.stage}"
    return {
        **pipeline,
        "Memory": memory_chart(step, budget_bytes, whose),
        "Timeline": timeline_chart(step.lanes, what),
        "Partition": partition_chart(step),
    }
