"""The two reports: of the plans that a search found, and of a program that was compiled."""

import os
from collections.abc import Sequence
from pathlib import Path

from autopar.cost_models.prediction import Prediction
from autopar.ir.listing import format_bytes, format_seconds
from autopar.planner.estimator import Estimate
from autopar.report.candidates import alternatives, strategies
from autopar.report.document import write_document
from autopar.report.explanation import Explanation
from autopar.report.markup import Markup
from autopar.report.memory_chart import memory_chart
from autopar.report.partition_chart import partition_chart
from autopar.report.pass_diffs import pass_diffs
from autopar.report.step import drawn_step
from autopar.report.timeline_chart import timeline_chart


def write_plan_report(
    path: str | os.PathLike[str], estimates: Sequence[Estimate], shown: Explanation, note: str
) -> None:
    """The charts are of `estimates[0]`. `note` says what `shown` was compiled from."""
    first = estimates[0]
    title = f"{shown.model_name} on {first.resolution.mesh.world_size:,} x {first.cluster.device.name}"
    lead = f"{_summary(first.prediction)}, which {'fits' if first.fits else 'does not fit'}.\n{first.strategy}"
    charts = _charts(first.prediction, first.budget_bytes)
    write_document(
        path, title, lead, {"Candidates": strategies(estimates), **charts, "Passes": pass_diffs(shown.outcomes, note)}
    )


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
    if program.cut:
        whose += f", while it runs stage {program.stage}"
        what += f", on stage {program.stage}. The step also has {format_seconds(prediction.bubble_seconds)} of bubble"
    return {
        "Memory": memory_chart(step, budget_bytes, whose),
        "Timeline": timeline_chart(step.lanes, what),
        "Partition": partition_chart(step),
    }
