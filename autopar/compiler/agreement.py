"""Run the passes for a trace so that all ranks end up with collectives that match, within the memory budget."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

from autopar.cost_models.profile import Profile
from autopar.ir.program import Program
from autopar.passes.context import Settled
from autopar.passes.order import Outcome, settled_by
from autopar.planner.budget import refusal
from autopar.planner.resolution import Resolution
from autopar.runtime.comm.world import World
from autopar.strategy import timetable


@dataclass(frozen=True)
class Fitted:
    """One trace after the passes."""

    outcomes: list[Outcome]
    profile: Profile
    """Of the first tensor-parallel rank, which has the largest parts, so that its whole group judges alike."""
    form: Hashable

    @property
    def program(self) -> Program:
        return self.outcomes[-1].program


class Agreement:
    def __init__(self, resolution: Resolution, world: World) -> None:
        self.resolution, self.world, self.budget_bytes = resolution, world, resolution.budget_bytes
        self._agreed: dict[Hashable, Settled] = {}

    def fit(
        self, traced: Callable[[], Program], grad_enabled: bool, trainable: tuple[bool, ...], accumulating: bool
    ) -> list[Fitted]:
        """One for each of this rank's pipeline stages."""

        def stage(turn: int) -> Program:
            return replace(traced(), virtual_stage=turn)

        turns = range(timetable(self.resolution.strategy).virtual_stages)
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
        communicates = (grad_enabled and any(trainable)) or any(each.zero == 3 for each in partition.segments)
        if communicates and kind not in self._agreed:
            fitted, needed_bytes = self._agree(traced, kind, accumulating)
        else:
            fitted = self._run(traced(), kind, accumulating)
            needed_bytes = fitted.profile.peak_bytes
        if needed_bytes > self.budget_bytes and self.is_limited(fitted.program):
            raise refusal(self.resolution.strategy, fitted.program, self.budget_bytes, needed_bytes, accumulating)
        return fitted

    def is_limited(self, program: Program) -> bool:
        """Predictions count optimizer state, which someone who only evaluates may not have."""
        return program.trains or self.resolution.strategy.memory_budget is not None

    def _agree(self, traced: Callable[[], Program], kind: Hashable, accumulating: bool) -> tuple[Fitted, int]:
        mine: list[Fitted] = []

        def propose() -> Settled:
            mine.append(self._run(traced(), kind, accumulating))
            return settled_by(mine[0].outcomes, self.resolution.settled, "kind of call")

        def adopt() -> int:
            if agreed != own:
                mine.append(self._run(traced(), kind, accumulating))
            return mine[-1].profile.peak_bytes

        world, activity = self.world, "compiling its first call of this kind"
        own = world.checked(activity, propose, kind)
        # A trace without a backward has no gradient buckets to offer, nor a schedule for one that has.
        trains = bool(own.schedule and own.schedule.gradients)
        training = world.maximum(activity, lambda: trains)
        *_, first = world.maximum(activity, lambda: (trains, mine[0].program.is_traced, -world.rank), "stage")
        agreed = self._agreed[kind] = world.share(activity, own, -first, "stage")
        needed_bytes = world.maximum("adopting the agreed collectives", adopt)
        if needed_bytes > self.budget_bytes or (not training and isinstance(kind, tuple) and kind[0]):
            del self._agreed[kind]
        return mine[-1], needed_bytes

    def _run(self, program: Program, kind: Hashable, accumulating: bool) -> Fitted:
        resolution = self.resolution
        leading, outcomes = resolution.run_for_group(program, self.world.rank, self._agreed.get(kind), accumulating)
        return Fitted(outcomes, Profile(leading, resolution.costs(leading, accumulating)), resolution.form(program))
