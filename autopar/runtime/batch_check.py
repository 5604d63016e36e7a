"""Notice when ranks that work on one batch together were given different ones."""

import zlib
from collections.abc import Sequence

import torch

from autopar.errors import OutOfStepError
from autopar.ir.mesh import Axis
from autopar.runtime.world import World

_CHECKED_CALLS = 8


class BatchCheck:
    def __init__(self, world: World, axis: Axis) -> None:
        self._world, self._axis, self._calls = world, axis, 0

    def __call__(self, batch: Sequence[torch.Tensor], fingerprint: int, number: int = 0) -> int:
        """Returns the largest `number` of the group, which travels for free."""
        code = zlib.crc32(repr([each.shape for each in batch]).encode(), fingerprint)
        # Reading a batch from a GPU stalls it, and a wrong sampler shows at once, so most calls skip the values.
        if self._calls < _CHECKED_CALLS or self._calls % _CHECKED_CALLS**2 == 0:
            for each in batch:
                code = zlib.crc32(each.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy(), code)
        self._calls += 1
        highest, lowest, number = self._world.roll_call("in forward", self._axis, numbers=(code, -code, number))
        if highest != -lowest:
            kind = "tensor-parallel" if self._axis == "tp" else "pipeline"
            raise OutOfStepError(
                f"The {kind} ranks {list(self._world.peers(self._axis))} were given different batches or settings. "
                "They work on one batch together: shard the data by model.dp_rank and model.dp_size, not by rank."
            )
        return number
