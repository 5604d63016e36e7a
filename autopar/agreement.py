"""Run the passes for a trace so that all ranks end up with collectives that match, within the memory budget."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from autopar.common_graph import CommonGraphs
from autopar.cost_models.prediction import Profile
from autopar.ir.program import Program
from autopar.passes.chunked_loss import worth_chunking
from autopar.passes.context import Decision, Settled, budget_bytes
from autopar.passes.order import Outcome
from autopar.passes.user_pass.definition import Pass
from autopar.planner.budget import refusal
from autopar.planner.resolve import Resolution
from autopar.runtime.world import World
from autopar.strategy import timetable

_SCHEDULING_PASS = "bucket_communication"


@dataclass(frozen=True)
class Fitted:
    """One trace after the passes."""

    outcomes: list[Outcome]
    profile: Profile
    """Of the first tensor-parallel rank, which has the largest parts, so that its whole group judges alike."""
    fingerprint: int
    form: Hashable

    @property
    def program(self) -> Program:
        return self.outcomes[-1].program


class Agreement:
    def __init__(self, resolution: Resolution, world: World, passes: Sequence[Pass]) -> None:
        self.resolution, self.world, self._passes = resolution, world, passes
        self.budget_bytes = budget_bytes(resolution.strategy, resolution.cluster)
        self._common_graphs = CommonGraphs(world)
        self._schedules: dict[Hashable, tuple[Settled, tuple[Decision, ...]]] = {}

    def fit(
        self, traced: Callable[[], Program], grad_enabled: bool, trainable: tuple[bool, ...], accumulating: bool
    ) -> list[Fitted]:
        """One for each of this rank's pipeline stages."""

        def stage(turn: int) -> Program:
            return replace(traced(), turn=turn)

        turns = range(timetable(self.resolution.strategy).turns)
        return [self._fit(partial(stage, turn), grad_enabled, trainable, turn, accumulating) for turn in turns]

    def _fit(
        self,
        traced: Callable[[], Program],
        grad_enabled: bool,
        trainable: tuple[bool, ...],
        turn: int,
        accumulating: bool,
    ) -> Fitted:
        """The first trace of its kind fixes the collectives for all ranks. Later ones talk to nobody."""
        kind, partition = (grad_enabled, trainable, turn), self.resolution.settled.partition
        assert partition
        communicates = (grad_enabled and any(trainable)) or any(each.stage == 3 for each in partition.segments)
        if communicates and kind not in self._schedules:
            fitted, needed_bytes = self._agree(traced, kind, accumulating)
        else:
            fitted = self._run(traced(), kind, accumulating)
            needed_bytes = fitted.profile.peak_bytes
        if needed_bytes > self.budget_bytes and self.is_limited(fitted.program):
            raise refusal(self.resolution.strategy, fitted.program, self.budget_bytes, needed_bytes, accumulating)
        return fitted

    def form(self, program: Program) -> Hashable:
        """What the passes decide by the sizes of a call, whatever the budget."""
        heads = worth_chunking(replace(program, mesh=self.resolution.mesh), self.resolution.costs(program))
        return tuple(each.loss.name for each in heads)

    def is_limited(self, program: Program) -> bool:
        """Predictions count optimizer state, which someone who only evaluates may not have."""
        return program.trains or self.resolution.strategy.memory_budget is not None

    def _agree(self, traced: Callable[[], Program], kind: Hashable, accumulating: bool) -> tuple[Fitted, int]:
        mine: list[Fitted] = []

        def propose() -> tuple[Settled, tuple[Decision, ...]]:
            mine.append(self._run(traced(), kind, accumulating))
            decisions = next(each.decisions for each in mine[0].outcomes if each.name == _SCHEDULING_PASS)
            return replace(self.resolution.settled, schedule=mine[0].program.schedule), decisions

        def adopt() -> int:
            if agreed[0] != proposals[self.world.rank][0]:
                mine.append(self._run(traced(), kind, accumulating))
            return mine[-1].profile.peak_bytes

        proposals = self.world.together("compiling its first call of this kind", propose, kind)
        # A trace without a backward has no gradient buckets to offer, nor a schedule for one that has.
        training = [rank for rank, each in enumerate(proposals) if each[0].schedule and each[0].schedule.gradients]
        peers = self.world.peers("stage")
        agreed = self._schedules[kind] = proposals[next((rank for rank in training if rank in peers), peers[0])]
        needed_bytes = max(self.world.together("adopting the agreed collectives", adopt))
        if needed_bytes > self.budget_bytes or (not training and isinstance(kind, tuple) and kind[0]):
            del self._schedules[kind]
        return mine[-1], needed_bytes

    def _run(self, program: Program, kind: Hashable, accumulating: bool) -> Fitted:
        resolution, world = self.resolution, self.world
        settled, decisions = self._schedules.get(kind, (resolution.settled, None))
        form, fingerprint = self.form(program), 0
        if resolution.mesh.tp * resolution.mesh.pp > 1:
            graph, fingerprint = self._common_graphs(program.graph)
            program = replace(program, graph=graph)
        leading, outcomes = resolution.run_for_group(program, world.rank, settled, self._passes, accumulating)
        if decisions is not None:
            outcomes = [
                replace(each, decisions=decisions) if each.name == _SCHEDULING_PASS else each for each in outcomes
            ]
        return Fitted(outcomes, resolution.costs(leading, accumulating).profile(leading), fingerprint, form)
