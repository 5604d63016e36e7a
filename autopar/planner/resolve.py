"""Settle everything that decides where parameters live: the mesh, the ZeRO stage and the partition."""

from dataclasses import dataclass, replace

from autopar.cost_models.hardware import Cluster
from autopar.cost_models.model_state import model_state
from autopar.cost_models.optimizers import optimizer_cost
from autopar.cost_models.prediction import CostModel
from autopar.errors import StrategyError
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.mesh import Mesh
from autopar.ir.program import Program
from autopar.passes.context import TIE, Context, Decision, Settled
from autopar.passes.order import Outcome, run_passes
from autopar.strategy import Strategy

# Without a trace the activations are unknown, so model state may take only this share of the memory.
_STATE_SHARE_UNTRACED = 0.5


@dataclass(frozen=True)
class Resolution:
    """What all ranks adopt from rank 0 when `compile` returns."""

    strategy: Strategy
    cluster: Cluster
    mesh: Mesh
    settled: Settled
    decisions: dict[str, tuple[Decision, ...]]
    """By the name of the pass that they belong to."""

    def costs(self, program: Program) -> CostModel:
        return CostModel(self.cluster, optimizer_cost(self.strategy.optimizer), program.hints)

    def run_passes(self, program: Program, rank: int, settled: Settled) -> list[Outcome]:
        context = Context(self.strategy, self.costs(program), settled)
        outcomes = run_passes(replace(program, mesh=self.mesh, rank=rank), context)
        return [replace(each, decisions=self.decisions.get(each.name, ()) + each.decisions) for each in outcomes]


def with_degrees(strategy: Strategy, world_size: int) -> Strategy:
    dp = strategy.dp or world_size
    if dp != world_size:
        raise StrategyError(
            f"dp={dp} does not fit a world of {world_size} rank(s). Use dp={world_size}, leave dp out, "
            f"or start {dp} ranks with torchrun --nproc-per-node {dp}."
        )
    shard_size = strategy.shard_size or dp
    if dp % shard_size:
        divisors = ", ".join(str(each) for each in range(1, dp + 1) if dp % each == 0)
        raise StrategyError(f"shard_size={shard_size} does not divide dp={dp}. Use one of {divisors}.")
    return replace(strategy, dp=dp, shard_size=shard_size)


def resolve(strategy: Strategy, program: Program, cluster: Cluster, traced: bool) -> Resolution:
    """`strategy` has its degrees. `program` is a trace of the example inputs, or else a skeleton."""
    if strategy.zero != "auto":
        return _at_stage(strategy, program, cluster)[0]
    if strategy.shard_size == 1:
        return _at_stage(replace(strategy, zero=0), program, cluster)[0]
    options = {stage: _at_stage(replace(strategy, zero=stage), program, cluster) for stage in (3, 2, 1, 0)}
    costs = {stage: _price(resolution, final) for stage, (resolution, final) in options.items()}
    budget = cluster.usable_bytes * (1 if traced else _STATE_SHARE_UNTRACED)
    fitting = {stage: seconds for stage, (seconds, peak) in costs.items() if peak <= budget} or {3: 0.0}
    stage = next(stage for stage, seconds in fitting.items() if seconds <= min(fitting.values()) * (1 + TIE))
    weighed = "; ".join(
        f"{each}: {format_seconds(seconds)}, {format_bytes(peak)}{'' if peak <= budget else ' (does not fit)'}"
        for each, (seconds, peak) in sorted(costs.items())
    )
    decision = Decision("ZeRO stage", f"{stage}{'' if traced else ' (priced without activations)'}", (weighed,))
    resolution = options[stage][0]
    decisions = {"sharding_partition": (decision, *resolution.decisions["sharding_partition"])}
    return replace(resolution, decisions=resolution.decisions | decisions)


def _at_stage(strategy: Strategy, program: Program, cluster: Cluster) -> tuple[Resolution, Program]:
    assert strategy.dp and strategy.shard_size
    shard = strategy.shard_size if strategy.zero else 1
    draft = Resolution(strategy, cluster, Mesh(strategy.dp // shard, shard), Settled(), {})
    outcomes = draft.run_passes(program, 0, Settled())
    final = outcomes[-1].program
    assert final.partition
    return replace(
        draft,
        strategy=replace(strategy, partition=final.partition.kind),
        settled=Settled(final.partition),
        decisions={each.name: each.decisions for each in outcomes if each.name == "sharding_partition"},
    ), final


def _price(resolution: Resolution, program: Program) -> tuple[float, int]:
    """Rank 0's step time, and its peak with the model state of the heaviest rank."""
    costs = resolution.costs(program)
    prediction = costs.predict(program)
    heaviest = max(model_state(program, costs.optimizer, index).total_bytes for index in range(program.mesh.shard))
    return prediction.step_seconds, prediction.peak_bytes + heaviest - prediction.state.total_bytes
