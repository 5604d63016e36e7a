"""Which elements of a tensor this rank holds."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from autopar.ir.mesh import Axis
from autopar.ir.split import Split
from autopar.ir.whole_owners import Owner
from autopar.runtime.comm.world import World


@dataclass(frozen=True, eq=False)
class Placement:
    """A tensor is first split among the tensor-parallel ranks, and each slice is then sharded."""

    world: World
    name: str
    shape: tuple[int, ...]
    key: Hashable
    """Equal for two placements exactly when they agree on every rank."""
    split: Split | None = None
    owned: range | None = None
    """This rank's elements of the flattened slice, where that is sharded."""
    holders: tuple[int, ...] = (0,)
    """The places along the pipeline that have the tensor. The ranks elsewhere have no element of it."""
    owner: Owner = ()
    """The rank that has all of it, where it is neither split nor cut."""
    ep: int = 1
    """Into how many groups its experts are split. `owned` lies within this rank's."""
    is_copy: bool = False
    """Whether an earlier rank of the shard group has the same elements."""

    def whole_on(self, owner: Owner) -> "Placement":
        """The same tensor, whole on one rank."""
        # No other placement is equal: the pipeline stages that lack the tensor do not know its owner.
        return Placement(self.world, self.name, self.shape, object(), holders=self.holders, owner=owner)

    @cached_property
    def is_here(self) -> bool:
        is_owner = all(self.world.index(axis) == index for axis, index in self.owner)
        return is_owner and self.world.index("pp") in self.holders

    def counts(self, axis: Axis) -> bool:
        """Whether this rank's part counts in a sum along `axis`. Of several copies, the first does."""
        if axis == "pp":
            return self.world.index("pp") == self.holders[0]
        return (axis in self.axes and not (self.is_copy and axis == "shard")) or self.world.index(axis) == 0

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The mesh axes along which ranks hold different parts."""
        differs: dict[Axis, object] = {
            "shard": self.owned is not None,
            "tp": self.split,
            "pp": self.world.mesh.size("pp") > 1,
        }
        return tuple(axis for axis in differs if differs[axis] or axis in dict(self.owner))

    @property
    def _place(self) -> tuple[int, int]:
        return self.world.place("tp")

    @cached_property
    def slice_shape(self) -> tuple[int, ...]:
        return self.split.local_shape(self.shape, *self._place) if self.split else self.shape

    @cached_property
    def read_shape(self) -> tuple[int, ...]:
        """What graphs read: the slice, or this rank's experts in it."""
        return (self.slice_shape[0] // self.ep, *self.slice_shape[1:]) if self.ep > 1 else self.slice_shape

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        """The slice's own shape where this rank has all of it, so that optimizers see matrices. Flat otherwise."""
        if not self.is_here:
            return (0,)
        is_whole = self.owned is None or len(self.owned) == math.prod(self.read_shape)
        return self.read_shape if is_whole else (len(self.owned or ()),)

    def within(self, sliced: torch.Tensor) -> torch.Tensor:
        """This rank's part of its slice."""
        if not self.is_here:
            return sliced.new_empty(0)
        if self.owned is None or self.local_shape == self.slice_shape:
            return sliced
        return (
            sliced.reshape(-1)[self.owned.start : self.owned.stop].view(self.local_shape)
            if self.owned
            else sliced.new_empty(0)
        )

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor that broadcasts to `shape`."""
        whole = whole.expand(self.shape)
        return self.within(self.split.take(whole, *self._place) if self.split else whole)

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        """The whole tensor, on every rank."""
        return self.gather_along(self.axes, local).to(local.device)

    def gather_along(self, axes: Sequence[Axis], local: torch.Tensor) -> torch.Tensor:
        """What the ranks along the first few of this tensor's axes have together, on the device."""
        whole = torch.zeros(self.slice_shape, dtype=local.dtype, device=self.world.device)
        if ("pp" not in axes or self.counts("pp")) and not self.is_copy:
            self.within(whole).copy_(local)
        for axis in axes:
            if axis == "tp" and self.split:
                sliced, whole = whole, whole.new_zeros(self.shape)
                self.split.put(whole, sliced, *self._place)
            self.world.roll_call(f"reading the sharded {self.name}", axis, local.dtype)
            # Each element comes from one rank, so a sum of bytes is exact for every dtype.
            self.world.all_reduce(whole.view(-1).view(torch.uint8), axis)
        return whole
