"""Price a strategy: run the passes as `compile` would, and ask the cost model about their programs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Generic, TypeVar

from autopar.cost_models.hardware import Cluster
from autopar.cost_models.prediction import Prediction
from autopar.errors import StrategyError
from autopar.ir.program import Program
from autopar.ir.specialise import specialise
from autopar.passes.context import Settled, budget_bytes
from autopar.passes.pipeline_split.cutting import balanced_stages
from autopar.planner.folding import Folding
from autopar.planner.resolution import Resolution
from autopar.planner.workload import GivenTrace, Traced, Workload
from autopar.runtime.heap import collector_paused
from autopar.strategy import Strategy, compute_dtype, offload_tiers, timetable

Source = TypeVar("Source", bound=Workload | GivenTrace)
Stages = Callable[[Resolution, float], list[list[Program]]]
_PLACING = (
    "dp",
    "tp",
    "pp",
    "cp",
    "ep",
    "zero",
    "shard_size",
    "partition",
    "bucket_mb",
    "optimizer",
    "overrides",
    "offload",
)
_FINEST_SHARE = 1 / 16
_LARGE_MODEL = 2**30
"""The number of parameters from which even a single estimate is made with repeated blocks, where that is exact."""


@dataclass(frozen=True)
class Estimate:
    strategy: Strategy
    cluster: Cluster
    samples: int
    """Per micro-batch."""
    tokens: int
    """Per step, on all ranks."""
    prediction: Prediction = field(repr=False, compare=False)
    resolution: Resolution = field(repr=False, compare=False)

    @property
    def step_seconds(self) -> float:
        return self.prediction.step_seconds

    @property
    def peak_bytes(self) -> int:
        return self.prediction.peak_bytes

    @property
    def budget_bytes(self) -> int:
        return budget_bytes(self.strategy, self.cluster)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.budget_bytes and not self.overflows_host

    @property
    def overflows_host(self) -> bool:
        host_bytes = self.cluster.device.host_memory_bytes
        return offload_tiers(self.strategy) == {"cpu"} and 0 < host_bytes < self.prediction.stored_bytes

    @property
    def utilisation(self) -> float:
        """The share of the device's sustained matrix rate that the model's own products use."""
        largest = max(self.prediction.heaviest.program.parameters, key=lambda each: each.numel)
        rate = self.cluster.device.flops(compute_dtype(self.strategy) or largest.dtype)
        return self.prediction.flops / self.step_seconds / rate


def by_merit(estimates: Iterable[Estimate]) -> list[Estimate]:
    """Those that fit, fastest first, and then the others, smallest first."""
    return sorted(
        estimates, key=lambda each: (0, each.step_seconds, each.peak_bytes) if each.fits else (1, each.peak_bytes, 0)
    )


class Estimator(Generic[Source]):
    """Keeps what strategies have in common, since a search prices dozens of them."""

    def __init__(self, workload: Source, cluster: Cluster, memo: dict[Hashable, Any] | None = None) -> None:
        self.workload, self.cluster = workload, cluster
        self.memo = {} if memo is None else memo

    def on(self, cluster: Cluster) -> "Estimator[Source]":
        """For more or fewer of the same devices."""
        return Estimator(self.workload, cluster, self.memo)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    def resolution(self, strategy: Strategy) -> Resolution:
        return Resolution(strategy, self.cluster, verifies=False, memo=self.memo)

    def traced(self, strategy: Strategy, samples: int, whole: bool = False) -> Traced:
        """Shortened, unless the strategy treats the blocks so unlike each other that a few cannot stand for all."""
        is_uniform = all(each.keys() <= {"zero"} for each in strategy.overrides.values())
        whole = whole or not is_uniform or strategy.partition in ("use", "greedy")
        return self.workload.at(samples, compute_dtype(strategy), whole)

    def folding(self, resolution: Resolution, traced: Traced) -> Folding:
        local = replace(resolution, order=list(takewhile(lambda each: each.is_local, resolution.order)))
        program = local.run_passes(traced.program, 0)[-1].program
        return self.once(
            ("folding", program.graph, *traced.stacks),
            lambda: Folding(specialise(program, program.expected_results), traced),
        )

    def owners(self, folding: Folding, resolution: Resolution, program: Program) -> list[int]:
        """Each unit's pipeline stage."""
        key = ("units", folding, self.cluster.device, *program.hints.items())
        seconds = self.once(key, lambda: folding.unit_seconds(resolution.costs(program)))
        return balanced_stages(seconds, timetable(resolution.strategy).stages)

    def _settled(self, strategy: Strategy, samples: int, whole: bool) -> tuple[Resolution, Stages]:
        resolution, traced = self.resolution(strategy), self.traced(strategy, samples, whole)
        program, stages = traced.program, timetable(strategy).stages
        if not traced.stacks:
            return resolution.settled_on(program), lambda settled, share: settled.stages(program)
        folding = self.folding(resolution, traced)
        if stages > 1 and stages > len(folding.units):
            return self._settled(strategy, samples, True)
        cut = folding.cut(self.owners(folding, resolution, program)) if stages > 1 else None
        rest = [each for each in resolution.order if not each.is_local]
        resolution = replace(resolution, order=rest, settled=Settled(cut=cut))
        placing = repr([getattr(strategy, name) for name in _PLACING])
        paging = strategy.offload and (strategy.memory_budget, strategy.micro_batches)
        key = ("partition", placing, paging, self.cluster, folding, cut)
        settled = self.once(key, lambda: resolution.settled_on(folding.outline).settled)
        chosen = replace(strategy, partition=settled.partition.kind)
        return replace(resolution, strategy=chosen, settled=settled), lambda settled, share: folding.stages(
            settled, program, share
        )

    def predict(self, resolution: Resolution, stages: Sequence[Sequence[Program]]) -> Prediction:
        return resolution.predict(stages)

    @collector_paused()
    def estimate(self, strategy: Strategy, replica_batch: int, whole: bool = False) -> Estimate:
        """`zero` and `sequence_parallel` must be given. The estimate's strategy pins what else the passes chose."""
        rounds = strategy.micro_batches
        if rounds > replica_batch:
            raise StrategyError(
                f"micro_batches={rounds} is more than the {replica_batch} samples of a replica. Use fewer."
            )
        samples = -(-replica_batch // rounds)
        resolution, stages_of = self._settled(strategy, samples, whole)
        resolution = resolution.with_residency(lambda candidate: _distinct(stages_of(candidate, 0.0)))
        stages = stages_of(resolution, 0.0)
        prediction = self.predict(resolution, stages)
        if strategy.recompute == "auto" and prediction.peak_bytes <= resolution.budget_bytes:
            prediction = self._with_fewer_recomputing(resolution, stages_of, prediction)
        chosen, programs = resolution.strategy, _distinct(stages)
        if len(sizes := {each.schedule.bucket_bytes for each in programs if each.schedule}) == 1:
            chosen = replace(chosen, bucket_mb=sizes.pop() / 2**20)
        if chosen.recompute == "auto" and any(each.recomputed for each in programs):
            chosen = replace(chosen, memory_budget=resolution.budget_bytes)
        elif chosen.recompute == "auto":
            chosen = replace(chosen, recompute="none")
        tokens = replica_batch * (strategy.dp or 1) * self.workload.tokens_per_sample
        return Estimate(chosen, self.cluster, samples, tokens, prediction, resolution)

    def _with_fewer_recomputing(self, resolution: Resolution, stages_of: Stages, best: Prediction) -> Prediction:
        """A stand-in recomputes for all its blocks or for none, so search for the share that has to."""
        program, low, high = best.heaviest.program, 0.0, 1.0
        most = max((each.count for each in program.repeats), default=0) if program.recomputed else 0
        while (high - low) * most > 2 and high - low > _FINEST_SHARE:
            other = self.predict(resolution, stages_of(resolution, share := (low + high) / 2))
            if other.peak_bytes <= resolution.budget_bytes and other.compute_seconds < best.compute_seconds:
                best, high = other, share
            else:
                low = share
        return best

    def exactly(self, strategy: Strategy, replica_batch: int) -> Estimate:
        """At full depth, unless the model is large and all its blocks are treated alike."""
        if sum(each.numel for each in self.traced(strategy, 1).parameters) >= _LARGE_MODEL:
            found = self.estimate(strategy, replica_batch)
            if found.strategy.partition == "even" or found.resolution.mesh.size("shard") == 1:
                return found
        return self.estimate(strategy, replica_batch, whole=True)


def _distinct(stages: Sequence[Sequence[Program]]) -> list[Program]:
    return list({id(program): program for own in stages for program in own}.values())
