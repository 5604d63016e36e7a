"""Where a strategy puts the parameters and how they travel. Many micro-batch sizes and modes share one placement."""

from dataclasses import replace
from typing import Any

from autopar.cost_models.model_state import ModelState, model_state
from autopar.ir.program import Program
from autopar.ir.sharding import Partition, Schedule
from autopar.passes.bucket_communication import choose_size
from autopar.passes.bucket_communication.placement import schedule_for
from autopar.passes.context import Context
from autopar.passes.sharding_partition import choose_partition
from autopar.planner.execution_profile import ExecutionProfile
from autopar.planner.rank_memory import suspects
from autopar.planner.stages import LocalWork, StageTiming


class Placement:
    def __init__(self, program: Program, context: Context, profile: ExecutionProfile) -> None:
        """`program` has all the parameters and no nodes."""
        self.partition = choose_partition(program, context, explain=False)
        self.program, self.profile, self._context = replace(program, partition=self.partition), profile, context
        self._states: dict[int, dict[int, ModelState]] = {}
        self._held: dict[int, Partition] = {}
        self._size: int | None = None
        self._schedules: dict[Any, Schedule] = {}
        self.served: dict[int, list[int]] = {}
        """By pipeline stage, its parameters."""
        for index in range(len(program.parameters)):
            for stage in program.cut.homes[index] if program.cut else (0,):
                self.served.setdefault(stage, []).append(index)

    def of_stage(self, stage: int) -> Program:
        """With only the segments that its rank holds, so that the work per stage does not grow with the model."""
        turn, place = divmod(stage, ranks := self.program.mesh.pp)
        if place not in self._held:
            own = {index for each, served in self.served.items() if each % ranks == place for index in served}
            segments = tuple(each for each in self.partition.segments if each.bucket.slots[0].parameter in own)
            self._held[place] = replace(self.partition, segments=segments)
        return replace(
            self.program, rank=place * self.program.mesh.stride("pp"), turn=turn, partition=self._held[place]
        )

    def states(self, place: int) -> dict[int, ModelState]:
        """At one place along the pipeline, of the ranks of a shard group that may be heaviest."""
        if place not in self._states:
            program, optimizer = self.of_stage(place), self._context.costs.optimizer
            self._states[place] = {each: model_state(program, optimizer, each) for each in suspects(program)}
        return self._states[place]

    def schedule(self, timing: StageTiming, local: LocalWork) -> Schedule:
        """A plan pins one bucket size for all stages: that which the first one chooses."""
        program = timing.program
        if self._size is None:
            self._size = choose_size(program, timing, Context(self._context.strategy, local.costs))
        if (key := (program.stage, local.unrolling)) not in self._schedules:
            self._schedules[key] = self.profile.retyped(schedule_for(program, timing, self._size))
        return self._schedules[key]
