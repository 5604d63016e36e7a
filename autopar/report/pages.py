"""The two reports: of the plans that a search found, and of a program that was compiled."""

import os
from collections.abc import Sequence

from autopar.cost_models.prediction import CostModel
from autopar.ir.listing import format_bytes, format_seconds
from autopar.passes.order import Outcome
from autopar.planner.estimator import Estimate
from autopar.report.candidates import alternatives, strategies
from autopar.report.document import write_document
from autopar.report.memory_chart import memory_chart
from autopar.report.partition_chart import partition_chart
from autopar.report.pass_diffs import pass_diffs
from autopar.report.step import compiled_step, estimated_step
from autopar.report.timeline_chart import timeline_chart


def write_plan_report(
    path: str | os.PathLike[str], model_name: str, estimates: Sequence[Estimate], outcomes: Sequence[Outcome], note: str
) -> None:
    """The charts are of `estimates[0]`. `note` says what `outcomes` were compiled from."""
    first = estimates[0]
    step, rounds = estimated_step(first), first.strategy.micro_batches
    lead = (
        f"Predicted: {format_seconds(first.step_seconds)} a step and {format_bytes(first.peak_bytes)} on the heaviest "
        f"rank, which {'fits' if first.fits else 'does not fit'}.\n{first.strategy}"
    )
    what = "One step" if rounds == 1 else f"The last of {rounds} micro-batches, and the update"
    whose = "The heaviest rank"
    if first.strategy.pp > 1:
        whose += f", while it runs stage {step.program.stage}"
        what += f", on stage {step.program.stage}. The step also has {format_seconds(first.bubble_seconds)} of bubble"
    if first.stored_bytes:
        what += f". Offload adds {format_seconds(first.offload_seconds)}, which is not drawn"
    if first.strategy.recompute == "auto":
        # Such an estimate lies between two modes, and its detail is that of the one that recomputes more.
        whose += " with the next fixed mode of recompute (this plan keeps more, up to the budget)"
        what += ", with the next fixed mode of recompute"
    sections = {
        "Candidates": strategies(estimates),
        "Memory": memory_chart(step, first.budget_bytes, whose),
        "Timeline": timeline_chart(step.lanes, what),
        "Partition": partition_chart(step),
        "Passes": pass_diffs(outcomes, note),
    }
    title = f"{model_name} on {step.program.mesh.world_size:,} x {first.cluster.device.name}"
    write_document(path, title, lead, sections)


def write_program_report(
    path: str | os.PathLike[str],
    summary: str,
    outcomes: Sequence[Outcome],
    costs: CostModel,
    budget_bytes: int | None = None,
) -> None:
    """The charts are of the last pass's program. The budget is by default the device's usable memory."""
    step = compiled_step(outcomes[-1].program, costs)
    sizes = ", ".join(f"{each.symbol}={each.hint}" for each in step.program.symbols)
    whose = f"Rank {step.program.rank}" + (f" at {sizes}" if sizes else "")
    sections = {
        "Candidates": alternatives(outcomes),
        "Memory": memory_chart(step, budget_bytes or costs.cluster.usable_bytes, whose),
        "Timeline": timeline_chart(step.lanes, "One step"),
        "Partition": partition_chart(step),
        "Passes": pass_diffs(outcomes, ""),
    }
    title, _, lead = summary.partition("\n")
    write_document(path, title, f"{lead}\nTimes and memory are predictions.".lstrip(), sections)
