"""Sharded weights for eager code in which each replica goes its own way, as in decoding.

Ranks meet in rounds. In each, they tell one another which bucket they lack, and gather all that are asked for. One
that has finished keeps attending until all have.
"""

from collections import OrderedDict
from typing import Any

import torch

from autopar.runtime.comm.messages import share
from autopar.runtime.execute.executable import Session

_KEPT_BUCKETS = 2
_BUSY = -1


class WeightService:
    def __init__(self, session: Session) -> None:
        assert session.complete
        self._weights, self._buckets = session.gradients.weights, session.complete.schedule.weights
        self._world = self._weights.world
        partition = self._weights.partition
        self._slots = {
            slot.parameter: (index, slot)
            for index, bucket in enumerate(self._buckets)
            if partition.zero(bucket) == 3
            for slot in bucket.slots
        }
        self._has_rounds = any(each.zero == 3 for each in partition.segments)
        self._gathered: OrderedDict[int, torch.Tensor] = OrderedDict()

    def slice_of(self, parameter: int) -> torch.Tensor:
        """This tensor-parallel rank's part of a weight, in the dtype that graphs read."""
        world, placement = self._world, self._weights.ownership[parameter]
        index, slot = self._slots.get(parameter, (_BUSY, None))
        is_missing = slot is not None and index not in self._gathered
        # The ranks of one replica wait for each other, so all must attend the same rounds, whatever they have kept.
        if is_missing or (self._has_rounds and world.mesh.size("tp") * world.mesh.size("pp") > 1):
            self._round(frozenset({index if is_missing else _BUSY}))
        found: Any = None
        if slot is not None:
            self._gathered.move_to_end(index)
            found = self._gathered[index][slot.start : slot.stop].view(placement.slice_shape)
        elif placement.is_here:
            segment = self._weights.partition.places[parameter][0]
            found = self._weights.read(parameter).detach().to(world.device, copy=bool(segment.offload))
            self._weights.release(segment)
        return share(world, placement.holders[0], {"weight": found})["weight"] if world.mesh.size("pp") > 1 else found

    def serve_the_others(self) -> None:
        self._gathered.clear()
        while self._has_rounds and self._round(frozenset()):
            pass

    def _round(self, wanted: frozenset[int]) -> bool:
        """Whether any rank is still at work."""
        world = self._world
        asked = world.union("in generate", wanted, axis="shard")
        for index in sorted(asked - {_BUSY}):
            while index in wanted and len(self._gathered) >= _KEPT_BUCKETS:
                self._gathered.popitem(last=False)
            bucket = self._buckets[index]
            segment = self._weights.partition.places[bucket.slots[0].parameter][0]
            stored = self._weights.stored(bucket).to(world.device, copy=bool(segment.offload))
            self._weights.release(segment)
            flat = self._weights.start_gather(bucket, stored, "shard").wait(world)
            if index in wanted:
                self._gathered[index] = flat
        return bool(asked)
