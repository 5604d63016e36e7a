"""The fp32 values of matrices that have a working copy, for a trace that turns out to read them in fp32."""

from collections.abc import Sequence

import torch
from torch import nn

from autopar.ir.sharding import Partition
from autopar.runtime.comm.world import World
from autopar.runtime.state.sharded_tensor import ShardedTensor


class Masters:
    def __init__(self, world: World, partition: Partition, parameters: Sequence[nn.Parameter]) -> None:
        self._world, self._partition, self._parameters = world, partition, parameters
        self._kept: dict[int, tuple[int, torch.Tensor]] = {}
        """Below stage 3, each gathered master with its version, so that a forward need not talk to other ranks."""

    def read(self, indices: Sequence[int]) -> dict[int, torch.Tensor]:
        """Each one's slice on this tensor-parallel rank, on the device."""
        values: dict[int, torch.Tensor] = {}
        for index in indices:
            parameter = self._parameters[index]
            if not isinstance(parameter, ShardedTensor):
                values[index] = parameter.to(self._world.device)
            elif "shard" not in (shard := parameter.shard).placement.axes:
                values[index] = shard.local.to(self._world.device)
            elif index in self._kept and self._kept[index][0] == shard.version:
                values[index] = self._kept[index][1]
            else:
                values[index] = shard.placement.gather_along(("shard",), shard.local.detach())
                if (groups := shard.placement.ep) > 1:
                    values[index] = values[index].chunk(groups)[self._world.index("ep")].clone()
                if self._partition.places[index][0].zero < 3:
                    self._kept[index] = (shard.version, values[index])
        return values

    def refresh(self) -> None:
        """After an optimizer step, which all ranks take together."""
        self.read(sorted(self._kept))
