"""Settle everything that decides where parameters live: the mesh, the splits, the ZeRO stage and the partition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from autopar.cost_models.hardware import Cluster
from autopar.cost_models.model_state import model_state
from autopar.cost_models.optimizers import optimizer_cost
from autopar.cost_models.prediction import CostModel
from autopar.errors import StrategyError
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.mesh import Mesh
from autopar.ir.program import Program
from autopar.passes.context import TIE, Context, Decision, Settled, budget_bytes
from autopar.passes.order import Outcome, run_passes
from autopar.passes.user_pass.definition import Pass
from autopar.strategy import Strategy

# Without a trace the activations are unknown, so model state may take only this share of the memory.
_STATE_SHARE_UNTRACED = 0.5
_DECIDED_ONCE = ("tensor_parallel", "sharding_partition")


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
        return CostModel(self.cluster, optimizer, program.hints, accumulating, self.strategy.micro_batches)

    def run_passes(
        self, program: Program, rank: int, settled: Settled, passes: Sequence[Pass] = (), accumulating: bool = False
    ) -> list[Outcome]:
        context = Context(self.strategy, self.costs(program, accumulating), settled)
        outcomes = run_passes(replace(program, mesh=self.mesh, rank=rank), context, passes)
        return [replace(each, decisions=self.decisions.get(each.name, ()) + each.decisions) for each in outcomes]


def with_degrees(strategy: Strategy, world_size: int) -> Strategy:
    if world_size % strategy.tp:
        raise StrategyError(
            f"tp={strategy.tp} does not fit a world of {world_size} rank(s). Use tp={_divisors(world_size)}, "
            f"or start {strategy.tp} ranks with torchrun --nproc-per-node {strategy.tp}."
        )
    dp = world_size // strategy.tp
    if strategy.dp not in (None, dp):
        raise StrategyError(
            f"dp={strategy.dp} with tp={strategy.tp} does not fit a world of {world_size} rank(s). Use dp={dp}, leave "
            f"dp out, or start as many ranks as dp times tp with torchrun --nproc-per-node."
        )
    shard_size = strategy.shard_size or dp
    if dp % shard_size:
        raise StrategyError(f"shard_size={shard_size} does not divide dp={dp}. Use one of {_divisors(dp)}.")
    sequence_parallel = strategy.tp > 1 and strategy.sequence_parallel
    return replace(strategy, dp=dp, shard_size=shard_size, sequence_parallel=sequence_parallel)


def _divisors(number: int) -> str:
    return ", ".join(str(each) for each in range(1, number + 1) if number % each == 0)


def resolve(strategy: Strategy, program: Program, cluster: Cluster, passes: Sequence[Pass] = ()) -> Resolution:
    """`strategy` has its degrees. `program` is a trace of the example inputs, or else a skeleton."""
    traced = program.is_traced
    budget = budget_bytes(strategy, cluster) * (1 if traced else _STATE_SHARE_UNTRACED)
    decisions: dict[str, Decision] = {}

    @cache
    def attempt(candidate: Strategy) -> tuple[Resolution, Program]:
        return _attempt(candidate, program, cluster, passes if traced else ())

    def choose(subject: str, options: Mapping[Any, Strategy]) -> tuple[Any, Decision]:
        """The fastest option that fits. They are listed from the least memory to the most, and the first wins a tie."""
        costs = {option: _price(*attempt(candidate), program) for option, candidate in options.items()}
        fitting = {option: seconds for option, (seconds, peak) in costs.items() if peak <= budget}
        fast = (option for option, seconds in fitting.items() if seconds <= min(fitting.values()) * (1 + TIE))
        choice = next(fast, min(costs, key=lambda option: costs[option][1]))
        weighed = "; ".join(
            f"{option}: {format_seconds(seconds)}, {format_bytes(peak)}{'' if peak <= budget else ' (does not fit)'}"
            for option, (seconds, peak) in sorted(costs.items())
        )
        return choice, Decision(subject, f"{choice}{'' if traced else ' (priced without activations)'}", (weighed,))

    if strategy.zero == "auto" and strategy.shard_size == 1:
        strategy = replace(strategy, zero=0)
    if strategy.sequence_parallel == "auto":
        trial = replace(strategy, zero=2) if strategy.zero == "auto" else strategy
        options = {flag: replace(trial, sequence_parallel=flag) for flag in (True, False)}
        flag, decisions["sequence_parallel"] = choose("sequence parallelism", options)
        strategy = replace(strategy, sequence_parallel=flag)
    if strategy.zero == "auto":
        stages = {stage: replace(strategy, zero=stage) for stage in (3, 2, 1, 0)}
        stage, decisions["sharding_partition"] = choose("ZeRO stage", stages)
        strategy = stages[stage]
    resolution = attempt(strategy)[0]
    leading = {name: (decision, *resolution.decisions.get(name, ())) for name, decision in decisions.items()}
    return replace(resolution, decisions=resolution.decisions | leading)


def _attempt(
    strategy: Strategy, program: Program, cluster: Cluster, passes: Sequence[Pass]
) -> tuple[Resolution, Program]:
    assert strategy.dp and strategy.shard_size
    is_sharded = strategy.zero or any(each.get("zero") for each in strategy.overrides.values())
    shard = strategy.shard_size if is_sharded else 1
    draft = Resolution(strategy, cluster, Mesh(strategy.dp // shard, shard, strategy.tp), Settled(), {})
    outcomes = draft.run_passes(program, 0, Settled(), passes)
    final = outcomes[-1].program
    assert final.partition
    return replace(
        draft,
        strategy=replace(strategy, partition=final.partition.kind),
        settled=Settled(final.splits, final.partition),
        decisions={each.name: each.decisions for each in outcomes if each.name in _DECIDED_ONCE},
    ), final


def _price(resolution: Resolution, program: Program, source: Program) -> tuple[float, int]:
    """Rank 0's step time, and the peak of the heaviest rank. `program` is what the passes made of `source`."""
    costs = resolution.costs(program)
    prediction = costs.predict(program)
    states = [model_state(program, costs.optimizer, index).total_bytes for index in range(program.mesh.shard)]
    if resolution.strategy.memory_budget is None or not source.is_traced:
        return prediction.step_seconds, prediction.peak_bytes + max(states) - prediction.state.total_bytes
    # A stated budget may be tight, and owners differ in when their gradients arrive and in what they recompute.
    settled, peak_bytes = replace(resolution.settled, schedule=program.schedule), prediction.peak_bytes
    for index in {states.index(max(states)), len(states) - 1} - {0}:
        theirs = resolution.run_passes(source, index * program.mesh.stride("shard"), settled)[-1].program
        peak_bytes = max(peak_bytes, costs.profile(theirs).peak_bytes)
    return prediction.step_seconds, peak_bytes
