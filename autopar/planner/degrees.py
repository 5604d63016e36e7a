"""Fit a strategy's degrees to a number of ranks."""

import math
from dataclasses import replace

from autopar.errors import StrategyError
from autopar.ir.mesh import Mesh
from autopar.strategy import Strategy


def with_degrees(strategy: Strategy, world_size: int) -> Strategy:
    inner = strategy.tp * strategy.pp
    named = [name for name in ("tp", "pp") if getattr(strategy, name) > 1] or ["tp"]
    given, product = " with ".join(f"{name}={getattr(strategy, name)}" for name in named), " times ".join(named)
    if world_size % inner:
        raise StrategyError(
            f"{given} does not fit a world of {world_size} rank(s). Use {product}={_listed_divisors(world_size)}, "
            f"or start {inner} ranks with torchrun --nproc-per-node {inner}."
        )
    dp = world_size // inner
    if strategy.dp not in (None, dp):
        raise StrategyError(
            f"dp={strategy.dp} with {given} does not fit a world of {world_size} rank(s). Use dp={dp}, leave "
            f"dp out, or start as many ranks as dp times {product} with torchrun --nproc-per-node."
        )
    shard_size = strategy.shard_size or dp
    if dp % shard_size:
        raise StrategyError(f"shard_size={shard_size} does not divide dp={dp}. Use one of {_listed_divisors(dp)}.")
    sequence_parallel = strategy.tp > 1 and strategy.sequence_parallel
    return replace(strategy, dp=dp, shard_size=shard_size, sequence_parallel=sequence_parallel)


def mesh_of(strategy: Strategy) -> Mesh:
    """For a strategy that has its degrees and its stage."""
    assert strategy.dp and strategy.shard_size
    is_sharded = strategy.zero or any(each.get("zero") for each in strategy.overrides.values())
    shard = strategy.shard_size if is_sharded else 1
    return Mesh(strategy.dp // shard, shard, strategy.tp, strategy.pp)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _listed_divisors(number: int) -> str:
    return ", ".join(map(str, divisors(number)))
