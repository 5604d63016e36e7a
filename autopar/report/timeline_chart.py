"""Compute and each axis's collectives side by side, and the time in which compute waits."""

import numpy as np

from autopar.ir.listing import format_seconds
from autopar.report.drawing import LEFT, RIGHT, chart, label, legend, stacked, time_axis
from autopar.report.markup import Markup, caption, join, tag
from autopar.report.step import COLUMNS, Lanes

_HEIGHT, _PITCH = 34, 44
_AXES = {
    "tp": "tensor parallel",
    "cp": "context parallel",
    "ep": "expert parallel",
    "expert_shard": "experts' shard group",
    "shard": "shard group",
    "replica": "replicas",
    "dp": "data parallel",
    "pp": "pipeline",
}


def timeline_chart(lanes: Lanes, what: str) -> Markup:
    column_seconds = lanes.seconds / COLUMNS or 1.0
    exposed = np.maximum(lanes.seconds / COLUMNS - np.sum(list(lanes.compute.values()), axis=0), 0)
    rows = {"compute": lanes.compute}
    rows |= {_AXES.get(axis, axis): {"communication": busy} for axis, busy in lanes.collectives.items()}
    rows |= {"waiting": {"exposed": exposed}} if lanes.collectives else {}
    edges, parts = list(np.linspace(LEFT, RIGHT, COLUMNS + 1)), []
    for row, (name, layers) in enumerate(rows.items()):
        top = row * _PITCH + 4
        parts += [
            tag("rect", x=LEFT, y=top, width=RIGHT - LEFT, height=_HEIGHT, class_="lane"),
            stacked(layers, edges, top + _HEIGHT, _HEIGHT / column_seconds),
            label(name, LEFT - 8, top + _HEIGHT / 2 + 4, "end"),
        ]
    bottom = len(rows) * _PITCH
    parts.append(time_axis(column_seconds * COLUMNS, bottom))

    entries = [(phase, f"{phase} {format_seconds(busy.sum())}") for phase, busy in lanes.compute.items()]
    if lanes.collectives:
        communicating = sum(busy.sum() for busy in lanes.collectives.values())
        entries.append(("communication", f"collectives {format_seconds(communicating)}"))
        entries.append(("exposed", f"compute waits {format_seconds(exposed.sum())}"))
    summary = f"{what}: {format_seconds(lanes.seconds)}."
    return join(
        (
            caption(f"{summary} A lane is filled to the share of each moment for which it is busy."),
            chart(f"Compute and communication. {summary}", bottom + 22, *parts),
            legend(entries),
        )
    )
