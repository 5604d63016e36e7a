"""The fp32 values of matrices that have a working copy, for a trace that turns out to read them in fp32."""

from collections.abc import Sequence

import torch
from torch import nn

from autopar.ir.sharding import Partition
from autopar.runtime.comm.world import World
from autopar.runtime.state.sharded_tensor import Shard, ShardedTensor


class Masters:
    def __init__(self, world: World, partition: Partition, parameters: Sequence[nn.Parameter]) -> None:
        self._world, self._partition, self._parameters = world, partition, parameters
        self._kept: dict[int, tuple[int, torch.Tensor]] = {}
        """Below stage 3, each gathered master with its version, so that a forward need not talk to other ranks."""

    def read(self, indices: Sequence[int]) -> dict[int, torch.Tensor]:
        """Each one's slice on this tensor-parallel rank, on the device."""
        values: dict[int, torch.Tensor] = {}
        missing: dict[int, Shard] = {}
        for index in indices:
            parameter = self._parameters[index]
            if not isinstance(parameter, ShardedTensor):
                values[index] = parameter.to(self._world.device)
            elif "shard" not in parameter.shard.placement.axes:
                values[index] = parameter.shard.local.to(self._world.device)
            elif index in self._kept and self._kept[index][0] == parameter.shard.version:
                values[index] = self._kept[index][1]
            else:
                missing[index] = parameter.shard
        if missing:
            activity = "gathering matrices that the model reads in fp32 (example_inputs would spare that)"
            self._world.roll_call(activity, "shard", list(missing))
        for index, shard in missing.items():
            values[index] = torch.zeros(shard.placement.slice_shape, dtype=shard.local.dtype, device=self._world.device)
            shard.placement.within(values[index]).copy_(shard.local.detach())
            self._world.all_reduce(values[index], "shard")
            if self._partition.places[index][0].zero < 3:
                self._kept[index] = (shard.version, values[index])
        return values

    def refresh(self) -> None:
        """After an optimizer step, which all ranks take together."""
        self.read(sorted(self._kept))
