"""Search the strategies together, pricing exactly only those that a cheap bound does not rule out."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autopar.cost_models.constants import TIE_SHARE
from autopar.errors import AutoparError, CaptureError, StrategyError
from autopar.passes.context import TIE
from autopar.planner.estimator import Estimate, Estimator, by_merit
from autopar.planner.search.candidates import Candidate, candidates
from autopar.planner.search.meshes import meshes
from autopar.strategy import Strategy, compute_dtype, offload_tiers

_MOST_FOR_COMPARISON = 6
_MOST_OFFLOADED = 2
_MOST_ESTIMATES = 24
"""Once a plan fits. Candidates come in the order of their bounds, so those left out are the least likely to win."""
_MOST_NODES = 170_000
"""Likewise for the nodes that the passes have gone through, which is what a search's own time follows."""
_FAMILIES = (("tp", "cp", "ep", "zero"), ("pp",))
"""The table should have the best plan for several values of these fields."""
COMPARED = ("zero", "tp", "pp", "cp", "ep")
"""Each value of these is priced, to show why it loses, unless its bound already shows that."""
_LONG = 16384
"""A shorter sequence is split by `cp` only where nothing else fits, or all must be recomputed."""
_NEAR = 1.15
"""A candidate whose bound is within this factor of the best step is priced for comparison. A pipeline takes ten times
as long to price, and has to stand a chance of winning."""
_SAME_GRAPH = ("tp", "cp", "ep", "sequence_parallel", "recompute", "offload")
_SHARE_MISSED_AGAIN = 0.8
_SURE_SHARE = 0.6
"""A candidate whose bound takes no more of the budget is likely to fit."""
_ROOMY_SHARE = 0.9
"""A plan that takes no more of it has memory to trade for time."""


@dataclass(frozen=True)
class Found:
    ranked: list[Estimate]
    """Those that fit, fastest first, and then the others, smallest first."""
    refused: list[str]
    """Why certain degrees, or micro-batches, are ruled out."""
    unpriced: dict[tuple[str, Any], Candidate]
    """For the values of `COMPARED` that are far behind, their likeliest candidate."""


def search(
    estimator: Estimator, global_batch: int, fixed: Mapping[str, Any], report: Callable[[str], None] = lambda text: None
) -> Found:
    """`fixed` pins fields of the strategy. `report` is told what is being worked on."""
    return _Search(estimator, global_batch, fixed, report).run()


