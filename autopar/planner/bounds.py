"""Cheap lower bounds on a candidate's time and memory: perfect overlap, and a perfect balance within each stage."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from autopar.cost_models import compute
from autopar.cost_models.costs import CostModel
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.prediction import StageCost
from autopar.cost_models.sizes import Sizes
from autopar.ir import ops
from autopar.ir.collectives import Collective
from autopar.ir.facts import facts
from autopar.ir.mesh import Axis, Mesh
from autopar.ir.op_table import is_heavy
from autopar.ir.pipeline import Timetable
from autopar.passes.sharding_partition import contiguous_owners
from autopar.planner.stacks import Stack


class Totals:
    """What a stage's local work adds up to, in terms of the symbolic sizes."""

    def __init__(self, stage: StageCost) -> None:
        self.stage, profile = stage, stage.profile
        self.kernels: dict[str, Counter[compute.Work]] = {"forward": Counter(), "backward": Counter()}
        self.collectives: dict[str, Counter[Collective]] = {"forward": Counter(), "backward": Counter()}
        """Those that split the graph."""
        for position, (node, count) in enumerate(
            zip(profile.unrolling.nodes, profile.unrolling.counts.tolist(), strict=True)
        ):
            phase, call = facts(node).phase, stage.calls.get(position)
            if call and node.target not in ops.BUCKET_STARTS:
                self.collectives[phase][call] += count
            elif stage.kernel_seconds[position] and node.target is not ops.gradient:
                self.kernels[phase][stage.costs.work(node)] += count
        self.saved_bytes = profile.saved_bytes(profile.lifetimes(stage.costs.accumulating).storages)

    def working_bytes(self, sizes: Sizes) -> int:
        """The most that a block holds for a while, beyond what all of them keep for backward."""
        profile = self.stage.profile
        live = profile.lifetimes(self.stage.costs.accumulating).live_bytes(sizes, "activations")[:-1]
        in_blocks = np.array([each is not None for each in profile.unrolling.blocks])[profile.unrolling.origins]
        return max(0, int(live[in_blocks].max(initial=0)) - sizes(self.saved_bytes))

    def unit_loads(self, stacks: Sequence[Stack]) -> tuple[int, ...]:
        """The nanoseconds of what a pipeline never cuts: all before the blocks, each block, and all after them."""
        before, after, seen = 0.0, 0.0, dict[str, float]()
        unrolling = self.stage.profile.unrolling
        for node, block, seconds in zip(unrolling.nodes, unrolling.blocks, self.stage.kernel_seconds, strict=True):
            if block:
                seen[block.module] = seen.get(block.module, 0.0) + seconds
            elif facts(node).phase == "forward":
                before, after = (before, after + seconds) if seen else (before + seconds, after)
            else:
                # The head has most of this, and comes first.
                after += seconds * is_heavy(node)
        blocks = (seen.get(each.block(each.stand_in(index)), 0.0) for each in stacks for index in range(each.depth))
        return tuple(1 + round(1e9 * each) for each in (before, *blocks, after))

    def seconds(self, phase: str, costs: CostModel, mesh: Mesh) -> float:
        """Backward's collectives may hide behind the products that make the weights' gradients."""
        device, kernels, calls = costs.cluster.device, self.kernels[phase], self.collectives[phase]
        program = replace(self.stage.program, mesh=mesh)
        computing = sum(count * compute.seconds(work, device, costs.timed_sizes) for work, count in kernels.items())
        talking = sum(count * costs.collective_seconds(call, program) for call, count in calls.items())
        starved = costs.starved_seconds(computing + talking, kernels.total(), calls.total())
        hidden = min(talking * (1 - device.stolen_share), computing / 2) if phase == "backward" else 0.0
        return (computing + starved) * (1 + costs.cluster.straggling) + talking - hidden


@dataclass(frozen=True)
class Load:
    """The first place along a pipeline, before any sharding."""

    forward_seconds: float
    backward_seconds: float
    waiting_seconds: float
    """For the first forward to pass through the other stages, and the last backward."""
    activation_bytes: float
    working_bytes: float
    largest_numel: int
    """Of a block's weights, which travel whole."""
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
            + (zero == 3 and shards > 1) * 2 * self.largest_numel
        )

    def seconds(self, zero: int, mesh: Mesh, cluster: Cluster, micro_batches: int) -> float:
        def ring(nbytes: float, axis: Axis) -> float:
            return nbytes * (1 - 1 / mesh.size(axis)) / cluster.link(mesh, axis).bytes_per_second

        shards, gather = mesh.size("shard"), ring(self.read_bytes, "shard")
        regather, summing = gather if zero == 3 else 0.0, ring(2 * self.gradient_bytes / shards, "replica")
        stolen, reducing = cluster.device.stolen_share, regather + ring(self.gradient_bytes, "shard")
        forward = max(self.forward_seconds + stolen * regather, regather)
        last = max(self.backward_seconds + stolen * (reducing + summing), reducing, summing)
        backward = last if zero >= 2 else self.backward_seconds
        updating = (3 * self.gradient_bytes + 2 * self.optimizer_bytes) / cluster.device.memory_bytes_per_second
        exchanging = gather - regather if self.gradient_bytes == self.weight_bytes else 0.0
        return (
            self.waiting_seconds
            + micro_batches * (forward + backward)
            + last
            - backward
            + updating / shards
            + exchanging
        )


def whole_load(totals: Totals, costs: CostModel) -> Load:
    """Without a pipeline. `totals` are of the whole model on one replica."""
    parameters, mesh = totals.stage.program.parameters, totals.stage.program.mesh
    trained = [each for each in parameters if each.trainable]
    return Load(
        totals.seconds("forward", costs, mesh),
        totals.seconds("backward", costs, mesh),
        0.0,
        costs.sizes(totals.saved_bytes),
        totals.working_bytes(costs.sizes),
        max((each.numel for each in parameters if totals.stage.profile.unrolling.block_of(each.name)), default=0),
        sum(each.nbytes for each in parameters),
        sum(each.numel * (each.working_dtype or each.dtype).itemsize for each in parameters),
        sum(each.nbytes for each in trained),
        sum(costs.optimizer.state_numel(each.shape) * each.dtype.itemsize for each in trained),
    )


@lru_cache(maxsize=1024)
def _busiest_share(loads: tuple[int, ...], ranks: int, stages: int) -> float:
    totals = [0] * ranks
    for load, stage in zip(loads, contiguous_owners(loads, stages), strict=True):
        totals[stage % ranks] += load
    return max(totals) / sum(totals)


def staged_load(whole: Load, table: Timetable, loads: tuple[int, ...]) -> Load:
    """`loads` are those of the model's units. Where they do not divide, some rank has more than its share."""
    if table.stages == 1:
        return whole
    share = _busiest_share(loads, table.ranks, table.stages) if table.stages <= len(loads) else 1 / table.ranks
    one_pass = whole.forward_seconds + whole.backward_seconds
    return Load(
        whole.forward_seconds * share,
        whole.backward_seconds * share,
        one_pass * (1 - share) / table.virtual_stages,
        whole.activation_bytes * table.in_flight(0) / table.stages,
        whole.working_bytes,
        whole.largest_numel,
        *(
            each / table.ranks
            for each in (whole.weight_bytes, whole.read_bytes, whole.gradient_bytes, whole.optimizer_bytes)
        ),
    )
