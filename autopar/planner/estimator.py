"""Price a strategy at full depth with the passes' own decisions and cost model, without building its graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from torch import fx

from autopar.cost_models.hardware import Cluster
from autopar.cost_models.optimizers import optimizer_cost
from autopar.cost_models.prediction import CostModel
from autopar.errors import StrategyError
from autopar.ir.mesh import Mesh
from autopar.ir.program import Program
from autopar.passes.chunked_loss import worth_chunking
from autopar.passes.context import Context, budget_bytes
from autopar.passes.order import PASSES
from autopar.passes.recompute.rewrite import recomputing
from autopar.planner.degrees import mesh_of
from autopar.planner.execution_profile import EMITTED, ExecutionProfile, FusingCosts
from autopar.planner.offloading import offloaded
from autopar.planner.placement import Placement
from autopar.planner.ranks import Detail, price_ranks, step_seconds
from autopar.planner.stages import LocalWork, cut_of
from autopar.planner.units import Uncut
from autopar.planner.unroll import Unrolling
from autopar.planner.workload import GivenTrace, Workload
from autopar.strategy import Strategy, compute_dtype, offload_tiers, timetable

Source = TypeVar("Source", bound=Workload | GivenTrace)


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
    """Of the average rank's step, without recomputation."""
    detail: Detail = field(repr=False, compare=False)
    bubble_seconds: float = 0.0
    """How long the busiest rank of a pipeline waits for the others."""
    offload_seconds: float = 0.0
    stored_bytes: int = 0
    """The most model state that a rank offloads."""

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory_bytes.values())

    @property
    def budget_bytes(self) -> int:
        return budget_bytes(self.strategy, self.cluster)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.budget_bytes and not self.overflows_host

    @property
    def overflows_host(self) -> bool:
        return offload_tiers(self.strategy) == {"cpu"} and 0 < self.cluster.device.host_memory_bytes < self.stored_bytes

    @property
    def utilisation(self) -> float:
        """The share of the device's sustained matrix rate that the model's own products use."""
        first = max(self.detail.timing.program.parameters, key=lambda each: each.numel)
        return self.flops / self.step_seconds / self.cluster.device.flops(first.working_dtype or first.dtype)


