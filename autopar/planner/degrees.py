"""Fit a strategy's degrees to a number of ranks."""

import math
from dataclasses import replace

from autopar.errors import StrategyError
from autopar.ir.mesh import Mesh
from autopar.strategy import Strategy


def with_degrees(strategy: Strategy, world_size: int, is_planned: bool = False) -> Strategy:
    """A planned world is a cluster's description, so the way to change it is not to start other ranks."""
    inner = strategy.tp * strategy.pp * strategy.cp
    named = [name for name in ("tp", "cp", "pp") if getattr(strategy, name) > 1] or ["tp"]
    given, product = " with ".join(f"{name}={getattr(strategy, name)}" for name in named), " times ".join(named)
    world = f"a cluster of {world_size} device(s)" if is_planned else f"a world of {world_size} rank(s)"

    def resize(ranks: int) -> str:
        return (
            f"plan for {ranks} devices" if is_planned else f"start {ranks} ranks with torchrun --nproc-per-node {ranks}"
        )

    if world_size % inner:
        raise StrategyError(
            f"{given} does not fit {world}. Use {product}={_listed_divisors(world_size)}, or {resize(inner)}."
        )
    dp = world_size // inner
    if strategy.dp and strategy.dp != dp:
        raise StrategyError(
            f"dp={strategy.dp} with {given} does not fit {world}. Use dp={dp}, leave dp out, or "
            f"{resize(strategy.dp * inner)}."
        )
    if dp % strategy.ep:
        raise StrategyError(f"ep={strategy.ep} does not divide dp={dp}. Use ep={_listed_divisors(dp)}.")
    sharing = dp * strategy.cp
    shard_size = strategy.shard_size or sharing
    if sharing % shard_size:
        degrees = f"dp={dp}" + f" times cp={strategy.cp}" * (strategy.cp > 1)
        raise StrategyError(
            f"shard_size={shard_size} does not divide {degrees}. Use one of {_listed_divisors(sharing)}."
        )
    if shard_size % strategy.ep:
        fitting = ", ".join(str(each) for each in divisors(sharing) if each % strategy.ep == 0)
        raise StrategyError(f"ep={strategy.ep} does not divide shard_size={shard_size}. Use shard_size={fitting}.")
    sequence_parallel = strategy.tp > 1 and strategy.sequence_parallel
    return replace(strategy, dp=dp, shard_size=shard_size, sequence_parallel=sequence_parallel)


def mesh_of(strategy: Strategy) -> Mesh:
    """For a strategy that has its degrees and its stage."""
    assert strategy.dp and strategy.shard_size
    is_sharded = strategy.zero or any(each.get("zero") for each in strategy.overrides.values())
    shard, others = strategy.shard_size if is_sharded else strategy.ep, {"cp": strategy.cp, "ep": strategy.ep}
    return Mesh.of(pp=strategy.pp, replica=strategy.dp * strategy.cp // shard, shard=shard, tp=strategy.tp, **others)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _listed_divisors(number: int) -> str:
    return ", ".join(map(str, divisors(number)))
