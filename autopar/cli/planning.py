"""`autopar plan`, `autopar estimate` and `autopar dump`."""

import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from autopar.cli.images import has_vision_tower
from autopar.cli.models import at_length, load_model, positions_of, with_adapters
from autopar.cli.options import Model, planning, show, with_strategy_flags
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
from autopar.report.figures import Run, summary, verdict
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
Lora = Annotated[
    int | None,
    typer.Option(min=1, max=4096, metavar="RANK", help="Freeze the model, and train adapters on its linear layers."),
]
Tokens = Annotated[str | None, typer.Option(metavar="COUNT", help="Of the whole run, such as 300B. Shows its days.")]
Price = Annotated[str | None, typer.Option(metavar="AMOUNT", help="Per GPU-hour, such as 2.50. Shows the run's cost.")]
_IMAGES = "Where train_step cannot cut your batches, run their micro-batches in a loop of your own."


@with_strategy_flags
def plan(
    fields: dict[str, Any],
    model: Model,
    cluster: Hardware,
    global_batch: Annotated[int, typer.Option(help="Sequences per optimizer step.")],
    seq_len: Length = None,
    lora: Lora = None,
    tokens: Tokens = None,
    price: Price = None,
    top: Annotated[int, typer.Option(min=1, help="How many plans to show.")] = 8,
    as_json: AsJson = False,
    output: Output = None,
    html: Html = None,
) -> None:
    """Find the fastest strategies that fit. A strategy flag pins that field.

    Unless told otherwise it plans for AdamW, and on GPUs for 16-bit precision. The exit status is 1 if nothing fits.
    """
    hardware, run = Cluster.load(cluster), Run.parse(tokens, price)
    fields = _defaults(hardware) | fields
    with planning("Planning", model) as report:
        estimator = _estimator(model, seq_len, lora, hardware, Strategy(**fields), global_batch)
        found = search(estimator, global_batch, fields, report)
        best = found.ranked[0]
        shown = [each for each in found.ranked if each.fits == best.fits][:top]
        notes = (
            [*alternatives(found), *found.refused]
            if best.fits
            else list(remedies(estimator, best, global_batch, fields))
        )
        _write(estimator, shown, run, output if best.fits else None, html)
        text = (
            _json(shown if best.fits else [], run, {} if best.fits else {"remedies": notes})
            if as_json
            else _table(estimator, shown, run)
        )
    if as_json:
        typer.echo(text)
    else:
        show(text)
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
    lora: Lora = None,
    tokens: Tokens = None,
    price: Price = None,
    plan_file: PlanFile = None,
    formulas: Annotated[bool, typer.Option("--formulas", help="Also print memory and time as expressions.")] = False,
    as_json: AsJson = False,
    output: Output = None,
    html: Html = None,
) -> None:
    """Predict the time and memory of one strategy."""
    run = Run.parse(tokens, price)
    with planning("Estimating", model):
        estimator, found = _one(fields, model, cluster, global_batch, seq_len, lora, plan_file)
        _write(estimator, [found], run, output, html)
        lines = str(formulas_of(found)).splitlines() if formulas else []
        if formulas and (positions := positions_of(estimator.workload.model)):
            lines.append(f"The model itself has positions for {positions} tokens.")
        if as_json:
            text = _json([found], run, {"formulas": lines} if formulas else {})
        else:
            text = "\n".join((_table(estimator, [found], run), f"\nIt {verdict(found)}.", *lines))
    (typer.echo if as_json else show)(text)


@with_strategy_flags
def dump(
    fields: dict[str, Any],
    model: Model,
    cluster: Hardware,
    global_batch: Batch = None,
    seq_len: Length = None,
    lora: Lora = None,
    plan_file: PlanFile = None,
    rank: Annotated[int, typer.Option(min=0, help="The rank whose graphs to write.")] = 0,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path("dumps"),
) -> None:
    """Write one rank's pass dumps for any cluster. This traces the model at its full depth."""
    if rank >= (devices := Cluster.load(cluster).devices):
        raise StrategyError(f"--rank {rank} is not in a cluster of {devices}. Use 0 to {devices - 1}.")
    with planning("Running the passes", model):
        estimator, found = _one(fields, model, cluster, global_batch, seq_len, lora, plan_file)
        write_dumps(output, _explained(estimator, found, rank))
    show(f"Wrote the dumps of rank {rank} to {output}.")


def _defaults(cluster: Cluster) -> dict[str, Any]:
    precision = "fp16" if "v100" in cluster.device.name else "bf16"
    return {"optimizer": "adamw", "precision": precision if cluster.backend == "nccl" else None}


