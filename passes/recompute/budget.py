"""Pick one option per stretch, so that the peak meets the budget at the least added time."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import fx

from autopar.cost_models.prediction import Profile
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.passes.recompute.frontier import Option, Problem

_CORRECTIONS = 4


def meet_budget(
    problems: Sequence[Problem], baseline: Profile, budget_bytes: int, peak_of: Callable[[list[Option]], int]
) -> list[Option] | None:
    """What a stretch drops is missing from memory between its forward and its backward, which predicts the new peak.

    That leaves out the recomputation's own temporaries, so the real program is priced, and the aim lowered if need be.
    """
    frontiers = [problem.frontier() for problem in problems]
    spans = [_idle_span(problem, baseline) for problem in problems]
    aim = budget_bytes
    for attempt in range(_CORRECTIONS):
        chosen = _cheapest(frontiers, spans, np.array(baseline.live_bytes, dtype=np.int64) - aim, baseline.in_flight)
        if (excess := peak_of(chosen) - budget_bytes) <= 0:
            return chosen
        aim -= excess * 2**attempt
    return None


def _idle_span(problem: Problem, baseline: Profile) -> slice:
    """From a stretch's last op in forward to the first in backward that reads one of its values."""
    own = [node for node, vertex in zip(problem.nodes, problem.vertices, strict=True) if vertex.nanoseconds is not None]
    readers = [user for node in own if not _is_weight(node) for user in node.users if facts(user).phase == "backward"]
    forward, backward = (
        [baseline.positions[each.name] for each in nodes if each.name in baseline.positions] for nodes in (own, readers)
    )
    return slice(max(forward), min(backward)) if forward and backward else slice(0, 0)


def _is_weight(node: fx.Node) -> bool:
    return ops.view_base(node).op == "placeholder"


def _cheapest(
    frontiers: Sequence[Sequence[Option]], spans: Sequence[slice], excess: np.ndarray, in_flight: int
) -> list[Option]:
    """Take the cheapest step per byte still needed until nothing is over; then undo the steps that proved needless."""
    levels = [0] * len(frontiers)
    # In a pipeline, the other micro-batches in flight keep the same values all the time.
    copies = [np.full(len(excess), in_flight - 1) for _ in spans]
    for each, span in zip(copies, spans, strict=True):
        each[span] += 1
        each[-1] = 0

    def change(stretch: int, level: int) -> np.ndarray:
        return copies[stretch] * (frontiers[stretch][level].kept_bytes - frontiers[stretch][levels[stretch]].kept_bytes)

    def move(stretch: int, level: int) -> None:
        excess[:] += change(stretch, level)
        levels[stretch] = level

    unreachable = np.zeros(len(excess), dtype=bool)
    while (over := np.flatnonzero((excess > 0) & ~unreachable)).size:
        # The latest excess has the fewest stretches that can help it, and those help the earlier ones too.
        point = int(over[-1])
        steps = []
        for stretch, options in enumerate(frontiers):
            if copies[stretch][point] and levels[stretch] + 1 < len(options):
                now, following = options[levels[stretch] : levels[stretch] + 2]
                useful = min(now.kept_bytes - following.kept_bytes, int(excess[copies[stretch] > 0].max()))
                steps.append(((following.nanoseconds - now.nanoseconds) / useful, stretch))
        if steps:
            move(stretch := min(steps)[1], levels[stretch] + 1)
        else:
            unreachable[point] = True
    for stretch in sorted(range(len(levels)), key=lambda each: -frontiers[each][levels[each]].nanoseconds):
        while levels[stretch] and (excess + change(stretch, levels[stretch] - 1))[copies[stretch] > 0].max() <= 0:
            move(stretch, levels[stretch] - 1)
    return [options[level] for options, level in zip(frontiers, levels, strict=True)]
