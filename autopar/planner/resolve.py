"""Settle everything that decides where parameters live: the mesh, the splits, the ZeRO stage and the partition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from autopar.cost_models.hardware import Cluster
from autopar.cost_models.model_state import model_state
from autopar.cost_models.optimizers import optimizer_cost
from autopar.cost_models.prediction import CostModel
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.mesh import Mesh
from autopar.ir.program import Program
from autopar.passes.context import Context, Decision, Settled, budget_bytes
from autopar.passes.order import Outcome, run_passes
from autopar.passes.user_pass.definition import Pass
from autopar.planner.degrees import mesh_of
from autopar.planner.estimator import Estimate, Estimator
from autopar.planner.search import search
from autopar.planner.workload import GivenTrace
from autopar.strategy import Strategy, timetable

# Without a trace the activations are unknown, so model state may take only this share of the memory.
_STATE_SHARE_UNTRACED = 0.5
_SEARCHED = {
    "zero": ("sharding_partition", "ZeRO stage"),
    "sequence_parallel": ("sequence_parallel", "sequence parallelism"),
}
"""The fields that the search settles, with the pass that reports each and its title there."""
_DECIDED_ONCE = ("tensor_parallel", "pipeline_split", "sharding_partition")


@dataclass(frozen=True)
class Resolution:
    """What all ranks adopt from rank 0 when `compile` returns."""

    strategy: Strategy
    cluster: Cluster
    mesh: Mesh
    settled: Settled
    decisions: dict[str, tuple[Decision, ...]]
    """By the name of the pass that they belong to."""

    def costs(self, program: Program, accumulating: bool = False) -> CostModel:
        accumulating = accumulating or self.strategy.micro_batches > 1
        optimizer = optimizer_cost(self.strategy.optimizer)
        return CostModel(self.cluster, optimizer, program.hints, accumulating, timetable(self.strategy))

    def run_passes(
        self, program: Program, rank: int, settled: Settled, passes: Sequence[Pass] = (), accumulating: bool = False
    ) -> list[Outcome]:
        context = Context(self.strategy, self.costs(program, accumulating), settled)
        program = replace(program, mesh=self.mesh, rank=rank, fuses=self.strategy.compiler == "inductor")
        outcomes = run_passes(program, context, passes)
        return [replace(each, decisions=self.decisions.get(each.name, ()) + each.decisions) for each in outcomes]

    def run_for_group(
        self, program: Program, rank: int, settled: Settled, passes: Sequence[Pass] = (), accumulating: bool = False
    ) -> tuple[Program, list[Outcome]]:
        """The program of a tensor-parallel group's first rank, which decides for it, and the outcomes for `rank`."""
        first = rank - self.mesh.index("tp", rank)
        outcomes = self.run_passes(program, first, settled, passes, accumulating)
        leading = outcomes[-1].program
        if first != rank:
            settled = replace(settled, schedule=leading.schedule, recomputed=leading.recomputed, order=leading.order)
            outcomes = self.run_passes(program, rank, settled, passes, accumulating)
        return leading, outcomes


def resolve(strategy: Strategy, program: Program, cluster: Cluster, passes: Sequence[Pass] = ()) -> Resolution:
    """`strategy` has its degrees. `program` is a trace of the example inputs, or else a skeleton."""
    if strategy.zero == "auto" and strategy.shard_size == 1:
        strategy = replace(strategy, zero=0)
    open_fields = [name for name in _SEARCHED if getattr(strategy, name) == "auto"]
    if not open_fields:
        return _settle(strategy, program, cluster, passes, {})
    ranked = _search(strategy, program, cluster)

    def settle(found: Estimate) -> Resolution:
        chosen = replace(strategy, **{name: getattr(found.strategy, name) for name in open_fields})
        decisions = {_SEARCHED[name][0]: (_decision(name, chosen, ranked, program),) for name in open_fields}
        return _settle(chosen, program, cluster, passes, decisions)

    if ranked[0].fits or not program.is_traced:
        return settle(ranked[0])
    # The recompute pass can go below what the search prices, so at the very limit the real programs are compared.
    distinct = {(each.strategy.zero, each.strategy.sequence_parallel): each for each in ranked}
    return min(map(settle, distinct.values()), key=lambda each: _peak_bytes(each, program))


def _peak_bytes(resolution: Resolution, program: Program) -> int:
    """Of the ranks that may be heaviest. Owners differ in when their gradients arrive and in what they recompute."""
    first = resolution.run_passes(program, 0, resolution.settled)[-1].program
    costs, mesh, settled = resolution.costs(first), first.mesh, replace(resolution.settled, schedule=first.schedule)
    states = [model_state(first, costs.optimizer, index).total_bytes for index in range(mesh.shard)]
    ranks = (index * mesh.stride("shard") for index in {states.index(max(states)), mesh.shard - 1} - {0})
    others = (resolution.run_passes(program, rank, settled)[-1].program for rank in ranks)
    return max(costs.profile(each).peak_bytes for each in (first, *others))


def _settle(
    strategy: Strategy,
    program: Program,
    cluster: Cluster,
    passes: Sequence[Pass],
    decisions: Mapping[str, tuple[Decision, ...]],
) -> Resolution:
    draft = Resolution(strategy, cluster, mesh_of(strategy), Settled(), dict(decisions))
    outcomes = draft.run_passes(program, 0, Settled(), passes if program.is_traced else ())
    final = outcomes[-1].program
    assert final.partition
    return replace(
        draft,
        strategy=replace(strategy, partition=final.partition.kind),
        settled=Settled(final.splits, final.partition, cut=final.cut),
        decisions=draft.decisions | {each.name: each.decisions for each in outcomes if each.name in _DECIDED_ONCE},
    )


def _search(strategy: Strategy, program: Program, cluster: Cluster) -> list[Estimate]:
    """The planner's search, with the mesh and the batch as the user has them."""
    budget = budget_bytes(strategy, cluster) * (1 if program.is_traced else _STATE_SHARE_UNTRACED)
    fixed = {each.name: getattr(strategy, each.name) for each in fields(strategy)} | {
        "memory_budget": max(1, int(budget))
    }
    estimator, global_batch = Estimator(GivenTrace(program), cluster), (strategy.dp or 1) * strategy.micro_batches
    if strategy.recompute == "auto":
        ranked = search(estimator, global_batch, fixed | {"recompute": "none"}).ranked
        if all(each.fits for each in ranked) or not program.is_traced:
            return ranked
    return search(estimator, global_batch, fixed).ranked


def _decision(name: str, chosen: Strategy, ranked: list[Estimate], program: Program) -> Decision:
    best = {getattr(each.strategy, name): each for each in reversed(ranked)}
    weighed = "; ".join(
        f"{value}: {format_seconds(each.step_seconds)}, {format_bytes(each.peak_bytes)}"
        + ("" if each.fits else " (does not fit)")
        for value, each in sorted(best.items())
    )
    basis = "" if program.is_traced else " (priced without activations)"
    return Decision(_SEARCHED[name][1], f"{getattr(chosen, name)}{basis}", (weighed,))
