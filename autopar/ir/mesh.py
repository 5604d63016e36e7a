"""The arrangement of ranks, as plain numbers: no process group is needed to compile for one."""

import math
from dataclasses import dataclass
from functools import cached_property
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

    @cached_property
    def _extents(self) -> dict[Axis, tuple[int, int]]:
        """Each axis's size and stride. A step asks for them several times per bucket."""
        extents = {}
        for axis in (*_NESTING, *_MERGED):
            parts = _MERGED.get(axis, (axis,))
            inner = _NESTING[_NESTING.index(parts[-1]) + 1 :]
            extents[axis] = (
                math.prod(getattr(self, each) for each in parts),
                math.prod(getattr(self, each) for each in inner),
            )
        return extents

    def size(self, axis: Axis) -> int:
        return self._extents[axis][0]

    def stride(self, axis: Axis) -> int:
        """The distance between neighbouring ranks along `axis`."""
        return self._extents[axis][1]

    def index(self, axis: Axis, rank: int) -> int:
        return rank // self.stride(axis) % self.size(axis)

    def group(self, axis: Axis, rank: int) -> range:
        """The ranks that differ from `rank` only along `axis`."""
        stride = self.stride(axis)
        first = rank - self.index(axis, rank) * stride
        return range(first, first + self.size(axis) * stride, stride)
