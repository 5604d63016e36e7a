"""How long a pipeline takes over the micro-batches of one step, bubbles and messages included."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from autopar.cost_models.hardware import Cluster
from autopar.ir.mesh import Mesh
from autopar.ir.pipeline import Task, Timetable

_PLAYED_GROUPS = 3
"""Groups of one micro-batch per rank. After this many the pipeline is steady, and each further one adds the same."""


def message_seconds(nbytes: float, mesh: Mesh, cluster: Cluster) -> float:
    """From one stage to the next, while all other ranks of the stage send theirs."""
    link = cluster.link(mesh, "pp")
    return link.latency_seconds + nbytes / link.bytes_per_second


def pipeline_seconds(
    timetable: Timetable,
    forward: Sequence[float],
    backward: Sequence[float],
    messages: Sequence[float],
    last_backward: Sequence[float] | None = None,
    late_shares: Sequence[float] = (),
) -> float:
    """From the first forward to the last backward, given each stage's seconds for one micro-batch.

    `messages[s]` is the time between stages s and s + 1, in either direction. `last_backward` is for the last
    micro-batch, in which ZeRO stages 0 and 1 reduce their gradients. `late_shares` are the parts of the
    backwards that a zero-bubble timetable puts off, by default half.
    """
    seconds = [*forward, *backward, *(backward if last_backward is None else last_backward)]
    if timetable.kind == "zero_bubble":
        late_shares = late_shares or [0.0, *[0.5] * (len(backward) - 1)]
        urgent = [whole * (1 - share) for whole, share in zip(backward, late_shares, strict=True)] * 2
        seconds = [
            *forward,
            *urgent,
            *(whole - part for whole, part in zip(seconds[len(forward) :], urgent, strict=True)),
        ]
    ranks, count = timetable.ranks, timetable.micro_batches

    def played(micro_batches: int) -> float:
        delays, stops, free = [*messages[: timetable.stages - 1], 0.0], [0.0], [0.0] * ranks
        for rank, kind, awaited, link in _order(replace(timetable, micro_batches=micro_batches)):
            free[rank] = max(free[rank], stops[awaited] + delays[link]) + seconds[kind]
            stops.append(free[rank])
        return max(free)

    most = _PLAYED_GROUPS * ranks
    if count <= most:
        return played(count)
    longer = played(most)
    busiest = max(sum(forward[rank::ranks]) + sum(backward[rank::ranks]) for rank in range(ranks))
    return longer + (count - most) * max(busiest, (longer - played(most - ranks)) / ranks)


@lru_cache(maxsize=32)
def _order(timetable: Timetable) -> list[tuple[int, int, int, int]]:
    """Each task after those that it waits for: its rank, and where to find its seconds, its sender and their link."""
    numbers: dict[Task, int] = {}
    order, stages = [], timetable.stages
    for task in timetable.nominal_times:
        stage, micro_batch, is_backward, is_late = task
        sender = (
            0 if is_late else numbers.get(Task(stage + 1 if is_backward else stage - 1, micro_batch, is_backward), 0)
        )
        kind = (
            stage
            + stages * is_backward * (2 if micro_batch == timetable.micro_batches - 1 else 1)
            + 2 * stages * is_late
        )
        order.append((stage % timetable.ranks, kind, sender, stage - (not is_backward) if sender else -1))
        numbers[task] = len(order)
    return order
