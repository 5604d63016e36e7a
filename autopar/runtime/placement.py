"""Which elements of a tensor this rank holds."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from autopar.ir.mesh import Axis
from autopar.runtime.world import World


@dataclass(frozen=True, eq=False)
class Placement:
    world: World
    name: str
    shape: tuple[int, ...]
    key: Hashable
    """Equal for two placements exactly when they agree on every rank."""
    owned: range | None = None
    """This rank's elements of the flattened tensor, where it is sharded."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The mesh axes along which ranks hold different parts."""
        return () if self.owned is None else ("shard",)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The tensor's own shape where this rank has all of it, so that optimizers see matrices. Flat otherwise."""
        is_whole = self.owned is None or len(self.owned) == math.prod(self.shape)
        return self.shape if is_whole else (len(self.owned or ()),)

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor that broadcasts to `shape`."""
        whole = whole.expand(self.shape)
        if self.owned is None or self.local_shape == self.shape:
            return whole
        return whole.reshape(-1)[self.owned.start : self.owned.stop] if self.owned else whole.new_empty(0)

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        """The whole tensor, on every rank."""
        whole = torch.zeros(self.shape, dtype=local.dtype, device=self.world.device)
        self.take(whole).copy_(local)
        for axis in self.axes:
            self.world.roll_call(f"reading the sharded {self.name}", axis, local.dtype)
            # Each element comes from one rank, so a sum of bytes is exact for every dtype.
            self.world.all_reduce(whole.view(-1).view(torch.uint8), axis)
        return whole.to(local.device)
