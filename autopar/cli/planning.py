"""`autopar plan`, `autopar estimate` and `autopar dump`."""

import gc
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from autopar.cli.models import at_length, load_model, positions_of
from autopar.cli.options import Model, progress, show, with_strategy_flags
from autopar.cli.plan_table import plan_table
from autopar.cost_models.hardware import Cluster
from autopar.errors import StrategyError
from autopar.ir.listing import format_bytes
from autopar.passes.context import budget_bytes
from autopar.planner.advice import alternatives, remedies
from autopar.planner.api import as_plan, best_estimate, estimator_for
from autopar.planner.estimator import Estimate, Estimator
from autopar.planner.formulas import formulas as formulas_of
from autopar.planner.plan_file import strategy_fields
from autopar.planner.resolve import resolve
from autopar.planner.search import search
from autopar.planner.workload import GivenTrace, Workload
from autopar.report.explanation import Explanation
from autopar.report.pages import write_dumps, write_plan_report
from autopar.strategy import Strategy, compute_dtype, read_strategy

Hardware = Annotated[str, typer.Option(help="A preset such as 64xa100-80gb or 2xcpu, or a cluster file.")]
Length = Annotated[
    int | None,
    typer.Option(
        min=1, max=2**24, help="Tokens per sequence. By default the factory's, or 2048 if the model takes it."
    ),
]
Batch = Annotated[
    int | None, typer.Option(help="Sequences per optimizer step. By default one per replica and micro-batch.")
]
PlanFile = Annotated[Path | None, typer.Option("--plan", help="A plan file, whose strategy the flags then change.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write the best plan as a plan file.")]
Html = Annotated[Path | None, typer.Option(help="Write a report page.")]


@with_strategy_flags
def plan(
    fields: dict[str, Any],
    model: Model,
    cluster: Hardware,
    global_batch: Annotated[int, typer.Option(help="Sequences per optimizer step.")],
    seq_len: Length = None,
    top: Annotated[int, typer.Option(min=1, help="How many plans to show.")] = 8,
    as_json: AsJson = False,
    output: Output = None,
    html: Html = None,
) -> None:
    """Find the fastest strategies that fit. A strategy flag pins that field.

    Unless told otherwise it plans for AdamW, and on GPUs for 16-bit precision. The exit status is 1 if nothing fits.
    """
    hardware = Cluster.load(cluster)
    fields = _defaults(hardware) | fields
    with progress("Planning") as report:
        estimator = _estimator(model, seq_len, hardware, Strategy(**fields), global_batch)
        found = search(estimator, global_batch, fields, report)
        best = found.ranked[0]
        shown = [each for each in found.ranked if each.fits == best.fits][:top]
        notes = (
            [*alternatives(found.ranked), *found.refused]
            if best.fits
            else list(remedies(estimator, best, global_batch, fields))
        )
        _write(estimator, shown, output if best.fits else None, html)
    if as_json:
        typer.echo(_json(shown if best.fits else [], {} if best.fits else {"remedies": notes}))
    else:
        _show_table(estimator, shown)
        show("\nWhy the alternatives lose:" if best.fits else "\nNothing fits. Any one of these would:")
        show("\n".join(f"  {each}" for each in notes) or "  The pinned fields leave none.")
    raise typer.Exit(0 if best.fits else 1)


@with_strategy_flags
def estimate(
    fields: dict[str, Any],
    model: Model,
    cluster: Hardware,
    global_batch: Batch = None,
    seq_len: Length = None,
    plan_file: PlanFile = None,
    formulas: Annotated[bool, typer.Option("--formulas", help="Also print memory and time as expressions.")] = False,
    as_json: AsJson = False,
    output: Output = None,
    html: Html = None,
) -> None:
    """Predict the time and memory of one strategy."""
    with progress("Estimating"):
        estimator, found = _one(fields, model, cluster, global_batch, seq_len, plan_file)
        _write(estimator, [found], output, html)
    lines = str(formulas_of(found)).splitlines() if formulas else []
    if formulas and (positions := positions_of(estimator.workload.model)):
        lines.append(f"The model itself has positions for {positions} tokens.")
    if as_json:
        typer.echo(_json([found], {"formulas": lines} if formulas else {}))
    else:
        _show_table(estimator, [found])
        show("\n".join((f"\nIt {'fits' if found.fits else 'does not fit'}.", *lines)))


