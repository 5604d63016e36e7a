"""Price a strategy: run the passes as `compile` would, and ask the cost model about their programs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any, Generic, TypeVar

import torch

from autopar.cost_models.constants import TIE_SHARE, TIGHT_SHARE
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.prediction import Prediction, StageCost, stage_cost
from autopar.errors import StrategyError
from autopar.ir.program import Program
from autopar.ir.specialise import specialise
from autopar.passes.context import Settled, budget_bytes, talking_axes
from autopar.passes.order import Outcome
from autopar.passes.overlap import overlap, with_room
from autopar.passes.pipeline_split.cutting import balanced_stages
from autopar.planner.folding import Folding, UnfoldableError
from autopar.planner.resolution import SPENT, Resolution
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
_MOST_FROM_OVERLAP = 1.25
"""Reordering keeps a few more tensors of one block alive, and never raises the peak by more than this factor."""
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
    outcomes: Sequence[Outcome] = field(repr=False, compare=False)
    """Of the passes that made the heaviest rank's program."""
    count_flops: Callable[[], float] = field(repr=False, compare=False)
    """Gives the model's FLOPs of a step on all ranks. Few estimates are asked for that."""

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
    def is_tight(self) -> bool:
        """Whether it fits the device by less than the predicted peak may be off."""
        room_bytes = self.cluster.room_bytes(talking_axes(self.strategy, self.cluster))
        return self.fits and self.peak_bytes * (1 + TIGHT_SHARE) > room_bytes

    @property
    def footprint_bytes(self) -> int:
        return self.cluster.footprint_bytes(self.peak_bytes, talking_axes(self.strategy, self.cluster))

    def ties_with(self, best: "Estimate") -> bool:
        """Whether the model cannot tell that `best` is the faster one."""
        return self.fits and best.fits and self.step_seconds <= best.step_seconds * (1 + TIE_SHARE)

    @property
    def overflows_host(self) -> bool:
        host_bytes = self.cluster.device.host_memory_bytes
        return offload_tiers(self.strategy) == {"cpu"} and 0 < host_bytes < self.prediction.stored_bytes

    @property
    def tokens_per_second_per_device(self) -> float:
        return self.tokens / self.step_seconds / self.cluster.devices

    @property
    def mfu(self) -> float:
        """The model's own FLOPs, without recomputation, over what the data sheet promises."""
        peak = self.cluster.device.peak_flops(product_dtype(self.strategy, self.prediction.heaviest.program))
        return self.count_flops() / self.step_seconds / self.cluster.devices / peak

    @property
    def utilisation(self) -> float:
        """The same over the best measured matrix rate."""
        return self.mfu * (self.cluster.device.peak_flops_16 / self.cluster.device.flops_16 or 1.0)


def product_dtype(strategy: Strategy, program: Program) -> torch.dtype:
    return compute_dtype(strategy) or max(program.parameters, key=lambda each: each.numel).dtype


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

    @property
    def spent_nodes(self) -> int:
        """How many nodes the passes have written so far."""
        return self.memo.get(SPENT, 0)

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

    @staticmethod
    def _local(resolution: Resolution, traced: Traced) -> list[Outcome]:
        local = replace(resolution, order=list(takewhile(lambda each: each.is_local, resolution.order)))
        return local.run_passes(traced.program, 0)

    def split(self, strategy: Strategy, samples: int) -> None:
        """Run the passes that split the graph, which refuse what they cannot do. Later estimates reuse them."""
        self._local(self.resolution(strategy), self.traced(strategy, samples))

    def folding(self, resolution: Resolution, traced: Traced) -> Folding:
        program = self._local(resolution, traced)[-1].program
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
        runs: list[list[Outcome]] = []
        try:
            resolution = resolution.with_residency(lambda candidate: _distinct(stages_of(candidate, 0.0)))
            resolution = replace(resolution, runs=runs)
            stages, prediction = self._priced(resolution, stages_of)
        except UnfoldableError:
            return self.estimate(strategy, replica_batch, whole=True)
        if strategy.recompute == "auto" and prediction.peak_bytes <= resolution.budget_bytes:
            prediction = self._with_fewer_recomputing(resolution, stages_of, prediction)
        chosen, programs = resolution.strategy, _distinct(stages)
        if len(sizes := {each.schedule.bucket_bytes for each in programs if each.schedule}) == 1:
            chosen = replace(chosen, bucket_mb=sizes.pop() / 2**20)
        if chosen.recompute == "auto" and any(each.recomputed for each in programs):
            chosen = replace(chosen, memory_budget=resolution.budget_bytes)
        elif chosen.recompute == "auto":
            chosen = replace(chosen, recompute="none")
        outcomes = next(each for each in runs if each[-1].program is prediction.heaviest.profile.source)
        if prediction.heaviest.program.repeats:
            outcomes = [*self._local(self.resolution(strategy), self.traced(strategy, samples)), *outcomes]
        batch = replica_batch * (strategy.dp or 1)
        tokens, flops = batch * self.workload.tokens_per_sample, partial(self._flops, strategy, samples, batch)
        return Estimate(
            chosen, self.cluster, samples, tokens, prediction, replace(resolution, runs=None), outcomes, flops
        )

    def _priced(self, resolution: Resolution, stages_of: Stages) -> tuple[list[list[Program]], Prediction]:
        """The overlap pass prices its own result to see that it fits. Far from the budget, once is enough."""
        hopeful = [replace(each, run=with_room) if each.name == "overlap" else each for each in resolution.order]
        is_adaptive = resolution.strategy.recompute == "auto" or offload_tiers(resolution.strategy)
        if not is_adaptive and any(each.run is overlap for each in resolution.order):
            stages = stages_of(replace(resolution, order=hopeful), 0.0)
            prediction = self.predict(resolution, stages)
            is_just_over = 1 < prediction.peak_bytes / resolution.budget_bytes < _MOST_FROM_OVERLAP
            if not is_just_over or not any(each.order for each in _distinct(stages)):
                return stages, prediction
        stages = stages_of(resolution, 0.0)
        return stages, self.predict(resolution, stages)

    def _flops(self, strategy: Strategy, samples: int, batch: int) -> float:
        traced = self.traced(strategy, samples)
        return batch / samples * self.once(("flops", traced.program.graph, samples), lambda: traced.flops)

    def unsharded(self, strategy: Strategy, samples: int) -> StageCost:
        """The work of one micro-batch as far as recomputation, before any state is moved. `pp` must be 1."""
        resolution, stages_of = self._settled(strategy, samples, False)
        names = [each.name for each in resolution.order]
        ((program, *_),) = stages_of(replace(resolution, order=resolution.order[: names.index("recompute") + 1]), 0.0)
        return stage_cost(program, resolution.costs(program).for_example([program]))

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
