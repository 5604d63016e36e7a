"""The figures of a plan as text. The terminal's table and the page both show these, and so agree."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from autopar.errors import AutoparError
from autopar.ir.listing import format_bytes, format_seconds
from autopar.planner.estimator import Estimate
from autopar.strategy import Strategy, offload_tiers, timetable

_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_COUNTS |= {"thousand": 1e3, "million": 1e6, "billion": 1e9, "bn": 1e9, "trillion": 1e12}
_NUMBER = r"((?:\d{1,3}(?:,\d{3})+|\d[\d_]*)(?:\.\d*)?|\.\d+)(e[+-]?\d{1,2})?"
_BILLION, _HOUR, _DAY = 1e9, 3600, 86400
_MEANINGS = {
    "pp": "4 is 1F1B; 4x2 is interleaved, with 2 stages a rank; zb is zero_bubble",
    "zero": "3/8 is sharded in groups of 8; * has per-block overrides",
    "micro": "micro-batches x sequences in each",
    "MFU": "the model's FLOPs, without recomputation, over the data sheet's peak",
    "GiB": "the heaviest rank's peak",
    "tie": "too close to the first for the model to tell them apart",
    "tight": "so near the memory's limit that it may not fit",
}


@dataclass(frozen=True)
class Run:
    """A whole training run, as far as it is known."""

    tokens: float | None = None
    price: float | None = None
    """Per device and hour."""
    currency: str = ""

    @staticmethod
    def parse(tokens: str | None, price: str | None) -> "Run":
        count = amount = None
        if tokens is not None:
            match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", tokens.strip().lower())
            count = _value(match[1], match[2]) * _COUNTS.get(match[3], 0) if match else 0
            if not 1 <= count <= 1e18:
                raise AutoparError(f"--tokens {tokens!r} is not a number of tokens. Write it as 300B, 1.4T or 2e9.")
        if price is None:
            return Run(count)
        match = re.fullmatch(rf"([$€£¥]?)\s*{_NUMBER}", price.strip())
        if not match or not 0 < (amount := _value(match[2], match[3])) < 1e6:
            raise AutoparError(f"--price {price!r} is not a price per GPU-hour. Write a positive amount, as in 2.50.")
        return Run(count, amount, match[1])

    def figures(self, plan: Estimate) -> dict[str, float]:
        """Without failures, evaluation and checkpoints."""
        figures, devices = dict[str, float](), plan.cluster.devices
        if self.tokens:
            seconds = math.ceil(self.tokens / plan.tokens) * plan.step_seconds
            figures |= {"days": seconds / _DAY, "gpu_hours": devices * seconds / _HOUR}
        if self.price:
            figures["cost_per_billion_tokens"] = self.price * _BILLION / plan.tokens_per_second_per_device / _HOUR
        return figures | ({"cost": self.price * figures["gpu_hours"]} if self.tokens and self.price else {})

    def money(self, amount: float) -> str:
        return f"{self.currency}{amount:,.{0 if amount >= 100 else 2}f}"


def _value(digits: str, exponent: str | None) -> float:
    return float(re.sub("[,_]", "", digits) + (exponent or ""))


def _days(days: float) -> str:
    return f"{days:,.1f}" if days >= 10 else f"{days:.3g}"


def pipeline_label(strategy: Strategy) -> str:
    table = timetable(strategy)
    if table.virtual_stages > 1:
        return f"{table.ranks}x{table.virtual_stages}"
    return f"{table.ranks}{ {'gpipe': ' gpipe', 'zero_bubble': ' zb'}.get(table.kind, '') }"


def columns(plans: Sequence[Estimate], run: Run) -> dict[str, list[str]]:
    """By heading, a cell for each plan. A column that would say nothing is left out."""
    rows = [_cells(number, each, plans, run) for number, each in enumerate(plans, 1)]
    table = {heading: [row[heading] for row in rows] for heading in rows[0]}
    return {heading: cells for heading, cells in table.items() if any(cells)}


def _cells(number: int, plan: Estimate, plans: Sequence[Estimate], run: Run) -> dict[str, str]:
    strategy, figures, stored = plan.strategy, run.figures(plan), plan.prediction.stored_bytes
    group = f"/{strategy.shard_size}" if strategy.zero and plan.resolution.mesh.size("replica") > 1 else ""
    is_tie = plan.ties_with(plans[0]) and len(plans) > 1 and plans[1].ties_with(plans[0])
    notes = {"tie": is_tie, "tight": plan.is_tight, "over": not plan.fits}
    return {
        "#": str(number),
        "dp": str(strategy.dp),
        "tp": f"{strategy.tp}{'+sp' if strategy.sequence_parallel else ''}",
        "pp": pipeline_label(strategy),
        **{
            name: str(getattr(strategy, name)) * any(getattr(e.strategy, name) > 1 for e in plans)
            for name in ("cp", "ep")
        },
        "zero": f"{strategy.zero}{group}{'*' if strategy.overrides else ''}",
        "partition": strategy.partition if any(each.strategy.partition != "even" for each in plans) else "",
        "recompute": strategy.recompute,
        "micro": f"{strategy.micro_batches}x{plan.samples}",
        "step": format_seconds(plan.step_seconds),
        "tokens/s/GPU": f"{plan.tokens_per_second_per_device:,.0f}",
        "MFU": f"{plan.mfu:.1%}",
        "days": _days(figures["days"]) if "days" in figures else "",
        "cost": run.money(figures["cost"]) if "cost" in figures else "",
        "cost/1B": run.money(figures["cost_per_billion_tokens"]) if run.price and not run.tokens else "",
        "GiB": f"{plan.peak_bytes / 2**30:.2f}",
        "offloaded": f"{stored / 2**30:.2f} {'+'.join(sorted(offload_tiers(strategy)))}" if stored else "",
        "note": ", ".join(name for name, applies in notes.items() if applies),
    }


def meanings(table: dict[str, list[str]]) -> list[str]:
    """Of the headings and the notes that a table has."""
    notes = " ".join(table.get("note", ()))
    return [f"{word}: {meaning}" for word, meaning in _MEANINGS.items() if word in table or word in notes]


def verdict(plan: Estimate) -> str:
    if not plan.fits:
        return "does not fit"
    return "fits, but it is tight" if plan.is_tight else "fits"


def summary(plan: Estimate, run: Run) -> list[str]:
    """Sentences about one plan."""
    prediction, figures = plan.prediction, run.figures(plan)
    low, high = prediction.likely_seconds
    shares = {cause: seconds / plan.step_seconds for cause, seconds in prediction.parts.items()}
    kinds = (f"{kind} {format_bytes(count)}" for kind, count in prediction.memory_bytes.items() if count)
    lines = [
        f"Step: {format_seconds(plan.step_seconds)}, likely {format_seconds(low)} to {format_seconds(high)}; "
        + ", ".join(f"{cause} {share:.0%}" for cause, share in shares.items() if share >= 0.005),
        f"Peak: {format_bytes(plan.peak_bytes)} of {format_bytes(plan.budget_bytes)}; {', '.join(kinds)}",
    ]
    low, high = low / plan.step_seconds, high / plan.step_seconds
    if days := figures.get("days"):
        hours = f"{figures['gpu_hours']:,.0f} GPU-hours"
        lines.append(f"Run: {_days(days)} days, likely {_days(days * low)} to {_days(days * high)}; {hours}")
    if cost := figures.get("cost", figures.get("cost_per_billion_tokens")):
        unit = "" if run.tokens else " per billion tokens"
        lines.append(f"Cost: {run.money(cost)}{unit}, likely {run.money(cost * low)} to {run.money(cost * high)}")
    return lines
