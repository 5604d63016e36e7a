"""A strategy without `"auto"` fields on one cluster, and the programs that its ranks get from a trace."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from autopar.cost_models.costs import CostModel
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.optimizers import optimizer_cost
from autopar.cost_models.prediction import Prediction, predict, stage_cost
from autopar.cost_models.profile import Profile
from autopar.ir.mesh import Mesh
from autopar.ir.program import Program
from autopar.ir.sharding import Partition
from autopar.passes.context import Context, Decision, Settled, budget_bytes
from autopar.passes.declaration import DECLARED, Declaration
from autopar.passes.offload.residency import with_finest_chunks, with_resident_chunks
from autopar.passes.order import PASSES, Outcome, form_of, run_passes, settled_by, until_settled, with_user_passes
from autopar.passes.user_pass.definition import Pass
from autopar.planner.degrees import mesh_of
from autopar.strategy import Strategy, timetable

STATE_SHARE_UNTRACED = 0.5
"""Without a trace the activations are unknown, so model state may take only this share of the budget."""
SPENT = "nodes written"
"""The key under which the memo counts the work of the passes."""
_ALL_RANKS_UP_TO = 8


@dataclass(frozen=True)
class Resolution:
    """What all ranks adopt from rank 0 when `compile` returns."""

    strategy: Strategy
    cluster: Cluster
    settled: Settled = field(default_factory=Settled)
    searched: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Per field that was `"auto"`, its value and the alternatives, as text."""
    order: Sequence[Declaration] = PASSES
    user_passes: Sequence[Pass] = ()
    verifies: bool = True
    is_trial: bool = False
    memo: dict[Hashable, Any] | None = field(default=None, compare=False)
    """For several runs on one trace, which then share what they can."""
    runs: list[list[Outcome]] | None = field(default=None, compare=False)
    """If it is a list, each run of the passes is added to it."""

    @cached_property
    def mesh(self) -> Mesh:
        return mesh_of(self.strategy)

    @property
    def budget_bytes(self) -> int:
        return budget_bytes(self.strategy, self.cluster)

    def costs(self, program: Program, accumulating: bool = False) -> CostModel:
        accumulating = accumulating or self.strategy.micro_batches > 1
        optimizer = optimizer_cost(self.strategy.optimizer)
        return CostModel(self.cluster, optimizer, program.hints, accumulating, timetable(self.strategy))

    def _placed(self, program: Program, rank: int) -> Program:
        return replace(program, mesh=self.mesh, rank=rank, fuses=self.strategy.compiler == "inductor")

    def form(self, program: Program) -> Hashable:
        """What the passes decide by the sizes of a call, whatever the budget."""
        return form_of(self._placed(program, 0), Context(self.strategy, self.costs(program)))

    def run_passes(
        self, program: Program, rank: int, settled: Settled | None = None, accumulating: bool = False
    ) -> list[Outcome]:
        context = Context(
            self.strategy,
            self.costs(program, accumulating),
            settled or self.settled,
            is_trial=self.is_trial,
            verifies=self.verifies,
            memo={} if self.memo is None else self.memo,
        )
        order = with_user_passes(self.order, self.user_passes if program.is_traced else ())
        outcomes = run_passes(order, self._placed(program, rank), context)
        # A local pass gives what it has made before.
        made = {each.program.graph for each, step in zip(outcomes, order, strict=True) if not step.is_local}
        context.memo[SPENT] = context.memo.get(SPENT, 0) + sum(len(each.nodes) for each in made)
        if self.runs is not None:
            self.runs.append(outcomes)
        return outcomes

    def run_for_group(
        self, program: Program, rank: int, settled: Settled | None = None, accumulating: bool = False
    ) -> tuple[Program, list[Outcome]]:
        """The program of a team's first rank, which decides for it, and the outcomes for `rank`."""
        first = rank - self.mesh.index("team", rank)
        outcomes = self.run_passes(program, first, settled, accumulating)
        leading = outcomes[-1].program
        if first != rank:
            settled = settled_by(outcomes, settled or self.settled, "kind of call", "group")
            outcomes = self.run_passes(program, rank, settled, accumulating)
        return leading, outcomes

    def run_for_rank(self, program: Program, rank: int) -> list[Outcome]:
        """What `rank` gets where all ranks have this trace: it follows the first rank of its stage."""
        first = rank - self.mesh.index("stage", rank)
        outcomes = self.run_passes(program, first)
        if rank == first:
            return outcomes
        return self.run_for_group(program, rank, settled_by(outcomes, self.settled, "kind of call"))[1]

    def decisions(self, outcome: Outcome) -> list[Decision]:
        """The pass's own, after those about the fields of the strategy that it reports."""
        titles = DECLARED[outcome.name].reports if outcome.name in DECLARED else {}
        searched = ((title, self.searched[name]) for name, title in titles.items() if name in self.searched)
        return [*(Decision(title, choice, (weighed,)) for title, (choice, weighed) in searched), *outcome.decisions]

    def settled_on(self, program: Program) -> "Resolution":
        """With what is decided once for the model: the splits, the pipeline's cut and the partition."""
        outcomes = replace(self, order=until_settled(self.order, "model")).run_passes(program, 0)
        settled = settled_by(outcomes, self.settled, "model")
        assert settled.partition
        return replace(self, strategy=replace(self.strategy, partition=settled.partition.kind), settled=settled)

    def with_partition(self, partition: Partition) -> "Resolution":
        return replace(self, settled=replace(self.settled, partition=partition))

    def with_residency(
        self,
        programs: Callable[["Resolution"], Sequence[Program]],
        lowest: Callable[[Callable[[], int]], int] = lambda search: search(),
    ) -> "Resolution":
        """Under offload with a budget, keep on the device what fits in all of `programs`, on all ranks."""
        partition = self.settled.partition
        assert partition
        if self.strategy.memory_budget is None or not partition.is_offloaded:
            return self

        def fits(candidate: Partition, is_trial: bool = True) -> bool:
            made = programs(replace(self.with_partition(candidate), is_trial=is_trial, verifies=False))
            limit = self.budget_bytes * (1 if made[0].is_traced or not is_trial else STATE_SHARE_UNTRACED)
            return all(Profile(each, self.costs(each)).peak_bytes <= limit for each in made)

        chosen = self
        if not lowest(lambda: fits(partition, is_trial=False)):
            note = ("one tensor", "larger chunks do not meet the budget")
            chosen = replace(
                self.with_partition(with_finest_chunks(partition)), searched={**self.searched, "chunks": note}
            )
        assert chosen.settled.partition
        return chosen.with_partition(with_resident_chunks(chosen.settled.partition, self.settled.cut, fits, lowest))

    def suspects(self, place: int) -> list[int]:
        """The ranks at one place along the pipeline of which one is the heaviest: all of a small group."""
        partition, count = self.settled.partition, self.mesh.size("shard")
        assert partition
        owned = [0] * count
        for segment in partition.segments:
            if segment.zero and segment.bucket.owner is not None:
                owned[segment.bucket.owner] += segment.bucket.nbytes
        indices = range(count) if count <= _ALL_RANKS_UP_TO else sorted({0, owned.index(max(owned)), count - 1})
        return [
            place * self.mesh.stride("pp") + each * self.mesh.stride("shard")
            for each in (indices if any(owned) else [0])
        ]

    def stages(self, program: Program, known: Sequence[Outcome] = ()) -> list[list[Program]]:
        """Per pipeline stage, the finished programs of its suspects. `known` is one rank's run on `program`."""

        def run(turn: int, rank: int, settled: Settled) -> Sequence[Outcome]:
            is_known = known and (known[-1].program.virtual_stage, known[-1].program.rank) == (turn, rank)
            return known if is_known else self.run_passes(replace(program, virtual_stage=turn), rank, settled)

        stages = []
        for stage in range(timetable(self.strategy).stages):
            turn, place = divmod(stage, self.mesh.size("pp"))
            first, *others = self.suspects(place)
            outcomes = run(turn, first, self.settled)
            settled = settled_by(outcomes, self.settled, "kind of call")
            stages.append([each[-1].program for each in (outcomes, *(run(turn, rank, settled) for rank in others))])
        return stages

    def predict(self, stages: Sequence[Sequence[Program]]) -> Prediction:
        priced = {id(program): program for own in stages for program in own}
        costs = self.costs(stages[0][0]).for_example(list(priced.values()))
        made = {key: stage_cost(program, costs) for key, program in priced.items()}
        return predict([[made[id(program)] for program in own] for own in stages])
