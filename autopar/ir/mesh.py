"""The arrangement of ranks along named axes, as plain numbers: no process group is needed to compile for one."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self, TypeAlias

Axis: TypeAlias = Literal["pp", "replica", "shard", "tp", "dp", "stage", "cp", "batch", "team", "ep", "expert_shard"]
AXES: tuple[Axis, ...] = ("pp", "replica", "shard", "tp")
"""From the outermost to the one along which ranks are neighbours. State is sharded along `shard`."""
PRODUCTS: dict[Axis, tuple[Axis, ...]] = {"dp": ("replica", "shard"), "stage": AXES[1:]}
"""Runs of axes that serve as one. `stage` is the ranks that run the same stages of a pipeline."""
USER_AXES: dict[str, Axis] = {"pp": "pp", "dp": "batch", "cp": "cp", "tp": "tp"}
"""By their names in a `Strategy` and in a `DeviceMesh`."""
SPLITTING_AXES: tuple[Axis, ...] = ("tp", "cp", "ep")
"""Those whose ranks divide a graph's tensors among them."""


@dataclass(frozen=True)
class Mesh:
    """`cp` and `ep` add no axis: each is the innermost ranks of `dp`, over all of which gradients are averaged.

    `batch` is the rest of `dp` beside `cp`, and so the user's data-parallel rank. A `team` is `cp` and `tp` together,
    which split one graph. `expert_shard` is the rest of `shard` beside `ep`: the ranks that have the same experts.
    """

    sizes: tuple[int, ...] = (1,) * len(AXES)
    cp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, **sizes: int) -> Self:
        return cls(tuple(sizes.get(axis, 1) for axis in AXES), sizes.get("cp", 1), sizes.get("ep", 1))

    @property
    def world_size(self) -> int:
        return math.prod(self.sizes)

    @property
    def runs_eagerly(self) -> bool:
        """Whether a call may do without a graph."""
        return self.size("batch") == self.world_size and self.ep == 1

    @cached_property
    def _extents(self) -> dict[Axis, tuple[int, int]]:
        """Each axis's size and stride. A step asks for them several times per bucket."""
        extents: dict[Axis, tuple[int, int]] = {}
        for axis in (*AXES, *PRODUCTS):
            parts = PRODUCTS.get(axis, (axis,))
            first, stop = AXES.index(parts[0]), AXES.index(parts[-1]) + 1
            extents[axis] = (math.prod(self.sizes[first:stop]), math.prod(self.sizes[stop:]))
        (dp, tp), shard = extents["dp"], extents["shard"][0]
        return extents | {
            "cp": (self.cp, tp),
            "batch": (dp // self.cp, self.cp * tp),
            "team": (self.cp * tp, 1),
            "ep": (self.ep, tp),
            "expert_shard": (shard // self.ep, self.ep * tp),
        }

    def size(self, axis: Axis) -> int:
        return self._extents[axis][0]

    def stride(self, axis: Axis) -> int:
        """The distance between neighbouring ranks along `axis`."""
        return self._extents[axis][1]

    def index(self, axis: Axis, rank: int) -> int:
        return rank // self.stride(axis) % self.size(axis)

    def place(self, axis: Axis, rank: int) -> tuple[int, int]:
        """The rank's index along `axis`, and the size of that axis."""
        return self.index(axis, rank), self.size(axis)

    def group(self, axis: Axis, rank: int) -> range:
        """The ranks that differ from `rank` only along `axis`."""
        stride = self.stride(axis)
        first = rank - self.index(axis, rank) * stride
        return range(first, first + self.size(axis) * stride, stride)

    def __str__(self) -> str:
        within = "".join(f", {axis} {size}" for axis, size in (("cp", self.cp), ("ep", self.ep)) if size > 1)
        return " x ".join(f"{axis} {size}" for axis, size in zip(AXES, self.sizes, strict=True)) + within
