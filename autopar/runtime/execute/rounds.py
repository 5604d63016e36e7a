"""Stage 3 for ranks that cannot say beforehand which weights they will need, and when.

The ranks of a shard group meet in rounds. In each they tell one another what they lack and start all the gathers that
were asked for. A reduction starts in the first round in which no rank holds it up. A rank that has finished keeps
attending until all have. Since all start the same collectives in the same order, any of them may then wait for one.
"""

from collections.abc import Collection

import torch

from autopar.ir.sharding import Schedule
from autopar.runtime.comm.transport import Transfer
from autopar.runtime.state.weights import Weights

_BUSY, _HOLD, _FIRST_MASTER = -1, -2, -3
"""What a rank may say besides the numbers of buckets. Masters count down, and experts follow the buckets."""


class Rounds:
    def __init__(self, weights: Weights, schedule: Schedule, activity: str) -> None:
        self._weights, self._world, self._schedule, self._activity = weights, weights.world, schedule, activity

    def gather(self, buckets: Collection[int]) -> dict[int, Transfer]:
        return self._round({*buckets, _BUSY, _HOLD})[1]

    def master(self, parameter: int) -> torch.Tensor:
        """The fp32 values of a weight that has a working copy."""
        if self._weights.partition.places[parameter][0].zero < 3:
            return self._weights.masters.read([parameter])[parameter]
        return self._round({wish := _FIRST_MASTER - parameter, _BUSY, _HOLD})[1][wish].result

    def all_experts(self, parameter: int) -> torch.Tensor:
        """A weight that is split along `ep`, with the other groups' experts."""
        return self._round({wish := len(self._schedule.weights) + parameter, _BUSY, _HOLD})[1][wish].result

    def await_turn(self) -> None:
        """Returns when all ranks are about to start the schedule's next reduction."""
        while _HOLD in self._round({_BUSY})[0]:
            pass

    def serve_the_others(self) -> None:
        while self._round(set())[0]:
            pass

    def _round(self, own: set[int]) -> tuple[frozenset[int], dict[int, Transfer]]:
        """What all have said, and the transfers that this rank asked for."""
        said = self._world.union(self._activity, frozenset(own), axis="shard")
        started = {wish: self._start(wish) for wish in sorted(said - {_BUSY, _HOLD})}
        for wish in started.keys() - own:
            started.pop(wish).wait(self._world)
        return said, started

    def _start(self, wish: int) -> Transfer:
        weights = self._weights
        if wish < 0:
            return Transfer([], weights.masters.read([_FIRST_MASTER - wish])[_FIRST_MASTER - wish])
        if (parameter := wish - len(self._schedule.weights)) >= 0:
            return Transfer(
                [], weights.ownership[parameter].gather_along(("shard",), weights.owned(parameter).detach())
            )
        bucket = self._schedule.weights[wish]
        segment = weights.partition.places[bucket.slots[0].parameter][0]
        stored = weights.stored(bucket).to(self._world.device, copy=bool(segment.offload))
        weights.release(segment)
        return weights.start_gather(bucket, stored, "shard")
