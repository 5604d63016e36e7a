"""Search the strategies together, pricing exactly only those that a cheap bound does not rule out."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from autopar.errors import StrategyError
from autopar.passes.context import TIE, budget_bytes
from autopar.planner.candidates import Candidate, candidates, meshes
from autopar.planner.estimator import Estimate, Estimator, by_merit
from autopar.strategy import Strategy, compute_dtype, offload_tiers

_MOST_FOR_COMPARISON = 12
_MOST_ESTIMATES = 40
"""Once a plan fits. Candidates come in the order of their bounds, so those left out are the least likely to win."""
_FAMILIES = (("tp", "sequence_parallel", "zero"), ("pp",))
"""The table should have the best plan for several values of these fields."""
_COMPARED = ("zero", "tp", "pp")
"""Each value of these is priced, to show why it loses."""
_SURE_SHARE = 0.6
"""A candidate whose bound takes no more of the budget is likely to fit."""


@dataclass(frozen=True)
class Found:
    ranked: list[Estimate]
    """Those that fit, fastest first, and then the others, smallest first."""
    refused: list[str]
    """Why certain degrees, or micro-batches, are ruled out."""


def search(
    estimator: Estimator, global_batch: int, fixed: Mapping[str, Any], report: Callable[[str], None] = lambda text: None
) -> Found:
    """`fixed` pins fields of the strategy. `report` is told what is being worked on."""
    base = Strategy(**fixed)
    pinned = {name for name, value in fixed.items() if value != "auto" and (value is not None or name == "offload")}
    notes = []
    if "partition" not in pinned and estimator.traced(base, 1).stacks:
        # Ranks that own whole tensors all differ, and a few blocks could not stand for theirs.
        base = replace(base, partition="even")
    if "micro_batches" not in pinned and (obstacle := estimator.workload.obstacle_to_cutting(compute_dtype(base))):
        pinned.add("micro_batches")
        notes.append(f"micro_batches: 1, since {obstacle}. Pin micro_batches to cut the batch all the same.")
    refused: dict[tuple[int, Any], str] = {}
    bounded: list[Candidate] = []
    for mesh in meshes(estimator, base, pinned, global_batch):
        report(f"tp={mesh.tp}, pp={mesh.pp}" + (" with sequence parallelism" if mesh.sequence_parallel else ""))
        if (split := (mesh.tp, mesh.sequence_parallel)) in refused:
            continue
        try:
            bounded += list(candidates(estimator, mesh, pinned, global_batch // (mesh.dp or 1)))
        except StrategyError as error:
            if "tp" in pinned or mesh.tp == 1:
                raise
            refused[split] = str(error)
    if not bounded:
        unsuited = f"global_batch={global_batch} suits no mesh. Change it or the pinned fields."
        raise StrategyError(next(iter(refused.values()), unsuited))

    budget = budget_bytes(base, estimator.cluster)
    estimates: list[Estimate] = []
    best: set[tuple[Any, ...]] = set()
    fastest = float("inf")

    def price(strategy: Strategy) -> Estimate:
        report(repr(strategy))
        found = estimator.estimate(strategy, global_batch // (strategy.dp or 1))
        if "offload" in pinned or not strategy.offload or found.prediction.stored_bytes:
            estimates.append(found)
        return found

    for each in sorted(
        (each for each in bounded if each.nbytes <= budget), key=lambda each: (each.seconds, each.nbytes)
    ):
        is_new = len(estimates) < _MOST_FOR_COMPARISON and not best.issuperset(_families(each))
        if best and len(estimates) >= _MOST_ESTIMATES:
            break
        if (is_new or each.seconds < fastest * (1 - TIE)) and (found := price(each.strategy)).fits:
            best.update(_families(each))
            fastest = min(fastest, found.step_seconds)
    for name in _COMPARED:
        for value in dict.fromkeys(each.field(name) for each in bounded):
            own = [each for each in bounded if each.field(name) == value]
            if not any(getattr(each.strategy, name) == value and each.fits for each in estimates):
                roomy = [each for each in own if best and each.nbytes <= _SURE_SHARE * budget]
                likeliest = min(roomy, key=attrgetter("seconds")) if roomy else min(own, key=_leanness)
                price(likeliest.strategy)
    if fitting := [each for each in estimates if each.fits]:
        leader = _open(min(fitting, key=lambda each: each.step_seconds).strategy, base)
        if "recompute" not in pinned and leader.recompute != "none" and not offload_tiers(leader):
            price(replace(leader, recompute="auto"))
        if pinned.isdisjoint({"zero", "overrides"}) and leader.zero == 3:
            for strategy in _partly_sharded(estimator, leader):
                price(strategy)
    distinct = {repr(each.strategy): each for each in estimates}.values()
    return Found(by_merit(distinct), [*notes, *dict.fromkeys(refused.values())])


def _leanness(candidate: Candidate) -> tuple[Any, ...]:
    return "offload" in candidate.changes, candidate.nbytes, candidate.seconds


def _open(chosen: Strategy, base: Strategy) -> Strategy:
    """Without the choices that the passes made, so that they make them again for a variant."""
    return replace(chosen, bucket_mb=base.bucket_mb, partition=base.partition)


def _families(candidate: Candidate) -> list[tuple[Any, ...]]:
    return [tuple(map(candidate.field, names)) for names in _FAMILIES]


def _partly_sharded(estimator: Estimator, strategy: Strategy) -> Iterator[Strategy]:
    """Stage 2 for some of the blocks, which then need no gathers."""
    stacks = estimator.workload.at(2, compute_dtype(strategy)).stacks
    if stacks:
        for quarters in (1, 2, 3):
            blocks = (stack.block(index) for stack in stacks for index in range(stack.depth * quarters // 4))
            yield replace(strategy, overrides={block: {"zero": 2} for block in blocks})
