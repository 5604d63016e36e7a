"""Price a strategy at full depth with the passes' own decisions and cost model, without building its graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from torch import fx

from autopar.cost_models.communication import scratch_bytes
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.model_state import ModelState, model_state
from autopar.cost_models.optimizers import optimizer_cost
from autopar.cost_models.prediction import CostModel
from autopar.cost_models.timeline import Timeline, simulate
from autopar.errors import StrategyError
from autopar.ir.collectives import gather_of, reduction_of
from autopar.ir.facts import Phase
from autopar.ir.mesh import Mesh
from autopar.ir.program import Program
from autopar.ir.sharding import Partition, Schedule
from autopar.passes.bucket_communication import choose_size
from autopar.passes.bucket_communication.placement import Action, Timing, exchanged_buckets, schedule_for
from autopar.passes.context import Context, budget_bytes
from autopar.passes.order import PASSES
from autopar.passes.recompute.rewrite import recomputing
from autopar.passes.sharding_partition import choose_partition
from autopar.planner.degrees import mesh_of
from autopar.planner.execution_profile import EMITTED, ExecutionProfile, FusingCosts
from autopar.planner.unroll import Unrolling
from autopar.planner.workload import GivenTrace, Workload
from autopar.strategy import Strategy, compute_dtype

Source = TypeVar("Source", bound=Workload | GivenTrace)
_ALL_RANKS_UP_TO = 16


@dataclass(frozen=True)
class Estimate:
    strategy: Strategy
    cluster: Cluster
    step_seconds: float
    compute_seconds: float
    memory_bytes: Mapping[str, int]
    """The heaviest rank's, at its peak, by kind."""
    samples: int
    """Per micro-batch."""
    tokens: int
    """Per step, on all ranks."""
    flops: float
    """Of one rank's step, without recomputation."""
    detail: "Detail" = field(repr=False, compare=False)

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory_bytes.values())

    @property
    def budget_bytes(self) -> int:
        return budget_bytes(self.strategy, self.cluster)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.budget_bytes

    @property
    def utilisation(self) -> float:
        """The share of the device's sustained matrix rate that the model's own products use."""
        first = max(self.detail.timing.program.parameters, key=lambda each: each.numel)
        return self.flops / self.step_seconds / self.cluster.device.flops(first.working_dtype or first.dtype)


class UnrolledTiming(Timing):
    """What the bucket pass asks of a trace, answered from an unrolling."""

    def __init__(self, program: Program, unrolling: Unrolling, seconds: np.ndarray) -> None:
        assert program.partition
        self.program, self.partition = program, program.partition
        self.needed, self.released, self.finished = unrolling.needed, unrolling.released, unrolling.finished
        self.span = {"forward": range(unrolling.forward_stop), "backward": range(unrolling.forward_stop, len(seconds))}
        self.trains = True
        self.elapsed = [0.0, *np.cumsum(seconds).tolist()]


@dataclass(frozen=True)
class Detail:
    """What formulas and reports are drawn from."""

    unrolling: Unrolling
    timing: UnrolledTiming
    schedule: Schedule
    costs: CostModel
    memory_bytes: dict[str, np.ndarray]
    """By kind, per position of one micro-batch, and then during the optimizer step."""

    @cached_property
    def peak_position(self) -> int:
        return int(np.argmax(sum(self.memory_bytes.values())))


