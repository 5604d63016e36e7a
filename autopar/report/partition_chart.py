"""The weights, optimizer state and gradients that each rank of a shard group keeps."""

import numpy as np

from autopar.ir.listing import format_bytes
from autopar.report.drawing import LEFT, RIGHT, TOP, byte_axis, chart, heaviest_per_column, label, legend, stacked
from autopar.report.markup import Markup, caption, join
from autopar.report.step import Step

_BOTTOM = 190
_MOST_BARS, _MOST_LABELS, _WIDEST_BAR = 128, 16, 120


def partition_chart(step: Step) -> Markup:
    mesh, partition = step.program.mesh, step.program.partition
    held = {
        "weights": np.array([each.weight_bytes for each in step.states]),
        "optimizer": np.array([each.optimizer_bytes + each.counter_bytes for each in step.states]),
        "gradients": np.array([each.gradient_bytes for each in step.states]),
    }
    totals = np.sum(list(held.values()), axis=0)
    shown = heaviest_per_column(totals, _MOST_BARS)
    pitch, top_bytes = min((RIGHT - LEFT) / len(shown), _WIDEST_BAR), 1.08 * max(totals.max(), 1)
    # Every other column is empty, and is the gap between two bars.
    edges = [LEFT + (bar + side) * pitch for bar in range(len(shown)) for side in (0.1, 0.9)]
    layers = {kind: np.kron(each[shown], [1, 0])[:-1] for kind, each in held.items()}
    parts = [byte_axis(top_bytes, _BOTTOM), stacked(layers, edges, _BOTTOM, (_BOTTOM - TOP) / top_bytes)]
    firsts = [each[0] for each in np.array_split(np.arange(mesh.size("shard")), len(shown))]
    parts.append(label("rank", LEFT - 8, _BOTTOM + 18, "end"))
    for bar in range(0, len(shown), -(-len(shown) // _MOST_LABELS)):
        parts.append(label(str(firsts[bar] * mesh.size("tp")), LEFT + (bar + 0.5) * pitch, _BOTTOM + 18))

    heaviest = int(np.argmax(totals))
    sentences = [f"Model state after backward on the {mesh.size('shard'):,} ranks of a shard group."]
    if mesh.size("shard") == 1:
        sentences = ["Model state after backward. Every data-parallel rank has all of it."]
    elif partition and format_bytes(totals.min()) == format_bytes(totals.max()):
        sentences.append(f"With the partition “{partition.kind}”, each has {format_bytes(totals.max())}.")
    elif partition:
        sentences.append(
            f"With the partition “{partition.kind}”, the heaviest is rank {heaviest * mesh.size('tp')} with "
            f"{format_bytes(totals.max())}; the mean is {format_bytes(totals.mean())} and the lightest has "
            f"{format_bytes(totals.min())}."
        )
    if mesh.size("shard") > 1 and (groups := mesh.world_size // mesh.size("shard")) > 1:
        sentences.append(f"The {mesh.world_size:,} ranks form {groups:,} such groups.")
    if len(shown) < mesh.size("shard"):
        sentences.append(f"A bar is the heaviest of up to {-(-mesh.size('shard') // len(shown))} neighbours.")
    return join(
        (
            caption(" ".join(sentences)),
            chart("Bytes per rank", _BOTTOM + 26, *parts),
            legend((kind, f"{kind} up to {format_bytes(each.max())}") for kind, each in held.items()),
        )
    )