@with_strategy_flags
def dump(
    fields: dict[str, Any],
    model: Model,
    cluster: Hardware,
    global_batch: Batch = None,
    seq_len: Length = None,
    plan_file: PlanFile = None,
    rank: Annotated[int, typer.Option(min=0, help="The rank whose graphs to write.")] = 0,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path("dumps"),
) -> None:
    """Write one rank's pass dumps for any cluster. This traces the model at its full depth."""
    if rank >= (devices := Cluster.load(cluster).devices):
        raise StrategyError(f"--rank {rank} is not in a cluster of {devices}. Use 0 to {devices - 1}.")
    with progress("Running the passes"):
        estimator, found = _one(fields, model, cluster, global_batch, seq_len, plan_file)
        write_dumps(output, _explained(estimator, found, rank, whole=True))
    show(f"Wrote the dumps of rank {rank} to {output}.")


def _defaults(cluster: Cluster) -> dict[str, Any]:
    precision = "fp16" if "v100" in cluster.device.name else "bf16"
    return {"optimizer": "adamw", "precision": precision if cluster.backend == "nccl" else None}


def _estimator(
    model: str, seq_len: int | None, cluster: Cluster, strategy: Strategy, global_batch: int | None
) -> Estimator[Workload]:
    if (budget := budget_bytes(strategy, cluster)) > cluster.device.memory_bytes:
        raise StrategyError(
            f"memory_budget is {format_bytes(budget)}, but each {cluster.device.name} has "
            f"{format_bytes(cluster.device.memory_bytes)}. Give a smaller --memory-budget, or another cluster."
        )
    built, inputs = load_model(model, 1, seq_len, with_weights=False)
    gc.freeze()  # A search makes many objects, and each full collection would walk all of torch's as well.
    return estimator_for(
        built, at_length(built, inputs, seq_len) if seq_len else inputs, cluster, strategy, global_batch
    )


def _one(
    fields: dict[str, Any],
    model: str,
    cluster: str,
    global_batch: int | None,
    seq_len: int | None,
    plan_file: Path | None,
) -> tuple[Estimator[Workload], Estimate]:
    hardware = Cluster.load(cluster)
    strategy = Strategy(**(strategy_fields(read_strategy(plan_file)) if plan_file else _defaults(hardware)) | fields)
    estimator = _estimator(model, seq_len, hardware, strategy, global_batch)
    least = max(1, hardware.devices // (strategy.tp * strategy.pp)) * max(
        strategy.micro_batches, estimator.workload.samples
    )
    return estimator, best_estimate(estimator, strategy, global_batch or least)


def _write(
    estimator: Estimator[Workload], estimates: Sequence[Estimate], output: Path | None, html: Path | None
) -> None:
    if output:
        as_plan(estimates[0]).save(output)
    if html:
        first = estimates[0]
        note = "The passes are shown on the model with each long list of blocks shortened to four."
        if first.strategy.pp > 1:
            # Four blocks may not fill the plan's stages.
            two = replace(first.strategy, pp=2, schedule="1f1b", virtual_stages=None)
            first, note = replace(first, strategy=two), f"{note} It is cut into two stages, and this is the first."
        write_plan_report(html, estimates, _explained(estimator, first, 0, whole=False), note)


def _explained(estimator: Estimator[Workload], found: Estimate, rank: int, whole: bool) -> Explanation:
    """What `rank` would compile under the estimate's strategy."""
    program = estimator.workload.at(found.samples, compute_dtype(found.strategy), whole).program
    resolution = resolve(found.strategy, Estimator(GivenTrace(program), found.cluster))
    resolution = resolution.with_residency(lambda candidate: list(chain.from_iterable(candidate.stages(program))))
    return Explanation(type(estimator.workload.model).__name__, resolution, resolution.run_for_rank(program, rank))


def _show_table(estimator: Estimator[Workload], estimates: Sequence[Estimate]) -> None:
    model, first = estimator.workload.model, estimates[0]
    count, cluster = sum(each.numel() for each in model.parameters()), first.cluster
    show(
        f"{type(model).__name__}, {count:,} parameters, on {cluster.devices} x {cluster.device.name} with "
        f"{format_bytes(first.budget_bytes)} usable; {first.strategy.optimizer or 'adam'}, "
        f"{first.strategy.precision or 'own precision'}"
    )
    length = estimator.workload.tokens_per_sample
    show(f"A step is {first.tokens // length:,} " + (f"sequences of {length:,} tokens." if length > 1 else "samples."))
    show(plan_table(estimates))


def _json(estimates: Sequence[Estimate], extra: dict[str, Any]) -> str:
    plans = [
        {
            "strategy": strategy_fields(each.strategy),
            "step_seconds": each.step_seconds,
            "peak_bytes": each.peak_bytes,
            "fits": each.fits,
            "tokens_per_second": each.tokens / each.step_seconds,
            "utilisation": each.utilisation,
            "bubble_seconds": each.prediction.bubble_seconds,
            "offloaded_bytes": each.prediction.stored_bytes,
            "memory_bytes": dict(each.prediction.memory_bytes),
        }
        for each in estimates
    ]
    return json.dumps({"plans": plans} | extra, indent=2)
