"""Cheap lower bounds on a candidate's time and memory: perfect overlap, and a perfect balance within each stage."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from autopar.cost_models import compute
from autopar.cost_models.costs import CostModel
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.prediction import StageCost
from autopar.ir import ops
from autopar.ir.collectives import Collective
from autopar.ir.facts import Size, facts, is_tensor, shape
from autopar.ir.mesh import Axis, Mesh
from autopar.ir.op_table import is_heavy
from autopar.ir.pipeline import Timetable
from autopar.ir.program import Parameter
from autopar.ir.work import output_bytes
from autopar.passes.sharding_partition import contiguous_owners
from autopar.planner.stacks import Stack

_STEPS = 64
"""To which units' times are rounded for a quick cut."""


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
        self.unsplit: Totals | None = None
        """The same without tensor parallelism, where these totals are to stand for a larger `tp` too."""
        self._computing: dict[Hashable, float] = {}
        self._working: dict[Hashable, int] = {}
        self.saved_bytes = profile.saved_bytes(profile.lifetimes(stage.costs.accumulating).storages)

    @cached_property
    def late_bytes(self) -> Size:
        """The factors of the weights' gradients, which a zero-bubble timetable keeps for a while."""
        unrolling, counts = self.stage.profile.unrolling, Counter[Size]()
        weights = [sorted(map(str, each.shape)) for each in self.stage.program.parameters if each.shape[1:]]
        products = {
            node: count
            for node, count in zip(unrolling.nodes, unrolling.counts.tolist(), strict=True)
            if facts(node).phase == "backward"
            and is_heavy(node)
            and is_tensor(node)
            and sorted(map(str, shape(node))) in weights
        }
        for factor, count in {
            ops.storage_of(each): n for node, n in products.items() for each in node.all_input_nodes
        }.items():
            counts[output_bytes(factor)] += count
        return sum(nbytes * count for nbytes, count in counts.items())

    def working_bytes(self, costs: CostModel) -> int:
        """The most that a block holds for a while, beyond what all of them keep for backward."""
        if (key := tuple(costs.hints.values())) not in self._working:
            profile, sizes = self.stage.profile, costs.sizes
            live = profile.lifetimes(self.stage.costs.accumulating).live_bytes(sizes, "activations")[:-1]
            in_blocks = np.array([each is not None for each in profile.unrolling.blocks])[profile.unrolling.origins]
            self._working[key] = max(0, int(live[in_blocks].max(initial=0)) - sizes(self.saved_bytes))
        return self._working[key]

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

    def on(self, mesh: Mesh, measure: Callable[["Totals"], float]) -> float:
        """What `measure` would give on `mesh`. `cp` divides everything, and a larger `tp` what this one has divided."""
        own, tp = measure(self), self.stage.program.mesh.size("tp")
        if self.unsplit and mesh.size("tp") > tp:
            own -= max(0.0, measure(self.unsplit) - own) * (1 - tp / mesh.size("tp")) / (tp - 1)
        return max(0.0, own) / mesh.size("cp")

    def computing_seconds(self, phase: str, costs: CostModel, by_tokens: bool) -> float:
        """Of the kernels that grow with the tokens, or of those that only go over weights and their gradients."""
        device, sizes = costs.cluster.device, costs.timed_sizes
        if (key := (phase, by_tokens, device, *costs.hints.values())) not in self._computing:
            kernels = (
                (work, count)
                for work, count in self.kernels[phase].items()
                if by_tokens == (not costs.hints or bool(getattr(work.moved_bytes, "free_symbols", ())))
            )
            self._computing[key] = sum(count * compute.seconds(work, device, sizes) for work, count in kernels)
        return self._computing[key]

    @cached_property
    def states(self) -> tuple["State", ...]:
        """Of the parameters that are not experts, and of those that are."""
        program, block_of = self.stage.program, self.stage.profile.unrolling.block_of

        def state(parameters: list[Parameter]) -> State:
            read = [each.numel * (each.working_dtype or each.dtype).itemsize for each in parameters]
            trained = [each for each in parameters if each.trainable]
            return State(
                sum(each.nbytes for each in parameters),
                sum(read),
                sum(each.nbytes for each in trained),
                sum(self.stage.costs.optimizer.state_numel(each.shape) * each.dtype.itemsize for each in trained),
                max((nbytes for each, nbytes in zip(parameters, read, strict=True) if block_of(each.name)), default=0),
            )

        return tuple(
            state([each for index, each in enumerate(program.parameters) if (index in program.experts) == is_expert])
            for is_expert in (False, True)
        )

    def seconds(self, phase: str, costs: CostModel, mesh: Mesh) -> float:
        """Backward's collectives may hide behind its products."""
        kernels, calls, cluster, cp = self.kernels[phase], self.collectives[phase], costs.cluster, mesh.size("cp")
        program, sizes = replace(self.stage.program, mesh=mesh), costs.timed_sizes
        calls = Counter({replace(call, nbytes=sizes(call.nbytes) // cp): count for call, count in calls.items()})
        for work, count in kernels.items():
            if work.is_attention and cp > 1:
                # About half of what attention reads and writes has to travel, by either method.
                calls[
                    Collective(
                        "all_to_all",
                        "cp",
                        sizes(work.moved_bytes) * self.stage.program.mesh.size("tp") // (2 * mesh.size("team")),
                    )
                ] += count
        calls = Counter({call: count for call, count in calls.items() if mesh.size(call.axis) > 1})
        computing = self.on(
            mesh,
            lambda own: own.computing_seconds(phase, costs, True) + cp * own.computing_seconds(phase, costs, False),
        )
        talking = sum(count * costs.collective_seconds(call, program) for call, count in calls.items())
        starved = costs.starved_seconds(computing + talking, kernels.total(), calls.total())
        hidden = min(talking * (1 - cluster.stolen_share), computing / 2) if phase == "backward" else 0.0
        return (computing + starved) * (1 + cluster.straggling) + talking - hidden


class State(NamedTuple):
    """The bytes of some parameters before any sharding."""

    weights: float
    read: float
    """Of the weights as the graph reads them."""
    gradients: float
    optimizer: float
    largest: float
    """Of one weight of a block as it is read. It travels whole, and so does its gradient."""

    def divided(self, ways: float, tensors_too: bool = False) -> "State":
        return State(*(each / ways for each in self[:4]), self.largest / (ways if tensors_too else 1))  # type: ignore[call-arg]

    def held_bytes(self, zero: int, shards: int, accumulating: bool) -> float:
        return (
            (self.optimizer + self.weights - self.read) / shards
            + accumulating * self.gradients / (shards if zero >= 2 else 1)
            + (self.read / shards + 2 * self.largest if zero == 3 and shards > 1 else self.read)
            + (zero >= 2 and shards > 1 and self.gradients > 0) * 2 * self.largest
        )


@dataclass(frozen=True)
class Load:
    """The first place along a pipeline."""

    forward_seconds: float
    backward_seconds: float
    waiting_seconds: float
    """For the first forward to pass through the other stages, and the last backward."""
    activation_bytes: float
    working_bytes: float
    late_bytes: float
    dense: State
    experts: State
    """This rank's share of them under `ep`."""

    def state_bytes(self, zero: int, mesh: Mesh, accumulating: bool) -> float:
        return self.dense.held_bytes(zero, mesh.size("shard") if zero else 1, accumulating) + self.experts.held_bytes(
            zero, mesh.size("expert_shard"), accumulating
        )

    def seconds(self, zero: int, mesh: Mesh, cluster: Cluster, micro_batches: int) -> float:
        gather = reducing = summing = updating = exchanging = 0.0
        shares: tuple[tuple[State, Axis], ...] = ((self.dense, "shard"), (self.experts, "expert_shard"))
        for state, axis in (each for each in shares if each[0].weights):
            shards, per_byte = mesh.size(axis), _ring_seconds(mesh, cluster, axis)
            gather += state.read * per_byte * (zero == 3)
            exchanging += state.read * per_byte * (0 < zero < 3 and state.gradients == state.weights)
            reducing += state.gradients * per_byte
            summing += 2 * state.gradients / shards * _ring_seconds(mesh, cluster, "replica")
            updating += (3 * state.gradients + 2 * state.optimizer) / shards / cluster.device.memory_bytes_per_second
        stolen = cluster.stolen_share
        forward = max(self.forward_seconds + stolen * gather, gather)
        every = max(self.backward_seconds + stolen * (gather + reducing), gather + reducing)
        last = max(every + stolen * summing, summing)
        earlier = (micro_batches - 1) * (every if zero >= 2 else self.backward_seconds)
        return self.waiting_seconds + micro_batches * forward + earlier + last + updating + exchanging


def _ring_seconds(mesh: Mesh, cluster: Cluster, axis: Axis) -> float:
    """Per byte that is gathered."""
    return (1 - 1 / mesh.size(axis)) / cluster.link(mesh, axis).bytes_per_second


def whole_load(totals: Totals, costs: CostModel, mesh: Mesh) -> Load:
    """Without a pipeline. `totals` are of the whole model, with no more `tp` and `cp` than `mesh` and no less `ep`."""

    def state(kind: int) -> State:
        parts = (totals.on(mesh, lambda own, i=i: own.states[kind][i]) for i in range(len(State._fields)))  # type: ignore[misc]
        return State(*(each * mesh.size("cp") for each in parts))

    dense, fewest = state(0), state(1)
    experts = fewest.divided(mesh.size("ep") / totals.stage.program.mesh.size("ep"), tensors_too=True)
    # Further experts bring no more rows, but their weights are read and their gradients written.
    reading, writing = ((experts[i] - fewest[i]) / costs.cluster.device.memory_bytes_per_second for i in (1, 2))
    return Load(
        totals.seconds("forward", costs, mesh) + reading,
        totals.seconds("backward", costs, mesh) + reading + 3 * writing,
        0.0,
        totals.on(mesh, lambda own: costs.sizes(own.saved_bytes)),
        totals.on(mesh, lambda own: own.working_bytes(costs)),
        totals.on(mesh, lambda own: costs.sizes(own.late_bytes)),
        dense,
        experts,
    )


@lru_cache(maxsize=1024)
def _busiest_share(loads: tuple[int, ...], ranks: int, stages: int) -> float:
    totals = [0] * ranks
    for load, stage in zip(
        loads, contiguous_owners([1 + each * _STEPS // max(loads) for each in loads], stages), strict=True
    ):
        totals[stage % ranks] += load
    return max(totals) / sum(totals)


def staged_load(whole: Load, table: Timetable, loads: tuple[int, ...]) -> Load:
    """`loads` are those of the model's units. Where they do not divide, some rank has more than its share."""
    if table.stages == 1:
        return whole
    share = _busiest_share(loads, table.ranks, table.stages) if table.stages <= len(loads) else 1 / table.ranks
    # With the weights' gradients put off, the pipeline drains in a third of the time.
    filling = (whole.forward_seconds + whole.backward_seconds) / (3 if table.kind == "zero_bubble" else 1)
    late_bytes = whole.late_bytes * (waiting + 1) if (waiting := table.put_off(table.ranks - 1)) else 0.0
    return Load(
        whole.forward_seconds * share,
        whole.backward_seconds * share,
        filling * (1 - share) / table.virtual_stages,
        max(whole.activation_bytes * table.in_flight(0), whole.activation_bytes + late_bytes) / table.stages,
        whole.working_bytes,
        0.0,
        whole.dense.divided(table.ranks),
        whole.experts.divided(table.ranks),
    )
