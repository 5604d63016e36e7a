"""Search the strategies together, pricing exactly only those that a cheap bound does not rule out."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

from autopar.errors import StrategyError
from autopar.passes.context import TIE, budget_bytes
from autopar.planner.degrees import divisors, with_degrees
from autopar.planner.estimator import Estimate, Estimator
from autopar.strategy import Strategy, compute_dtype

_MODES = ("none", "selective", "full")
_MOST_ESTIMATES = 60


@dataclass(frozen=True)
class Found:
    ranked: list[Estimate]
    """Those that fit, fastest first, and then the others, smallest first."""
    refused: list[str]
    """Why certain degrees are impossible."""


def search(
    estimator: Estimator, global_batch: int, fixed: Mapping[str, Any], report: Callable[[str], None] = lambda text: None
) -> Found:
    """`fixed` pins fields of the strategy. `report` is told what is being worked on."""
    base = Strategy(**fixed)
    pinned = {name for name, value in fixed.items() if value not in ("auto", None)}
    refused: list[str] = []
    bounded: list[tuple[float, float, Strategy]] = []
    for mesh in _meshes(estimator, base, pinned, global_batch):
        report(f"tp={mesh.tp}" + " with sequence parallelism" * bool(mesh.sequence_parallel))
        try:
            bounded += list(_bounded(estimator, mesh, pinned, global_batch // (mesh.dp or 1)))
        except StrategyError as error:
            if "tp" in pinned or mesh.tp == 1:
                raise
            refused.append(str(error))
    if not bounded:
        raise StrategyError(
            refused[0] if refused else f"global_batch={global_batch} suits no mesh. Change it or the pinned fields."
        )

    budget = budget_bytes(base, estimator.cluster)
    estimates: list[Estimate] = []
    best: dict[tuple[Any, ...], float] = {}

    def price(strategy: Strategy) -> Estimate:
        report(repr(strategy))
        estimates.append(estimator.estimate(strategy, global_batch // (strategy.dp or 1)))
        return estimates[-1]

    for seconds, nbytes, strategy in sorted(bounded, key=lambda each: each[:2]):
        # Each degree and stage keeps its own best, so that the table can show why the obvious alternatives lose.
        family, fastest = _family(strategy), min(best.values(), default=float("inf"))
        bar = best.get(family, float("inf")) if len(estimates) < _MOST_ESTIMATES else fastest
        is_promising = seconds < fastest * (1 - TIE) or (family not in best and seconds < bar)
        if nbytes <= budget and is_promising and (found := price(strategy)).fits:
            best[family] = min(found.step_seconds, best.get(family, float("inf")))
    for family in {_family(each) for _, _, each in bounded} - {
        _family(each.strategy) for each in estimates if each.fits
    }:
        price(min((each for each in bounded if _family(each[2]) == family), key=lambda each: each[1])[2])
    if best:
        leader = min((each for each in estimates if each.fits), key=lambda each: each.step_seconds).strategy
        if "recompute" not in pinned and leader.recompute != "none":
            estimates += _blend([price(replace(leader, recompute=mode)) for mode in _MODES])
        if pinned.isdisjoint({"zero", "overrides"}) and leader.zero == 3:
            for strategy in _partly_sharded(estimator, leader):
                price(strategy)
    distinct = {repr(each.strategy): each for each in estimates}.values()
    ranked = sorted(
        distinct, key=lambda each: (0, each.step_seconds, each.peak_bytes) if each.fits else (1, each.peak_bytes, 0)
    )
    return Found(ranked, list(dict.fromkeys(refused)))


def _family(strategy: Strategy) -> tuple[Any, ...]:
    return strategy.tp, strategy.sequence_parallel, strategy.zero


def _meshes(estimator: Estimator, base: Strategy, pinned: set[str], global_batch: int) -> Iterator[Strategy]:
    """Tensor parallelism stays inside a node, unless the batch is too small for that."""
    cluster = estimator.cluster
    degrees = (
        [base.tp] if "tp" in pinned else [cluster.devices // base.dp or 1] if base.dp else divisors(cluster.devices)
    )
    if base.shard_size and len(degrees) > 1:
        degrees = [tp for tp in degrees if cluster.devices // tp % base.shard_size == 0] or degrees[:1]
    meshes = [with_degrees(replace(base, tp=tp), cluster.devices) for tp in degrees]
    usable = [each for each in meshes if global_batch % (each.dp or 1) == 0]
    if not usable:
        sizes = ", ".join(str(each.dp) for each in meshes)
        raise StrategyError(
            f"global_batch={global_batch} cannot be shared equally by dp={sizes}. Use a multiple of dp."
        )
    usable = [each for each in usable if global_batch // (each.dp or 1) >= base.micro_batches] or usable[-1:]
    for mesh in [each for each in usable if each.tp <= cluster.devices_per_node] or usable[:2]:
        for flag in (False, True) if mesh.sequence_parallel == "auto" else (mesh.sequence_parallel,):
            yield replace(mesh, sequence_parallel=flag)


def _bounded(
    estimator: Estimator, mesh: Strategy, pinned: set[str], replica_batch: int
) -> Iterator[tuple[float, float, Strategy]]:
    """Each candidate with lower bounds on its time and memory: no data-parallel wait, and a perfect balance."""
    dp = mesh.dp or 1
    per_node = max(1, estimator.cluster.devices_per_node // mesh.tp)
    groups = (
        [mesh.shard_size or dp]
        if "shard_size" in pinned
        else [dp, *(each for each in (8 * per_node, per_node) if 1 < each < dp and dp % each == 0)]
    )
    stages = [mesh.zero] if "zero" in pinned else range(4 if dp > 1 else 1)
    rounds = (
        [mesh.micro_batches]
        if "micro_batches" in pinned
        else [
            replica_batch // each
            for each in divisors(replica_batch)
            if each <= 4 or each & (each - 1) == 0 or each == replica_batch
        ]
    )
    for mode, count in product([mesh.recompute] if "recompute" in pinned else _MODES, rounds):
        local = replace(mesh, recompute=mode, micro_batches=count)
        work = estimator.local(local, -(-replica_batch // count))
        unrolling, costs = work.unrolling, work.costs
        seconds, kept = float(work.elapsed[-1]) * count / mesh.pp, int(work.activations.max())
        weights = sum(each.nbytes for each in unrolling.parameters)
        read = sum(each.numel * (each.working_dtype or each.dtype).itemsize for each in unrolling.parameters)
        trained = [each for each in unrolling.parameters if each.trainable]
        gradients = sum(each.nbytes for each in trained) * (count > 1)
        state = sum(costs.optimizer.state_numel(each.shape) * each.dtype.itemsize for each in trained)
        for stage, group in product(stages, groups):
            if stage == 0 and group != groups[0]:
                continue
            shards = group if stage else 1
            nbytes = (
                kept
                + (state + weights - read) / shards
                + gradients / (shards if stage in (2, 3) else 1)
                + read / (shards if stage == 3 else 1)
            )
            yield seconds, 0 if mesh.overrides or mesh.pp > 1 else nbytes, replace(local, zero=stage, shard_size=group)  # type: ignore[arg-type]


def _blend(ladder: list[Estimate]) -> Iterator[Estimate]:
    """Between a mode that does not fit and the next that does, `"auto"` lets some blocks take each."""
    for rich, lean in pairwise(ladder):
        if lean.fits and not rich.fits and rich.step_seconds < lean.step_seconds:
            share = (rich.peak_bytes - lean.budget_bytes) / (rich.peak_bytes - lean.peak_bytes)
            spare = lean.budget_bytes - lean.peak_bytes
            yield replace(
                lean,
                strategy=replace(lean.strategy, recompute="auto", memory_budget=lean.budget_bytes),
                step_seconds=rich.step_seconds + share * (lean.step_seconds - rich.step_seconds),
                compute_seconds=rich.compute_seconds + share * (lean.compute_seconds - rich.compute_seconds),
                memory_bytes={**lean.memory_bytes, "activations": lean.memory_bytes["activations"] + spare},
            )


def _partly_sharded(estimator: Estimator, strategy: Strategy) -> Iterator[Strategy]:
    """Stage 2 for some of the blocks, which then need no gathers."""
    stacks = estimator.workload.at(2, compute_dtype(strategy)).stacks
    for quarters in (1, 2, 3) if stacks else ():
        blocks = (stack.block(index) for stack in stacks for index in range(stack.depth * quarters // 4))
        yield replace(strategy, overrides={block: {"zero": 2} for block in blocks})
