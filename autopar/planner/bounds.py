"""Cheap lower bounds on a candidate's time and memory: perfect overlap, and a perfect balance within each stage."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from autopar.cost_models.hardware import Cluster
from autopar.cost_models.optimizers import OptimizerCost
from autopar.ir.mesh import Axis, Mesh
from autopar.ir.pipeline import Timetable
from autopar.planner.stages import LocalWork
from autopar.planner.unroll import Unrolling


@dataclass(frozen=True)
class Load:
    """One place along the pipeline, before any sharding."""

    forward_seconds: float
    backward_seconds: float
    waiting_seconds: float
    """For the first forward to arrive, and for the last backward to pass through the stages before it."""
    activation_bytes: float
    weight_bytes: float
    read_bytes: float
    """Of the weights as the graph reads them."""
    gradient_bytes: float
    optimizer_bytes: float

    def state_bytes(self, zero: int, shards: int, accumulating: bool) -> float:
        return (
            (self.optimizer_bytes + self.weight_bytes - self.read_bytes) / shards
            + accumulating * self.gradient_bytes / (shards if zero >= 2 else 1)
            + self.read_bytes / (shards if zero == 3 else 1)
        )

    def seconds(self, zero: int, mesh: Mesh, cluster: Cluster, micro_batches: int) -> float:
        def ring(nbytes: float, axis: Axis) -> float:
            return nbytes * (1 - 1 / mesh.size(axis)) / cluster.link(mesh, axis).bytes_per_second

        gather = ring(self.read_bytes, "shard")
        regather, summing = gather * (zero == 3), ring(2 * self.gradient_bytes / mesh.shard, "replica")
        forward = max(self.forward_seconds, regather)
        last = max(self.backward_seconds, regather + ring(self.gradient_bytes, "shard"), summing)
        backward = last if zero >= 2 else self.backward_seconds
        updating = (3 * self.gradient_bytes + 2 * self.optimizer_bytes) / cluster.device.memory_bytes_per_second
        after = updating / mesh.shard + (gather - regather) * bool(self.gradient_bytes == self.weight_bytes)
        return self.waiting_seconds + micro_batches * (forward + backward) + last - backward + after


def loads(local: LocalWork, table: Timetable) -> list[Load]:
    """Of the places that may be slowest or fullest: the first, the last, and the one with the longest path."""
    stages = local.stages(table.stages)
    seconds = np.array([each.seconds(local.elapsed) for each in stages])
    waiting = np.cumsum(seconds[: table.ranks].sum(1)) - seconds[: table.ranks].sum(1)
    working = seconds.reshape(table.turns, table.ranks, 2).sum(0)
    positions, totals = _parameter_bytes(local.unrolling, local.costs.optimizer)
    edges = np.searchsorted(positions, [*(each.forward.start for each in stages), len(local.elapsed)])
    held = np.diff(totals[edges], axis=0).reshape(table.turns, table.ranks, -1).sum(0)
    found = []
    for place in {0, table.ranks - 1, int(np.argmax(waiting + table.micro_batches * working.sum(1)))}:
        own = stages[place :: table.ranks]
        activations = int(local.activations_of(own[-1]).max())
        if (others := table.in_flight(place) - 1) > 0:
            activations += others * max(each.saved_bytes(local.held) for each in own)
        forward, backward = working[place].tolist()
        found.append(Load(forward, backward, float(waiting[place]), activations, *held[place].tolist()))
    return found


@lru_cache(maxsize=4)
def _parameter_bytes(unrolling: Unrolling, optimizer: OptimizerCost) -> tuple[np.ndarray, np.ndarray]:
    """Where forward first reads each parameter, ascending, and the running totals of `Load`'s last four fields."""
    rows = [
        (
            min(readers, default=0),
            each.nbytes,
            each.numel * (each.working_dtype or each.dtype).itemsize,
            each.trainable * each.nbytes,
            each.trainable * optimizer.state_numel(each.shape) * each.dtype.itemsize,
        )
        for each, readers in zip(unrolling.parameters, unrolling.readers, strict=True)
    ]
    table = np.array([(-1, 0, 0, 0, 0), *sorted(rows)], dtype=float)
    return table[1:, 0], np.cumsum(table[:, 1:], axis=0)