def _estimator(
    model: str, seq_len: int | None, lora: int | None, cluster: Cluster, strategy: Strategy, global_batch: int | None
) -> Estimator[Workload]:
    if (budget := budget_bytes(strategy, cluster)) > cluster.device.memory_bytes:
        raise StrategyError(
            f"memory_budget is {format_bytes(budget)}, but each {cluster.device.name} has "
            f"{format_bytes(cluster.device.memory_bytes)}. Give a smaller --memory-budget, or another cluster."
        )
    built, inputs = load_model(model, 1, seq_len, with_weights=False)
    built = with_adapters(built, lora, compute_dtype(strategy)) if lora else built
    return estimator_for(
        built, at_length(built, inputs, seq_len) if seq_len else inputs, cluster, strategy, global_batch
    )


def _one(
    fields: dict[str, Any],
    model: str,
    cluster: str,
    global_batch: int | None,
    seq_len: int | None,
    lora: int | None,
    plan_file: Path | None,
) -> tuple[Estimator[Workload], Estimate]:
    hardware = Cluster.load(cluster)
    strategy = Strategy(**(strategy_fields(read_strategy(plan_file)) if plan_file else _defaults(hardware)) | fields)
    estimator = _estimator(model, seq_len, lora, hardware, strategy, global_batch)
    least = max(1, hardware.devices // (strategy.tp * strategy.pp * strategy.cp)) * max(
        strategy.micro_batches, estimator.workload.samples
    )
    return estimator, best_estimate(estimator, strategy, global_batch or least)


def _write(
    estimator: Estimator[Workload], estimates: Sequence[Estimate], run: Run, output: Path | None, html: Path | None
) -> None:
    if output:
        as_plan(estimates[0]).save(output)
    if html:
        write_plan_report(html, _name(estimator), estimates, run)


def _name(estimator: Estimator[Workload]) -> str:
    model = estimator.workload.model
    return type(model.get_base_model() if hasattr(model, "peft_config") else model).__name__  # type: ignore[operator]


def _explained(estimator: Estimator[Workload], found: Estimate, rank: int) -> Explanation:
    """What `rank` would compile under the estimate's strategy."""
    program = estimator.workload.at(found.samples, compute_dtype(found.strategy), whole=True).program
    resolution = resolve(found.strategy, Estimator(GivenTrace(program), found.cluster))
    resolution = resolution.with_residency(lambda candidate: list(chain.from_iterable(candidate.stages(program))))
    return Explanation(_name(estimator), resolution, resolution.run_for_rank(program, rank))


def _table(estimator: Estimator[Workload], estimates: Sequence[Estimate], run: Run) -> str:
    first, parameters = estimates[0], list(estimator.workload.model.parameters())
    count, trained = sum(each.numel() for each in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    cluster, length = first.cluster, estimator.workload.tokens_per_sample
    heading = (
        f"{_name(estimator)}, {count:,} parameters{f' ({trained:,} trained)' if trained < count else ''}, on "
        f"{cluster.devices} x {cluster.device.name} with {format_bytes(first.budget_bytes)} usable; "
        f"{first.strategy.optimizer or 'adam'}, {first.strategy.precision or 'own precision'}"
    )
    step = f"A step is {first.tokens // length:,} " + (f"sequences of {length:,} tokens." if length > 1 else "samples.")
    if estimator.workload.has_whole_samples:
        step += f" Each has one image. {_IMAGES}" if first.strategy.micro_batches > 1 else " Each has one image."
    elif has_vision_tower(model := estimator.workload.model) and not estimator.workload.has_images:
        step += (
            f" They have no images. To price the vision tower of {type(model).__name__}, give a factory with inputs."
        )
    return "\n".join((heading, step, plan_table(estimates, run), "", *summary(first, run)))


def _json(estimates: Sequence[Estimate], run: Run, extra: dict[str, Any]) -> str:
    plans = [
        {
            "strategy": strategy_fields(each.strategy),
            "step_seconds": each.step_seconds,
            "likely_seconds": each.prediction.likely_seconds,
            "ties_with_best": each.ties_with(estimates[0]),
            "peak_bytes": each.peak_bytes,
            "fits": each.fits,
            "tight": each.is_tight,
            "tokens_per_second": each.tokens / each.step_seconds,
            "tokens_per_second_per_gpu": each.tokens_per_second_per_device,
            "mfu": each.mfu,
            "utilisation": each.utilisation,
            "bubble_seconds": each.prediction.bubble_seconds,
            "seconds_by_cause": each.prediction.parts,
            "offloaded_bytes": each.prediction.stored_bytes,
            "memory_bytes": dict(each.prediction.memory_bytes),
            **run.figures(each),
        }
        for each in estimates
    ]
    return json.dumps({"plans": plans} | extra, indent=2)
