"""Settle the fields of a strategy that decide where parameters live, with the mesh and the batch as they are given."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from autopar.ir.listing import format_bytes, format_seconds
from autopar.passes.context import budget_bytes
from autopar.passes.user_pass.definition import Pass
from autopar.planner.estimator import Estimator, by_merit
from autopar.planner.resolution import STATE_SHARE_UNTRACED, Resolution
from autopar.planner.workload import GivenTrace
from autopar.strategy import Strategy


def choose_fields(estimator: Estimator, strategy: Strategy, replica_batch: int, is_traced: bool = True) -> Resolution:
    """The fastest `zero` and `sequence_parallel` that fit, or else the smallest. `strategy` has its degrees."""
    if strategy.zero == "auto" and strategy.shard_size == 1:
        strategy = replace(strategy, zero=0)
    options: dict[str, Any] = {"zero": range(4), "sequence_parallel": (False, True)}
    options = {name: values for name, values in options.items() if getattr(strategy, name) == "auto"}
    if not options:
        return Resolution(strategy, estimator.cluster)
    priced = strategy
    if not is_traced:
        room_bytes = int(budget_bytes(strategy, estimator.cluster) * STATE_SHARE_UNTRACED)
        priced = replace(strategy, memory_budget=max(1, room_bytes))
    candidates = (replace(priced, **dict(zip(options, values, strict=True))) for values in product(*options.values()))
    ranked = by_merit(estimator.estimate(each, replica_batch) for each in candidates)
    chosen, searched = {name: getattr(ranked[0].strategy, name) for name in options}, {}
    for name, value in chosen.items():
        best = {getattr(each.strategy, name): each for each in reversed(ranked)}
        weighed = "; ".join(
            f"{option}: {format_seconds(each.step_seconds)}, {format_bytes(each.peak_bytes)}"
            + ("" if each.fits else " (does not fit)")
            for option, each in sorted(best.items())
        )
        searched[name] = (str(value) if is_traced else f"{value} (priced without activations)", weighed)
    return Resolution(replace(strategy, **chosen), estimator.cluster, searched=searched)


def resolve(strategy: Strategy, estimator: Estimator[GivenTrace], passes: Sequence[Pass] = ()) -> Resolution:
    """What `compile` decides once, from a trace of the example inputs or else from a skeleton."""
    program = estimator.workload.program
    resolution = choose_fields(estimator, strategy, strategy.micro_batches, program.is_traced)
    return replace(resolution, user_passes=passes, memo=estimator.memo).settled_on(program)
