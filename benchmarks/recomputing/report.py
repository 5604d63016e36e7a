"""The recompute benchmark's table, verdicts and plot. Times are compared within a round, never across runs."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure
from recomputing.turns import CHECKPOINT, EVERY_BLOCK, NONE, OURS, Point, at_peak_of
from report import LOSS_TOLERANCE, markdown_table

MIB = 2**20
ADDED_TIME_TARGET = 0.7


def find(points: list[Point], system: str, setting: str) -> Point:
    return next(each for each in points if (each.system, each.setting) == (system, setting))


def time_ratio(point: Point, other: Point) -> float:
    return statistics.median(a / b for a, b in zip(point.step_seconds, other.step_seconds, strict=True))


def added_seconds(point: Point, base: Point) -> float:
    return statistics.median(a - b for a, b in zip(point.step_seconds, base.step_seconds, strict=True))


def failures(points: list[Point]) -> list[str]:
    eager, found = find(points, CHECKPOINT, NONE), []
    for each in (each for each in points if not each.refusal):
        if not abs(each.loss - eager.loss) <= LOSS_TOLERANCE:  # NaN differs too
            found.append(f"{each.system}, {each.setting}: the loss is {each.loss:.4f} and not {eager.loss:.4f}.")
        if each.budget_bytes and each.peak_bytes > each.budget_bytes:
            found.append(f"{each.system}, {each.setting}: {each.peak_bytes} bytes exceed {each.budget_bytes}.")
    return found


def results_table(points: list[Point]) -> str:
    header = [
        "System",
        "Recompute",
        "Budget MiB",
        "Peak MiB",
        "Kept by forward MiB",
        "Median ms",
        "Range ms",
        "Times eager",
        "Loss",
    ]
    eager = find(points, CHECKPOINT, NONE)

    def row(point: Point) -> list[str]:
        asked = [point.system, point.setting, f"{point.budget_bytes / MIB:.1f}" if point.budget_bytes else ""]
        if point.refusal:
            return [*asked, "refused", "", "", "", "", ""]
        return [
            *asked,
            f"{point.peak_bytes / MIB:.1f}",
            f"{point.kept_bytes / MIB:.1f}",
            f"{statistics.median(point.step_seconds) * 1000:.0f}",
            f"{min(point.step_seconds) * 1000:.0f} to {max(point.step_seconds) * 1000:.0f}",
            f"{time_ratio(point, eager):.3f}",
            f"{point.loss:.4f}",
        ]

    refusals = [f"Refused ({each.setting}): {each.refusal}" for each in points if each.refusal]
    return "\n\n".join([markdown_table(header, list(map(row, points)), text_columns=2), *refusals])


def verdicts(points: list[Point]) -> list[str]:
    return [curve_verdict(points), added_time_verdict(points)]


def curve_verdict(points: list[Point]) -> str:
    holds, lines = True, []
    for theirs in (each for each in points if each.system == CHECKPOINT and each.setting != NONE):
        ours = find(points, OURS, at_peak_of(theirs.setting))
        if ours.refusal:
            holds = False
            lines.append(f"- {theirs.setting}: its peak was refused as a budget")
            continue
        time, memory = time_ratio(ours, theirs), ours.peak_bytes / theirs.peak_bytes
        holds &= time <= 1 and memory <= 1
        lines.append(f"- {theirs.setting}: {time:.3f} times its time in {memory:.3f} times its memory")
    return "\n".join([f"autopar's curve is nowhere above per-block checkpointing: {'yes' if holds else 'no'}.", *lines])


def added_time_verdict(points: list[Point]) -> str:
    claim = f"At the memory of checkpointing every block, autopar adds at most {ADDED_TIME_TARGET:.0%} of its time"
    eager, theirs = find(points, CHECKPOINT, NONE), find(points, CHECKPOINT, EVERY_BLOCK)
    ours = find(points, OURS, at_peak_of(EVERY_BLOCK))
    if ours.refusal or ours.peak_bytes > theirs.peak_bytes:
        return f"{claim}: no, it does not reach that memory."
    if (their_seconds := added_seconds(theirs, eager)) <= 0:
        return f"{claim}: unknown, since noise hid the cost of checkpointing. Use more --rounds."
    over_own, over_eager = (added_seconds(ours, base) for base in (find(points, OURS, NONE), eager))
    return "\n".join(
        [
            f"{claim}: {'yes' if over_own <= ADDED_TIME_TARGET * their_seconds else 'no'}.",
            f"- checkpointing adds {their_seconds * 1000:.0f} ms to eager",
            f"- autopar adds {over_own * 1000:.0f} ms to its own step: {over_own / their_seconds:.0%} (the verdict)",
            f"- autopar adds {over_eager * 1000:.0f} ms to eager: {over_eager / their_seconds:.0%}",
        ]
    )


def plot(points: list[Point], title: str, path: Path) -> None:
    """Gradients and optimizer state put a floor under the peak, so a second panel shows the activations alone."""
    eager = find(points, CHECKPOINT, NONE)
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    whole, kept = figure.subplots(1, 2, sharey=True)
    for axes, measure in ((whole, lambda each: each.peak_bytes), (kept, lambda each: each.kept_bytes)):
        for index, system in enumerate(dict.fromkeys(each.system for each in points)):
            own = [each for each in points if each.system == system and not each.refusal]
            # The named modes answer no budget, so they lie beside the curve.
            modes = [each for each in own if system == OURS and each.budget_bytes is None and each.setting != NONE]
            curve = sorted((measure(each) / MIB, time_ratio(each, eager)) for each in own if each not in modes)
            axes.plot(*zip(*curve, strict=True), f"C{index}o-", label=system)
            for mode in modes:
                place = (measure(mode) / MIB, time_ratio(mode, eager))
                axes.plot(*place, f"C{index}x")
                axes.annotate(mode.setting, place, xytext=(5, 3), textcoords="offset points", color=f"C{index}")
        axes.grid(alpha=0.3)
    whole.set(xlabel="peak of the whole step, MiB", ylabel="step time over eager's")
    kept.set(xlabel="kept at the end of forward, MiB")
    whole.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=100)
