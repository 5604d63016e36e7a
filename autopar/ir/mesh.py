"""The arrangement of ranks, as plain numbers: no process group is needed to compile for one."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

Axis: TypeAlias = Literal["dp", "replica", "shard", "tp"]
_NESTING: tuple[Axis, ...] = ("replica", "shard", "tp")


@dataclass(frozen=True)
class Mesh:
    """A grid of ranks. `dp` is `replica` by `shard`: state is sharded along the one and copied along the other."""

    replica: int = 1
    shard: int = 1
    tp: int = 1

    @property
    def world_size(self) -> int:
        return self.replica * self.shard * self.tp

    def size(self, axis: Axis) -> int:
        return self.replica * self.shard if axis == "dp" else getattr(self, axis)

    def stride(self, axis: Axis) -> int:
        """The distance between neighbouring ranks along `axis`."""
        inner = _NESTING[_NESTING.index("shard" if axis == "dp" else axis) + 1 :]
        return math.prod(self.size(each) for each in inner)

    def index(self, axis: Axis, rank: int) -> int:
        return rank // self.stride(axis) % self.size(axis)

    def group(self, axis: Axis, rank: int) -> range:
        """The ranks that differ from `rank` only along `axis`."""
        stride = self.stride(axis)
        first = rank - self.index(axis, rank) * stride
        return range(first, first + self.size(axis) * stride, stride)
