"""What the user asks for. Every field is checked here, before anything is traced."""

import difflib
import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from autopar.cost_models.optimizers import OPTIMIZERS
from autopar.errors import StrategyError

PARTITIONS = ("auto", "construction", "use", "greedy", "even")


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """How to parallelise. A field left at `"auto"` is chosen by the cost model."""

    dp: int | None = None
    """Data-parallel degree. By default, all the ranks left over."""
    tp: int = 1
    """Tensor-parallel degree. These ranks are neighbours, and take the same batch."""
    zero: int | Literal["auto"] = "auto"
    """0 shards nothing, 1 optimizer state, 2 also gradients, 3 also weights."""
    shard_size: int | None = None
    """Shard inside groups of this many ranks and replicate across the groups. By default `dp`."""
    partition: str = "auto"
    """`"construction"`, `"use"` and `"greedy"` keep tensors whole; `"even"` cuts them."""
    optimizer: str | None = None
    """What the cost model and the partition may assume, such as `"adamw"`. Unnamed, it is priced as Adam."""
    bucket_mb: float | Literal["auto"] = "auto"
    """MiB per collective. 0 is one collective per tensor."""
    sequence_parallel: bool | Literal["auto"] = "auto"
    """Whether norms, dropout and residuals run on a slice of the sequence. It is off where `tp` is 1."""

    def __new__(cls, *positional: Any, **given: Any) -> Self:
        if positional:
            raise StrategyError("Strategy takes keywords only, as in Strategy(zero=2).")
        known = [each.name for each in fields(cls)]
        for name in given.keys() - known:
            raise StrategyError(f"Strategy has no field {name!r}. {suggestion(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("dp", "shard_size"):
            value = getattr(self, name)
            self._require(name, value is None or (_is_integer(value) and value >= 1), "a whole number, 1 or more")
        self._require(
            "zero", self.zero == "auto" or (_is_integer(self.zero) and self.zero in range(4)), "0, 1, 2, 3 or 'auto'"
        )
        self._require("tp", _is_integer(self.tp) and self.tp >= 1, "a whole number, 1 or more")
        flag = self.sequence_parallel
        self._require("sequence_parallel", flag == "auto" or isinstance(flag, bool), "True, False or 'auto'")
        self._require_one_of("partition", PARTITIONS)
        if self.optimizer is not None:
            self._require_one_of("optimizer", OPTIMIZERS)
        size = self.bucket_mb
        is_size = isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < math.inf
        self._require("bucket_mb", size == "auto" or is_size, "a size in MiB, 0 or more, or 'auto'")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise StrategyError(f"{name}={getattr(self, name)!r} is not valid. Use {expected}.")

    def _require_one_of(self, name: str, choices: Collection[str]) -> None:
        value = getattr(self, name)
        if not isinstance(value, str) or value.lower() not in choices:
            raise StrategyError(f"{name}={value!r} is not valid. {suggestion(str(value), choices)}")
        object.__setattr__(self, name, value.lower())

    def __repr__(self) -> str:
        given = (each for each in fields(self) if getattr(self, each.name) != getattr(_DEFAULT, each.name))
        return f"Strategy({', '.join(f'{each.name}={getattr(self, each.name)!r}' for each in given)})"


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def suggestion(given: str, choices: Collection[str]) -> str:
    near = difflib.get_close_matches(given.lower(), choices, n=1)
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Choose from {', '.join(choices)}."


def as_strategy(strategy: Any) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    if isinstance(strategy, Mapping):
        return Strategy(**{str(name): value for name, value in strategy.items()})
    if isinstance(strategy, str) and strategy == "auto":
        return Strategy()
    raise StrategyError(f"{strategy!r} is not a strategy. Give 'auto', an autopar.Strategy or a dict of its fields.")


_DEFAULT = Strategy()
