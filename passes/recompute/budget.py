"""Pick one option per section, so that the peak meets the budget at the least added time."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import fx

from autopar.cost_models.profile import Profile
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.passes.recompute.frontier import Option, Problem

_CORRECTIONS = 4


def meet_budget(
    problems: Sequence[Problem], baseline: Profile, budget_bytes: int, peak_of: Callable[[list[Option]], int]
) -> list[Option] | None:
    """What a section drops is missing from memory between its forward and its backward, which predicts the new peak.

    That leaves out the recomputation's own temporaries, so the real program is priced, and the aim lowered if need be.
    """
    frontiers = [problem.frontier() for problem in problems]
    copies = [_idle_copies(problem, baseline) for problem in problems]
    positions = (baseline.positions.get(problem.nodes[len(problem.nodes) // 2].name, 0) for problem in problems)
    repetitions = [max(1, int(baseline.unrolling.counts[each])) for each in positions]
    aim = budget_bytes
    for attempt in range(_CORRECTIONS):
        chosen = _cheapest(frontiers, copies, repetitions, baseline.live_bytes - aim)
        if (excess := peak_of(chosen) - budget_bytes) <= 0:
            return chosen
        aim -= excess * 2**attempt
    return None


def _idle_copies(problem: Problem, baseline: Profile) -> np.ndarray:
    """Per moment, how often a section's values are held: from its last op in forward to their first use in backward."""
    own = [node for node, vertex in zip(problem.nodes, problem.vertices, strict=True) if vertex.nanoseconds is not None]
    readers = [user for node in own if not _is_weight(node) for user in node.users if facts(user).phase == "backward"]
    forward, backward = (
        [baseline.positions[each.name] for each in nodes if each.name in baseline.positions] for nodes in (own, readers)
    )
    change = np.zeros(len(baseline.live_bytes), dtype=np.int64)
    if forward and backward:
        ends, uses = baseline.unrolling.moments(max(forward)), baseline.unrolling.moments(min(backward))
        np.add.at(change, ends, 1)
        np.subtract.at(change, np.resize(uses, len(ends)), 1)
        # In a pipeline, the other micro-batches in flight keep the same values all the time.
        change[0] += (baseline.in_flight - 1) * len(ends)
    return np.append(np.cumsum(change[:-1]), 0)


def _is_weight(node: fx.Node) -> bool:
    return ops.view_base(node).op == "placeholder"


def _cheapest(
    frontiers: Sequence[Sequence[Option]], copies: Sequence[np.ndarray], repetitions: Sequence[int], excess: np.ndarray
) -> list[Option]:
    """Take the cheapest step per byte still needed until nothing is over; then undo the steps that proved needless."""
    levels = [0] * len(frontiers)

    def change(section: int, level: int) -> np.ndarray:
        return copies[section] * (frontiers[section][level].kept_bytes - frontiers[section][levels[section]].kept_bytes)

    def move(section: int, level: int) -> None:
        excess[:] += change(section, level)
        levels[section] = level

    unreachable = np.zeros(len(excess), dtype=bool)
    while (over := np.flatnonzero((excess > 0) & ~unreachable)).size:
        # The latest excess has the fewest sections that can help it, and those help the earlier ones too.
        point = int(over[-1])
        steps = []
        for section, options in enumerate(frontiers):
            if copies[section][point] and levels[section] + 1 < len(options):
                now, following = options[levels[section] : levels[section] + 2]
                useful = min(
                    repetitions[section] * (now.kept_bytes - following.kept_bytes),
                    int(excess[copies[section] > 0].max()),
                )
                steps.append((repetitions[section] * (following.nanoseconds - now.nanoseconds) / useful, section))
        if steps:
            move(section := min(steps)[1], levels[section] + 1)
        else:
            unreachable[point] = True
    for section in sorted(range(len(levels)), key=lambda each: -frontiers[each][levels[each]].nanoseconds):
        while levels[section] and (excess + change(section, levels[section] - 1))[copies[section] > 0].max() <= 0:
            move(section, levels[section] - 1)
    return [options[level] for options, level in zip(frontiers, levels, strict=True)]