class Estimator(Generic[Source]):
    """Keeps what strategies have in common, since a search prices hundreds of them."""

    def __init__(self, workload: Source, cluster: Cluster, profile: ExecutionProfile = EMITTED) -> None:
        self.workload, self.cluster, self._profile = workload, cluster, profile
        self._programs: dict[Any, Program] = {}
        self._unrollings: dict[Any, Unrolling] = {}
        self._locals: dict[Any, tuple[CostModel, np.ndarray, np.ndarray, np.ndarray, float]] = {}
        self._partitions: dict[Any, tuple[Partition, dict[int, ModelState]]] = {}
        self._sizes: dict[Any, int] = {}
        self._schedules: dict[Any, Schedule] = {}

    def on(self, cluster: Cluster) -> "Estimator[Source]":
        """For more or fewer of the same devices. The local programs do not depend on how many there are."""
        return self.sibling(self.workload, cluster, self._profile)

    def sibling(self, workload: Source, cluster: Cluster, profile: ExecutionProfile) -> "Estimator[Source]":
        """For the same trace at other sizes or depths. What the passes made of it is shared."""
        other = Estimator(workload, cluster, profile)
        other._programs, other._unrollings = self._programs, self._unrollings
        return other

    def costs(self, strategy: Strategy, program: Program) -> CostModel:
        kind = FusingCosts if self._profile.fuses_pointwise else CostModel
        return kind(self.cluster, self._profile.optimizer(optimizer_cost(strategy.optimizer)), program.hints)

    def unrolling(self, strategy: Strategy, samples: int) -> tuple[Unrolling, Program]:
        """One rank's work under the strategy's local fields, and the trace with its sizes."""
        overrides = {key: {k: v for k, v in each.items() if k != "zero"} for key, each in strategy.overrides.items()}
        overrides = {key: each for key, each in overrides.items() if each}
        # An override names blocks by their number, and first use is an order of all the parameters.
        traced = self.workload.at(samples, compute_dtype(strategy), bool(overrides) or strategy.partition == "use")
        local = Strategy(
            tp=strategy.tp,
            zero=0,
            sequence_parallel=strategy.sequence_parallel,
            recompute=strategy.recompute,
            precision=strategy.precision,
            overrides=overrides,
        )
        key: tuple[Any, ...] = (traced.program.graph, local.tp, repr(overrides))
        program = replace(traced.program, mesh=Mesh(tp=local.tp))
        context = Context(local, self.costs(local, program))
        for name, run in PASSES.items():
            if name == "bucket_communication":
                break
            key += (name, getattr(local, name, None))
            if key not in self._programs:
                self._programs[key] = run(program, context)
            program = self._programs[key]
        key += (self._profile.recomputed, *traced.stacks)
        if key not in self._unrollings:
            if self._profile.recomputed:
                program = recomputing(program, self._profile.recomputed(program))
            self._unrollings[key] = Unrolling(program, traced, self.cluster.backend)
        return self._unrollings[key], traced.program

    def local(
        self, strategy: Strategy, samples: int
    ) -> tuple[Unrolling, CostModel, np.ndarray, np.ndarray, np.ndarray, float]:
        """Per position: compute seconds, tensor-parallel seconds and activation bytes; and the FLOPs."""
        unrolling, program = self.unrolling(strategy, samples)
        if (key := (unrolling, samples, strategy.optimizer)) not in self._locals:
            costs = self.costs(strategy, program)
            self._locals[key] = (
                costs,
                *unrolling.seconds(costs),
                unrolling.activation_bytes(costs),
                unrolling.flops(costs),
            )
        return unrolling, *self._locals[key]

    def sharded(
        self, strategy: Strategy, unrolling: Unrolling, costs: CostModel
    ) -> tuple[Program, dict[int, ModelState]]:
        """A program that has all the parameters and no nodes, and the model state of the ranks that may be heaviest."""
        graph = unrolling.program.graph if strategy.partition == "use" else fx.Graph()
        program = Program(graph, unrolling.parameters, mesh=mesh_of(strategy), splits=unrolling.splits)
        key = self._placement_key(strategy)
        if key not in self._partitions:
            partition = choose_partition(program, Context(strategy, costs))
            placed = replace(program, partition=partition)
            self._partitions[key] = (
                partition,
                {each: model_state(placed, costs.optimizer, each) for each in _suspects(placed)},
            )
        return replace(program, partition=self._partitions[key][0]), self._partitions[key][1]

    @staticmethod
    def _placement_key(strategy: Strategy) -> str:
        return repr(replace(strategy, recompute="none", micro_batches=1, sequence_parallel=False, memory_budget=None))

    def estimate(self, strategy: Strategy, replica_batch: int) -> Estimate:
        """`strategy` has no `"auto"` left but in `partition` and `bucket_mb`, which the estimate's strategy pins."""
        rounds = strategy.micro_batches
        if rounds > replica_batch:
            raise StrategyError(
                f"micro_batches={rounds} is more than the {replica_batch} samples of a replica. Use fewer."
            )
        samples = -(-replica_batch // rounds)
        unrolling, costs, computing, waiting, activations, flops = self.local(strategy, samples)
        program, states = self.sharded(strategy, unrolling, costs)
        timing = UnrolledTiming(program, unrolling, computing + waiting)
        if (key := self._placement_key(strategy)) not in self._sizes:
            self._sizes[key] = choose_size(program, timing, Context(strategy, costs))
        if (order := (key, unrolling)) not in self._schedules:
            self._schedules[order] = self._profile.retyped(schedule_for(program, timing, self._sizes[key]))
        schedule = self._schedules[order]
        actions = [*timing.forward(schedule), *timing.backward(schedule)]
        if self._profile.flat_gradients:
            actions = [replace(each, position=len(computing)) for each in actions]

        # Until the last micro-batch, `train_step` puts off the reductions of stages 0 and 1.
        early = [
            each
            for each in actions
            if each.verb.startswith("gather") or timing.partition.stage(schedule.gradients[each.bucket]) > 1
        ]
        last = self._timeline(timing, schedule, actions, costs)
        others = last if len(early) == len(actions) or rounds == 1 else self._timeline(timing, schedule, early, costs)
        heaviest = max(states.values(), key=lambda each: each.gradient_bytes)
        updating = costs.optimizer_seconds(heaviest)
        exchanged = (gather_of(schedule.weights[each]) for each in exchanged_buckets(program, schedule))
        exchanging = sum(costs.collective_seconds(call, program) for call in exchanged)
        # Micro-batches differ in size by one sample where they do not divide the batch.
        seconds = last.seconds + others.seconds * (replica_batch / samples - 1) + updating + exchanging

        profiles = (
            _memory(timing, schedule, actions, activations, costs, index, state, rounds > 1)
            for index, state in states.items()
        )
        if self._profile.flat_gradients:
            flat = np.full(len(activations) + 1, sum(each.nbytes for each in schedule.gradients))
            profiles = (each | {"gradients": flat} for each in profiles)
        detail = Detail(unrolling, timing, schedule, costs, max(profiles, key=lambda each: sum(each.values()).max()))  # type: ignore[union-attr]
        pinned = replace(strategy, partition=timing.partition.kind, bucket_mb=schedule.bucket_bytes / 2**20)
        return Estimate(
            pinned,
            self.cluster,
            seconds,
            float(computing.sum()) * replica_batch / samples + updating,
            {kind: int(each[detail.peak_position]) for kind, each in detail.memory_bytes.items()},
            samples,
            replica_batch * program.mesh.size("dp") * self.workload.tokens_per_sample,
            flops * replica_batch / samples,
            detail,
        )

    def _timeline(self, timing: Timing, schedule: Schedule, actions: list[Action], costs: CostModel) -> Timeline:
        return simulate(timing.events(schedule, actions, costs), self.cluster.backend)


def _suspects(program: Program) -> list[int]:
    """The ranks of a shard group among which the heaviest is: all of a small one, else those that own the most."""
    assert program.partition
    ranks = program.mesh.shard
    if ranks <= _ALL_RANKS_UP_TO and program.partition.kind != "even":
        return list(range(ranks))
    owned = [0] * ranks
    for bucket in (each.bucket for each in program.partition.segments if each.stage and each.bucket.owner is not None):
        owned[bucket.owner or 0] += bucket.nbytes
    return sorted({0, owned.index(max(owned)), *([ranks - 1] if any(owned) else [])})


def _memory(
    timing: Timing,
    schedule: Schedule,
    actions: list[Action],
    activations: np.ndarray,
    costs: CostModel,
    index: int,
    state: ModelState,
    accumulating: bool,
) -> dict[str, np.ndarray]:
    """Add the buckets of the rank at `index` of its shard group to the activations."""
    mesh, end = timing.program.mesh, len(activations)
    rank = index * mesh.tp
    changes = {kind: np.zeros(end + 2, dtype=np.int64) for kind in ("gradients", "communication")}

    def hold(kind: str, nbytes: Any, first: int, last: int) -> None:
        changes[kind][min(first, end - 1)] += nbytes
        changes[kind][last + 1] -= nbytes

    started: dict[tuple[str, int], int] = {}
    for action in actions:
        position = min(action.position, end - 1)
        if action.verb in ("gather", "reduce"):
            started[action.verb, action.bucket] = position
        elif action.verb == "gathered" and (bucket := schedule.weights[action.bucket]).owner != index:
            start = started["gather", action.bucket]
            phase: Phase = "forward" if start in timing.span["forward"] else "backward"
            uses = (timing.last_use(phase, each) for each in bucket.parameters)
            hold("communication", bucket.nbytes, start, min(max(position, *uses), end - 1))
        elif action.verb == "reduced":
            bucket, start = schedule.gradients[action.bucket], started["reduce", action.bucket]
            hold(
                "communication", scratch_bytes(reduction_of(bucket), mesh, rank, costs.cluster.backend), start, position
            )
            if bucket.owner != index:
                is_deferred = accumulating and timing.partition.stage(bucket) == 1
                hold("gradients", bucket.nbytes, 0 if is_deferred else timing.opened(bucket), position)
    for number, bucket in enumerate(schedule.gradients):
        kept = len(bucket.share(index, mesh.shard)) * bucket.dtype.itemsize
        first = started["reduce", number] if bucket.owner is None else timing.opened(bucket)
        hold("gradients", kept, 0 if accumulating else first, end)
    after = np.append(activations, activations[-1])
    lasting = {
        "weights": np.full(end + 1, state.weight_bytes),
        "optimizer": np.full(end + 1, state.optimizer_bytes + state.counter_bytes),
    }
    lasting["optimizer"][end] += costs.optimizer_scratch_bytes(state)
    return lasting | {"activations": after} | {kind: np.cumsum(each)[:-1] for kind, each in changes.items()}
