"""Bring weights to eager code: each bucket one step ahead of its use, and only a few at a time."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from autopar.ir.sharding import Schedule
from autopar.runtime.comm.messages import share
from autopar.runtime.comm.transport import Transfer
from autopar.runtime.execute.rounds import Rounds
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.runtime.state.weights import Weights

_KEPT_BUCKETS = 3
"""The one in use, the one before it and the one on its way."""


class Supply:
    def __init__(self, weights: Weights, schedule: Schedule, expected: Sequence[int], activity: str) -> None:
        """`expected` is a guess at the order in which buckets will be needed."""
        self.weights, self._world, self._schedule = weights, weights.world, schedule
        self.rounds = Rounds(weights, schedule, activity) if schedule.forward or weights.program.experts else None
        self._slots = {
            slot.parameter: (index, slot) for index in schedule.forward for slot in schedule.weights[index].slots
        }
        self._following = dict(pairwise(each for each in expected if schedule.weights[each].ep == 1))
        self.used: dict[int, None] = {}
        """The buckets so far, in the order of their first use."""
        self._gathered: OrderedDict[int, tuple[Transfer, dict[int, int]]] = OrderedDict()
        """Each with the versions that its parameters had."""

    def _version(self, index: int) -> int:
        parameter = self.weights.parameters[index]
        return parameter.shard.version if isinstance(parameter, ShardedTensor) else 0

    def slice_of(self, parameter: int) -> torch.Tensor:
        """This tensor-parallel rank's part of a weight, in the dtype that graphs read."""
        world, placement = self._world, self.weights.ownership[parameter]
        found: Any = None
        if self.rounds and placement.ep > 1 and placement.is_here:
            found = self.rounds.all_experts(parameter)
        elif parameter in self._slots:
            index, slot = self._slots[parameter]
            found = self._bucket(index, parameter)[slot.start : slot.stop].view(placement.slice_shape)
        else:
            self._gather([])
            if placement.is_here:
                segment = self.weights.partition.places[parameter][0]
                found = self.weights.read(parameter).detach().to(world.device, copy=bool(segment.offload))
                self.weights.release(segment)
        return share(world, placement.holders[0], {"weight": found})["weight"] if world.mesh.size("pp") > 1 else found

    def master(self, parameter: int) -> torch.Tensor:
        return self.rounds.master(parameter) if self.rounds else self.weights.masters.read([parameter])[parameter]

    def _bucket(self, index: int, parameter: int) -> torch.Tensor:
        if index in self._gathered and self._gathered[index][1][parameter] != self._version(parameter):
            self._arrived(self._gathered.pop(index)[0])
        ahead = self._following.get(index) if index not in self.used else None
        self.used[index] = None
        if index in self._gathered:
            self._gathered.move_to_end(index)
        wanted = [index] if ahead is None or ahead in self.used else [index, ahead]
        self._gather([each for each in wanted if each not in self._gathered])
        return self._arrived(self._gathered[index][0])

    def _gather(self, buckets: list[int]) -> None:
        # The ranks of one replica wait for each other, so all must attend the same rounds, whatever they have kept.
        if self.rounds and (buckets or self._world.mesh.size("tp") * self._world.mesh.size("pp") > 1):
            while len(self._gathered) + len(buckets) > _KEPT_BUCKETS:
                self._arrived(self._gathered.popitem(last=False)[1][0])
            for index, transfer in self.rounds.gather(buckets).items():
                parameters = self._schedule.weights[index].parameters
                self._gathered[index] = (transfer, {each: self._version(each) for each in parameters})

    def _arrived(self, transfer: Transfer) -> torch.Tensor:
        if transfer.works:
            transfer.wait(self._world)
            transfer.works = ()
        return transfer.result

    def close(self) -> None:
        while self._gathered:
            self._arrived(self._gathered.popitem()[1][0])
        if self.rounds:
            self.rounds.serve_the_others()
