"""The arrangement of ranks, as plain numbers: no process group is needed to compile for one."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

Axis: TypeAlias = Literal["pp", "dp", "replica", "shard", "tp", "stage"]
_NESTING: tuple[Axis, ...] = ("pp", "replica", "shard", "tp")
_MERGED: dict[Axis, tuple[Axis, ...]] = {"dp": ("replica", "shard"), "stage": ("replica", "shard", "tp")}


@dataclass(frozen=True)
class Mesh:
    """A grid of ranks. `dp` is `replica` by `shard`: state is sharded along the one and copied along the other.

    `stage` is `dp` by `tp`: the ranks that run the same part of a pipeline.
    """

    replica: int = 1
    shard: int = 1
    tp: int = 1
    pp: int = 1

    @property
    def world_size(self) -> int:
        return self.replica * self.shard * self.tp * self.pp

    def size(self, axis: Axis) -> int:
        return math.prod(getattr(self, each) for each in _MERGED.get(axis, (axis,)))

    def stride(self, axis: Axis) -> int:
        """The distance between neighbouring ranks along `axis`."""
        inner = _NESTING[_NESTING.index(_MERGED.get(axis, (axis,))[-1]) + 1 :]
        return math.prod(self.size(each) for each in inner)

    def index(self, axis: Axis, rank: int) -> int:
        return rank // self.stride(axis) % self.size(axis)

    def group(self, axis: Axis, rank: int) -> range:
        """The ranks that differ from `rank` only along `axis`."""
        stride = self.stride(axis)
        first = rank - self.index(axis, rank) * stride
        return range(first, first + self.size(axis) * stride, stride)
