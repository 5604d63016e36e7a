"""What was weighed: whole strategies for a plan, and each pass's alternatives for a compiled program."""

from collections import Counter
from collections.abc import Sequence

from autopar.ir.listing import format_bytes, format_seconds
from autopar.planner.estimator import Estimate
from autopar.report.drawing import legend
from autopar.report.explanation import Explanation
from autopar.report.markup import Markup, caption, join, table, tag
from autopar.report.step import KINDS
from autopar.strategy import Strategy, offload_tiers, timetable

_OPEN_ROWS, _MOST_ROWS = 10, 200
_STRATEGY = (
    "#",
    "dp",
    "tp",
    "pp",
    "ZeRO",
    "shard size",
    "partition",
    "sequence parallel",
    "recompute",
    "micro-batches",
)
_HEADER = (*_STRATEGY, "offloaded", "step", "tokens/s", "utilisation", "peak", "memory by kind")
_BAR = 110


def strategies(estimates: Sequence[Estimate]) -> Markup:
    listed = estimates[:_MOST_ROWS]
    largest_bytes = max(max(each.peak_bytes for each in listed[:_OPEN_ROWS]), listed[0].budget_bytes)
    rows = [_row(place, each, largest_bytes) for place, each in enumerate(listed, 1)]
    fitting = sum(each.fits for each in estimates)
    parts = [
        caption(
            f"Within the budget of {format_bytes(listed[0].budget_bytes)} a rank (dashed): {fitting} of "
            f"{len(estimates)}. The charts below are of the first."
        ),
        table(_HEADER, rows[:_OPEN_ROWS], "figures"),
        legend((kind, kind) for kind in KINDS if any(each.prediction.memory_bytes.get(kind) for each in listed)),
    ]
    if any(each.strategy.overrides for each in listed):
        parts.append(caption("ZeRO “3 (2 in 4)” is stage 3 with stage 2 in 4 overrides. Point at it to list them."))
    if any(timetable(each.strategy).virtual_stages > 1 for each in listed):
        parts.append(caption("pp “4x2” is the interleaved schedule with 2 stages a rank. A plain number is 1F1B."))
    if rest := rows[_OPEN_ROWS:]:
        parts.append(tag("details", tag("summary", f"The next {len(rest)}"), table(_HEADER, rest, "figures rest")))
    return join(parts)


def _row(place: int, estimate: Estimate, largest_bytes: int) -> list[str]:
    strategy, mesh = estimate.strategy, estimate.resolution.mesh
    overrides = "\n".join(f"{pattern}: {dict(settings)}" for pattern, settings in strategy.overrides.items())
    peak, tiers = format_bytes(estimate.peak_bytes), " and ".join(sorted(offload_tiers(strategy)))
    return [
        str(place),
        str(mesh.size("dp")),
        str(mesh.size("tp")),
        pipeline_label(strategy),
        tag("abbr", _stages(strategy), title=overrides) if overrides else str(strategy.zero),
        str(mesh.size("shard")) if mesh.size("shard") > 1 else "-",
        strategy.partition if mesh.size("shard") > 1 else "-",
        "yes" if strategy.sequence_parallel is True and mesh.size("tp") > 1 else "no",
        strategy.recompute,
        str(strategy.micro_batches),
        f"{format_bytes(estimate.prediction.stored_bytes)} to {tiers}" if estimate.prediction.stored_bytes else "-",
        format_seconds(estimate.step_seconds),
        f"{estimate.tokens / estimate.step_seconds:,.0f}",
        f"{estimate.utilisation:.0%}",
        peak if estimate.fits else tag("span", f"{peak} (over)", class_="over"),
        _memory_bar(estimate, largest_bytes),
    ]


def pipeline_label(strategy: Strategy) -> str:
    table = timetable(strategy)
    if table.virtual_stages > 1:
        return f"{table.ranks}x{table.virtual_stages}"
    return f"{table.ranks} gpipe" if table.kind == "gpipe" else str(table.ranks)


def _stages(strategy: Strategy) -> str:
    stages = Counter(each["zero"] for each in strategy.overrides.values() if "zero" in each)
    exceptions = ", ".join(f"{stage} in {count}" for stage, count in sorted(stages.items()))
    return f"{strategy.zero} ({exceptions or 'overrides'})"


def _memory_bar(estimate: Estimate, largest_bytes: int) -> Markup:
    scale, left, parts = (_BAR - 2) / largest_bytes, 0.0, []
    held = [kind for kind in KINDS if estimate.prediction.memory_bytes.get(kind)]
    for kind in held:
        width = estimate.prediction.memory_bytes[kind] * scale
        parts.append(tag("path", d=f"M{left:.1f} 2h{width:.1f}v10H{left:.1f}Z", class_=kind))
        left += width
    budget = estimate.budget_bytes * scale
    parts.append(tag("line", x1=budget, x2=budget, y1=0, y2=14, class_="budget"))
    kinds = ", ".join(f"{kind} {format_bytes(estimate.prediction.memory_bytes[kind])}" for kind in held)
    return tag("svg", tag("title", kinds), *parts, width=_BAR, height=14, role="img")


def alternatives(explanation: Explanation) -> Markup:
    rows = [
        (outcome.name, each.subject, tag("b", each.choice), "\n".join(each.alternatives).replace("; ", "\n"))
        for outcome in explanation.outcomes
        for each in explanation.resolution.decisions(outcome)
        if each.alternatives
    ]
    if not rows:
        return caption("The strategy left the passes nothing to weigh.")
    introduction = caption("What the passes weighed, with the predicted cost of each option.")
    return join((introduction, table(("pass", "decision", "chosen", "weighed"), rows)))