class Estimator(Generic[Source]):
    """Keeps what strategies have in common, since a search prices hundreds of them."""

    def __init__(self, workload: Source, cluster: Cluster, profile: ExecutionProfile = EMITTED) -> None:
        self.workload, self.cluster, self._profile = workload, cluster, profile
        self._programs: dict[Any, Program] = {}
        self._unrollings: dict[Any, Unrolling] = {}
        self._uncut: dict[Any, Uncut] = {}
        self._locals: dict[Any, LocalWork] = {}
        self._placements: dict[Any, Placement] = {}

    def on(self, cluster: Cluster) -> "Estimator[Source]":
        """For more or fewer of the same devices. The local programs do not depend on how many there are."""
        return self.sibling(self.workload, cluster, self._profile)

    def sibling(self, workload: Source, cluster: Cluster, profile: ExecutionProfile) -> "Estimator[Source]":
        """For the same trace at other sizes or depths. What the passes made of it is shared."""
        other = Estimator(workload, cluster, profile)
        other._programs, other._unrollings, other._uncut = self._programs, self._unrollings, self._uncut
        return other

    def costs(self, strategy: Strategy, program: Program) -> CostModel:
        kind = FusingCosts if self._profile.fuses_pointwise else CostModel
        return kind(self.cluster, self._profile.optimizer(optimizer_cost(strategy.optimizer)), program.hints)

    def unrolling(self, strategy: Strategy, samples: int) -> tuple[Unrolling, Program]:
        """One rank's work under the strategy's local fields, and the trace with its sizes."""
        overrides = {
            key: {k: v for k, v in each.items() if k not in ("zero", "offload")}
            for key, each in strategy.overrides.items()
        }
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
        key: tuple[Any, ...] = (traced.program.graph, local.tp, strategy.compiler, repr(overrides))
        # Only for a pipeline does tensor parallelism leave the graph in a form that can be cut.
        program = replace(traced.program, mesh=Mesh(tp=local.tp, pp=2), fuses=strategy.compiler == "inductor")
        context = Context(local, self.costs(local, program))
        for name, run in PASSES.items():
            if name == "overlap":
                break
            if name == "chunked_loss":
                # One trace serves all sizes, and whether chunks pay depends on them.
                if not (self._profile.is_ours and (heads := worth_chunking(program, context.costs))):
                    continue
                key += tuple(each.loss.name for each in heads)
            if name == "pipeline_split":
                uncut = self._uncut.setdefault(key, Uncut(program))
                program = uncut.whole
            key += (name, getattr(local, name, None))
            if key not in self._programs:
                self._programs[key] = run(program, context)
            program = self._programs[key]
        key += (self._profile.recomputed, self._profile.is_ours, *traced.stacks)
        if key not in self._unrollings:
            if self._profile.recomputed:
                program = recomputing(program, self._profile.recomputed(program))
            self._unrollings[key] = Unrolling(program, uncut, traced, context, self._profile.is_ours)
        return self._unrollings[key], traced.program

    def local(self, strategy: Strategy, samples: int) -> LocalWork:
        unrolling, program = self.unrolling(strategy, samples)
        if (key := (unrolling, samples, strategy.optimizer)) not in self._locals:
            self._locals[key] = LocalWork(unrolling, self.costs(strategy, program), self._profile)
        return self._locals[key]

    def placement(self, strategy: Strategy, local: LocalWork) -> Placement:
        unrolling, table = local.unrolling, timetable(strategy)
        cut = cut_of(unrolling, local.stages(table.stages))
        fields = (
            "dp",
            "tp",
            "pp",
            "zero",
            "shard_size",
            "partition",
            "bucket_mb",
            "optimizer",
            "precision",
            "overrides",
        )
        if (key := (repr([getattr(strategy, each) for each in fields]), cut)) not in self._placements:
            graph = unrolling.program.graph if strategy.partition == "use" else fx.Graph()
            program = Program(graph, unrolling.parameters, mesh=mesh_of(strategy), splits=unrolling.splits, cut=cut)
            self._placements[key] = Placement(program, Context(strategy, local.costs), self._profile)
        return self._placements[key]

    def estimate(self, strategy: Strategy, replica_batch: int) -> Estimate:
        """`strategy` has no `"auto"` left but in `partition` and `bucket_mb`, which the estimate's strategy pins."""
        rounds = strategy.micro_batches
        if rounds > replica_batch:
            raise StrategyError(
                f"micro_batches={rounds} is more than the {replica_batch} samples of a replica. Use fewer."
            )
        samples, table = -(-replica_batch // rounds), timetable(strategy)
        local = self.local(strategy, samples)
        placement = self.placement(strategy, local)
        ranks = [offloaded(each, strategy) for each in price_ranks(placement, local, table)]
        # Micro-batches differ in size by one sample where they do not divide the batch.
        share = replica_batch / samples
        seconds, idle = step_seconds(ranks, local, table, share, self._profile)
        detail = max((each for rank in ranks for each in rank.details), key=lambda each: each.peak_bytes)
        return Estimate(
            replace(strategy, partition=placement.partition.kind, bucket_mb=detail.schedule.bucket_bytes / 2**20),
            self.cluster,
            seconds,
            max(each.compute_seconds * share + each.optimizer_seconds for each in ranks),
            {kind: int(each[detail.peak_position]) for kind, each in detail.memory_bytes.items()},
            samples,
            replica_batch * (strategy.dp or 1) * self.workload.tokens_per_sample,
            local.unrolling.flops(local.costs) * share / table.ranks,
            detail,
            idle,
            max(each.offload_seconds for each in ranks),
            max(each.stored_bytes for each in ranks),
        )