class _Search:
    def __init__(
        self, estimator: Estimator, global_batch: int, fixed: Mapping[str, Any], report: Callable[[str], None]
    ) -> None:
        self._estimator, self._batch, self._report, self._base = estimator, global_batch, report, Strategy(**fixed)
        self._pinned = {k for k, value in fixed.items() if value != "auto" and (value is not None or k == "offload")}
        self._notes: list[str] = []
        self._estimates: list[Estimate] = []
        self._spent_before = estimator.spent_nodes
        self._priced: dict[str, Estimate] = {}
        self._refused: dict[tuple[Any, ...], AutoparError] = {}
        self._unsplit: dict[tuple[Any, ...], str] = {}
        self._is_slow_to_trace = estimator.workload.is_traced_per_size(compute_dtype(self._base))
        self._fastest = math.inf
        self._too_large: set[int] = set()

    def run(self) -> Found:
        estimator, pinned = self._estimator, self._pinned
        if "partition" not in pinned and estimator.traced(self._base, 1).stacks:
            # Ranks that own whole tensors all differ, and a few blocks could not stand for theirs.
            self._base = replace(self._base, partition="even")
        dtype = compute_dtype(self._base)
        if "micro_batches" not in pinned and (obstacle := estimator.workload.obstacle_to_cutting(dtype)):
            pinned.add("micro_batches")
            self._notes.append(f"micro_batches: 1, since {obstacle}. Pin micro_batches to cut the batch all the same.")
        every = meshes(estimator, self._base, pinned, self._batch)
        is_long = estimator.workload.tokens_per_sample >= _LONG
        first = [each for each in every if is_long or each.cp == every[0].cp]
        bounded = self._bounded(first)
        self._price_likely([each for each in bounded if "offload" not in each.changes])
        if not self._has_plan or by_merit(self._estimates)[0].strategy.recompute == "full":
            later = self._bounded([each for each in every if not is_long and each.cp != every[0].cp])
            self._spent_before += min(_MOST_NODES // 3, estimator.spent_nodes - self._spent_before) * bool(later)
            self._price_likely([each for each in later if "offload" not in each.changes])
            bounded += later
        if not bounded:
            unsuited = f"global_batch={self._batch} suits no mesh. Change it or the pinned fields."
            raise StrategyError(next(iter(self._unsplit.values()), unsuited))
        self._notes += dict.fromkeys(self._unsplit.values())
        # Settling what to offload takes many runs of the passes, so it has to promise more than a tie.
        paged = (each for each in bounded if "offload" in each.changes and each.may_fit)
        hopeful = sorted((each for each in paged if each.seconds * (1 + TIE_SHARE) < self._fastest), key=_speed)
        self._price_likely(hopeful[:_MOST_OFFLOADED])
        unpriced = self._price_compared(bounded)
        self._price_variants()
        if not self._estimates:
            raise next(iter(self._refused.values()))
        self._notes += dict.fromkeys(map(str, self._refused.values()))
        return Found(by_merit({repr(each.strategy): each for each in self._estimates}.values()), self._notes, unpriced)

    def _bounded(self, chosen: list[Strategy]) -> list[Candidate]:
        """Sequence parallelism is left on wherever it is possible, and tried without once there is a leader."""
        bounded: list[Candidate] = []
        for mesh in chosen:
            self._report(f"tp={mesh.tp}, pp={mesh.pp}")
            for flag in (True, False) if mesh.sequence_parallel == "auto" else (mesh.sequence_parallel,):
                if (split := (mesh.tp, flag)) in self._unsplit:
                    continue
                try:
                    own = replace(mesh, sequence_parallel=flag)
                    bounded += list(candidates(self._estimator, own, self._pinned, self._batch // (mesh.dp or 1)))
                    break
                except StrategyError as error:
                    self._unsplit[split] = str(error)
        return bounded

    @property
    def _has_plan(self) -> bool:
        return self._fastest < math.inf

    @property
    def _is_spent(self) -> bool:
        nodes = (self._estimator.spent_nodes - self._spent_before) * (2 if self._is_slow_to_trace else 1)
        if not self._has_plan:
            return nodes > 1.25 * _MOST_NODES
        return nodes > _MOST_NODES or len(self._estimates) >= _MOST_ESTIMATES

    def _is_near(self, candidate: Candidate) -> bool:
        return candidate.seconds < self._fastest * (_NEAR if candidate.field("pp") == 1 else 1)

    def _price(self, strategy: Strategy) -> Estimate | None:
        """None where a pass refuses a degree that was not pinned, as it then does for all with these degrees."""
        self._report(repr(strategy))
        if (known := self._priced.get(repr(strategy))) is not None:
            return known
        splits = (strategy.tp, strategy.cp, strategy.ep > 1, strategy.sequence_parallel)
        if splits in self._refused or (*splits, strategy.pp) in self._refused:
            return None
        degrees: tuple[Any, ...] = splits
        try:
            replica_batch = self._batch // (strategy.dp or 1)
            self._estimator.split(strategy, -(-replica_batch // strategy.micro_batches))
            degrees = (*splits, strategy.pp)
            found = self._estimator.estimate(strategy, replica_batch)
        except (StrategyError, CaptureError) as error:
            self._refused[degrees] = error
            return None
        self._priced[repr(strategy)] = found
        if "offload" in self._pinned or not strategy.offload or found.prediction.stored_bytes:
            self._estimates.append(found)
            self._fastest = min(self._fastest, found.step_seconds if found.fits else math.inf)
        return found

    def _price_likely(self, bounded: list[Candidate]) -> None:
        """The memory that a bound has missed for one candidate, it misses for those with the same graph and batch."""
        seen: set[tuple[Any, ...]] = set()
        missed: dict[tuple[Any, ...], float] = {}
        for each in sorted((each for each in bounded if each.may_fit), key=_speed):
            if self._is_spent:
                break
            is_new = len(self._estimates) < _MOST_FOR_COMPARISON and not seen.issuperset(_families(each))
            if not (is_new and self._is_near(each)) and each.seconds >= self._fastest * (1 - TIE):
                continue
            samples = -(-self._batch // (each.field("dp") * each.field("micro_batches")))
            kin = (
                samples,
                each.field("pp") > 1,
                each.field("schedule") == "zero_bubble",
                *map(each.field, _SAME_GRAPH),
            )
            if each.nbytes + missed.get(kin, 0.0) > each.budget_bytes:
                self._too_large.add(id(each))
            elif (found := self._price(each.strategy)) and found.fits:
                seen.update(_families(each))
            elif found and not offload_tiers(each.strategy):
                missed[kin] = _SHARE_MISSED_AGAIN * (found.peak_bytes - each.nbytes)

    def _price_compared(self, bounded: list[Candidate]) -> dict[tuple[str, Any], Candidate]:
        unpriced = {}
        for name in COMPARED:
            by_value: dict[Any, list[Candidate]] = defaultdict(list)
            for each in bounded:
                by_value[each.field(name)].append(each)
            for place, (value, own) in enumerate(sorted(by_value.items())):
                if any(getattr(each.strategy, name) == value and each.fits for each in self._estimates):
                    continue
                possible = sorted(
                    (each for each in own if each.may_fit and id(each) not in self._too_large),
                    key=_speed,
                )
                tried = next((each for each in possible if each.nbytes <= _SURE_SHARE * each.budget_bytes), None)
                tried = tried if tried and self._has_plan else min(own, key=_leanness)
                is_wanted = (
                    not self._has_plan
                    or self._is_near(tried)
                    or (name != "zero" and place < 1 + (name == "tp") and bool(possible))
                )
                if not self._estimates or (is_wanted and not self._is_spent):
                    self._price(tried.strategy)
                else:
                    unpriced[name, value] = possible[0] if possible else tried
        return unpriced

    def _price_variants(self) -> None:
        if not (fitting := [each for each in by_merit(self._estimates) if each.fits]):
            return
        base, pinned = self._base, self._pinned
        split = next((each for each in fitting if each.strategy.sequence_parallel), None)
        split = split if split and split.peak_bytes <= _ROOMY_SHARE * split.budget_bytes else None
        if (
            "sequence_parallel" not in pinned
            and not self._is_spent
            and split
            and split.step_seconds < _NEAR * self._fastest
        ):
            self._price(replace(_open(split.strategy, base), sequence_parallel=False))
        first = by_merit(self._estimates)[0]
        leader = _open(first.strategy, base)
        if self._is_spent or first.peak_bytes > _ROOMY_SHARE * first.budget_bytes:
            return
        if "recompute" not in pinned and leader.recompute != "none" and not offload_tiers(leader):
            self._price(replace(leader, recompute="auto"))
        is_waiting = first.prediction.parts["communication"] > TIE * first.step_seconds
        if pinned.isdisjoint({"zero", "overrides"}) and leader.zero == 3 and is_waiting:
            for strategy in _partly_sharded(self._estimator, leader):
                if not (found := self._price(strategy)) or not found.fits:
                    break


def _speed(candidate: Candidate) -> tuple[float, float]:
    return candidate.seconds, candidate.nbytes


def _leanness(candidate: Candidate) -> tuple[Any, ...]:
    return "offload" in candidate.changes, candidate.nbytes, candidate.seconds


def _open(chosen: Strategy, base: Strategy) -> Strategy:
    """Without the choices that the passes made, so that they make them again for a variant."""
    return replace(chosen, bucket_mb=base.bucket_mb, partition=base.partition)


def _families(candidate: Candidate) -> list[tuple[Any, ...]]:
    return [tuple(map(candidate.field, names)) for names in _FAMILIES]


def _partly_sharded(estimator: Estimator, strategy: Strategy) -> Iterator[Strategy]:
    """Stage 2 for some of the blocks, which then need no gathers."""
    stacks = estimator.workload.at(1, compute_dtype(strategy)).stacks
    if stacks:
        for quarters in (1, 2, 3):
            blocks = (stack.block(index) for stack in stacks for index in range(stack.depth * quarters // 4))
            yield replace(strategy, overrides={block: {"zero": 2} for block in blocks})
