"""Memory over the step, stacked by kind, against the budget."""

from collections.abc import Mapping

import numpy as np

from autopar.ir.listing import format_bytes
from autopar.report.drawing import LEFT, RIGHT, TOP, byte_axis, chart, heaviest_per_column, label, legend, stacked
from autopar.report.markup import Markup, caption, join, tag
from autopar.report.step import COLUMNS, KINDS, Step

_BOTTOM = 280
_UPDATE = RIGHT - 60
"""The optimizer step is one position, which would be too thin to see."""
_BAR = 90
_FAR = 4
"""A budget this many times the peak would flatten the chart, and is left above it."""


def memory_chart(step: Step, budget_bytes: int, whose: str) -> Markup:
    kinds = [kind for kind in KINDS if np.any(step.memory_bytes.get(kind, 0))]
    totals = np.sum(list(step.memory_bytes.values()), axis=0)
    peak, end = int(np.argmax(totals)), len(totals) - 1
    shown = [*heaviest_per_column(totals[:end], COLUMNS), end]
    edges = [*np.linspace(LEFT, _UPDATE, len(shown)), RIGHT]
    is_near = budget_bytes <= _FAR * totals[peak]
    top_bytes = 1.08 * max(totals[peak], budget_bytes if is_near else 1)
    scale = (_BOTTOM - TOP) / top_bytes
    layers = {kind: step.memory_bytes[kind][shown] for kind in kinds}
    parts = [byte_axis(top_bytes, _BOTTOM), stacked(layers, edges, _BOTTOM, scale)]

    columns = sum(position < step.forward_stop for position in shown)
    phases = {"forward": (LEFT, edges[columns]), "backward": (edges[columns], _UPDATE), "update": (_UPDATE, RIGHT)}
    for phase, (left, right) in phases.items():
        if right > left:
            parts.append(tag("line", x1=left, x2=left, y1=TOP, y2=_BOTTOM + 18, class_="divide"))
            parts.append(label(phase, (left + right) / 2, _BOTTOM + 18))

    # The default budget follows the device's free memory, so a distant one would only make two runs' pages differ.
    verdict = f"less than 1/{_FAR} of the budget, which lies above the chart"
    if is_near:
        budget, spare = f"budget {format_bytes(budget_bytes)}", budget_bytes - int(totals[peak])
        verdict = f"{format_bytes(abs(spare))} {'under' if spare >= 0 else 'over'} the budget"
        y = _BOTTOM - budget_bytes * scale
        parts.append(tag("line", x1=LEFT, x2=RIGHT, y1=y, y2=y, class_="budget"))
        parts.append(label(budget, LEFT + 6, y - 6, "start", "over"))
    column = shown.index(peak)
    parts.append(tag("circle", cx=(edges[column] + edges[column + 1]) / 2, cy=_BOTTOM - totals[peak] * scale, r=4))

    summary = f"The peak (●) is {format_bytes(totals[peak])}, {verdict}."
    return join(
        (
            caption(f"{whose}, operation by operation. {summary} The legend gives each kind at the peak."),
            chart(f"Memory over the step. {summary}", _BOTTOM + 26, *parts),
            legend((kind, f"{kind} {format_bytes(step.memory_bytes[kind][peak])}") for kind in kinds),
        )
    )


def memory_bar(memory_bytes: Mapping[str, int], budget_bytes: int, largest_bytes: int) -> Markup:
    """A peak by kind, small enough for a table."""
    scale, left, parts = (_BAR - 2) / largest_bytes, 0.0, []
    held = [kind for kind in KINDS if memory_bytes.get(kind)]
    for kind in held:
        width = memory_bytes[kind] * scale
        parts.append(tag("path", d=f"M{left:.1f} 2h{width:.1f}v10H{left:.1f}Z", class_=kind))
        left += width
    parts.append(tag("line", x1=budget_bytes * scale, x2=budget_bytes * scale, y1=0, y2=14, class_="budget"))
    kinds = ", ".join(f"{kind} {format_bytes(memory_bytes[kind])}" for kind in held)
    return tag("svg", tag("title", kinds), *parts, width=_BAR, height=14, role="img")
