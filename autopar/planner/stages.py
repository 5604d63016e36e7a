"""Pipeline stages as stretches of an unrolling. Without a pipeline there is one, which is all of it."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from autopar.cost_models.prediction import CostModel
from autopar.errors import StrategyError
from autopar.ir.facts import Phase
from autopar.ir.pipeline import Cut
from autopar.ir.program import Program
from autopar.passes.bucket_communication.placement import Timing
from autopar.passes.sharding_partition import contiguous_owners
from autopar.planner.execution_profile import EMITTED, ExecutionProfile
from autopar.planner.unroll import Group, Unrolling

Held: TypeAlias = Callable[[Group, int], Any]
"""The bytes of a group at a position, as a number or as an expression."""


@dataclass(frozen=True)
class Stage:
    forward: range
    backward: range

    @property
    def positions(self) -> np.ndarray:
        return np.r_[self.forward.start : self.forward.stop, self.backward.start : self.backward.stop]

    def seconds(self, elapsed: np.ndarray) -> tuple[float, float]:
        forward, backward = (float(elapsed[each.stop] - elapsed[each.start]) for each in (self.forward, self.backward))
        return forward, backward

    def received_bytes(self, held: Held) -> Any:
        return held("crossing", self.forward.start - 1)

    def sent_bytes(self, held: Held) -> Any:
        return held("crossing", self.forward.stop - 1)

    def saved_bytes(self, held: Held) -> Any:
        """What one micro-batch holds from its forward to its backward."""
        kept = held("kept", self.forward.stop - 1) - held("kept", self.forward.start - 1)
        return kept + self.received_bytes(held)

    def shifts(self, held: Held) -> tuple[Any, Any]:
        """What turns the whole model's activations into this stage's, in forward and in backward."""
        # Each message and its gradient has a buffer in transit, beside the value that the graph reads.
        forward = 3 * (self.received_bytes(held) + self.sent_bytes(held)) - held("kept", self.forward.start - 1)
        # What backward only carries past this stage, such as a tied weight's gradient, is on other ranks.
        passing = held("carried", self.backward.start - 1), held("carried", self.backward.stop - 1)
        is_number = all(isinstance(each, int) for each in passing)
        return forward, forward + self.sent_bytes(held) - (min(passing) if is_number else passing[1])


class LocalWork:
    """An unrolling at one micro-batch size: per position, seconds and bytes."""

    def __init__(self, unrolling: Unrolling, costs: CostModel, profile: ExecutionProfile = EMITTED) -> None:
        self.unrolling, self.costs, self._profile = unrolling, costs, profile
        self._stages: dict[int, list[Stage]] = {}
        self._held: dict[Group, np.ndarray] = {}

    @cached_property
    def seconds(self) -> tuple[np.ndarray, np.ndarray]:
        """Of compute and of tensor-parallel collectives."""
        return self._profile.launched(*self.unrolling.seconds(self.costs))

    @cached_property
    def elapsed(self) -> np.ndarray:
        return np.append(0.0, np.cumsum(self.seconds[0] + self.seconds[1]))

    @cached_property
    def activations(self) -> np.ndarray:
        return self.unrolling.activation_bytes(self.costs)

    def held(self, group: Group, position: int) -> int:
        if position < 0:
            return 0
        if group not in self._held:
            self._held[group] = self.unrolling.held_bytes(group, self.costs)
        return int(self._held[group][position])

    def activations_of(self, stage: Stage) -> np.ndarray:
        if len(stage.forward) + len(stage.backward) == len(self.activations):
            return self.activations
        shifts = np.repeat(stage.shifts(self.held), (len(stage.forward), len(stage.backward)))
        return np.maximum(self.activations[stage.positions] + shifts, 0)

    def stages(self, count: int) -> list[Stage]:
        """As the pipeline pass cuts: the heaviest as light as possible, before recomputation."""
        if count not in self._stages:
            self._stages[count] = self._cut(count)
        return self._stages[count]

    def _cut(self, count: int) -> list[Stage]:
        unrolling = self.unrolling
        if count == 1:
            return [Stage(range(unrolling.forward_stop), range(unrolling.forward_stop, len(unrolling.origins)))]
        between_blocks = len(units := unrolling.units(True)) >= count
        if not between_blocks and len(units := unrolling.units(False)) < count:
            raise StrategyError(
                f"pp and virtual_stages make {count} pipeline stages, but the model has only {len(units)} layer(s) to "
                "give them. Lower pp or virtual_stages."
            )
        if self._profile.cutter:
            owners = self._profile.cutter(units.is_block, count)
        else:
            seconds = unrolling.uncut.seconds(between_blocks, self.costs)
            owners = contiguous_owners([1 + round(1e9 * seconds[each]) for each in units.origins], count)
        firsts = [bisect_left(owners, stage) for stage in range(count + 1)]
        return [
            Stage(range(units.forward[first], units.forward[stop]), range(units.backward[stop], units.backward[first]))
            for first, stop in pairwise(firsts)
        ]


def cut_of(unrolling: Unrolling, stages: Sequence[Stage]) -> Cut | None:
    if len(stages) == 1:
        return None
    starts, homes = [each.forward.start for each in stages], [frozenset({0})]
    for readers in unrolling.readers:
        homes.append(frozenset(bisect_right(starts, each) - 1 for each in readers) or frozenset({max(homes[-1])}))
    return Cut(tuple(homes[1:]))


class StageTiming(Timing):
    """What the bucket pass asks of a stage's trace, answered from an unrolling."""

    def __init__(self, program: Program, local: LocalWork, stage: Stage) -> None:
        assert program.partition
        self.program, self.partition, self.trains = program, program.partition, True
        unrolling, middle = local.unrolling, len(stage.forward)
        self.span = {"forward": range(middle), "backward": range(middle, middle + len(stage.backward))}
        self.elapsed = [0.0, *np.cumsum(np.diff(local.elapsed)[stage.positions]).tolist()]
        if program.cut is None:
            self.needed, self.released, self.finished = unrolling.needed, unrolling.released, unrolling.finished
            return
        number = program.stage
        served = [index for index, homes in enumerate(program.cut.homes) if number in homes]

        def moved(table: Mapping[int, int], whole: range, start: int, past: int = 0) -> dict[int, int]:
            """A weight that other stages read too is taken to be in use from or until this one's edge."""
            last = max(0, len(whole) - 1 + past)
            return {each: start + min(max(table[each] - whole.start, past), last) for each in served if each in table}

        def by_phase(tables: Mapping[Phase, dict[int, int]]) -> dict[Phase, dict[int, int]]:
            forward, backward = tables["forward"], tables["backward"]
            return {"forward": moved(forward, stage.forward, 0), "backward": moved(backward, stage.backward, middle)}

        self.needed, self.released = by_phase(unrolling.needed), by_phase(unrolling.released)
        self.finished = moved(unrolling.finished, stage.backward, middle, 1)
