"""Why the obvious alternatives lose, and what to change when nothing fits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autopar.errors import AutoparError
from autopar.ir.listing import format_bytes, format_seconds
from autopar.planner.estimator import Estimate, Estimator
from autopar.planner.formulas import formulas
from autopar.planner.search import search

_SEARCHED = ("micro_batches", "recompute", "zero", "shard_size", "partition", "sequence_parallel", "tp", "dp")
_MOST_DOUBLINGS = 8


def alternatives(ranked: Sequence[Estimate]) -> Iterator[str]:
    """The best plan at each other ZeRO stage and tensor-parallel degree, and without recomputation."""
    best = ranked[0]
    for name in ("zero", "tp", "recompute"):
        firsts = {getattr(each.strategy, name): each for each in reversed(ranked)}
        for value, rival in sorted(firsts.items()):
            if rival is not best and (name != "recompute" or value in ("none", "full")):
                yield f"{name}={value}: {_verdict(rival, best)}"


def _verdict(rival: Estimate, best: Estimate) -> str:
    if not rival.fits:
        kind, nbytes = max(rival.memory_bytes.items(), key=lambda each: each[1])
        needs = f"needs {format_bytes(rival.peak_bytes)} of {format_bytes(rival.budget_bytes)}"
        return f"{needs}, {format_bytes(nbytes)} of it {kind}"
    lost, computing = rival.step_seconds - best.step_seconds, rival.compute_seconds - best.compute_seconds
    cause = f"computes {format_seconds(computing)} longer"
    if computing < lost / 2:
        cause = f"waits {format_seconds(lost - computing)} longer for communication"
    return f"{lost / best.step_seconds:.1%} slower; it {cause}"


def remedies(estimator: Estimator, leanest: Estimate, global_batch: int, fixed: Mapping[str, Any]) -> Iterator[str]:
    """Single changes that make a plan fit, from the smallest to the largest. Each has been priced."""
    for name in (each for each in _SEARCHED if each in fixed):
        freed = search(estimator, global_batch, {key: value for key, value in fixed.items() if key != name}).ranked[0]
        if freed.fits:
            yield f"{name}={getattr(freed.strategy, name)!r} instead of {fixed[name]!r}"
    if length := formulas(leanest).largest("seq"):
        yield f"sequences of at most {length} tokens"
    strategy, cluster = leanest.strategy, leanest.cluster
    for factor in (2**each for each in range(1, _MOST_DOUBLINGS + 1)):
        dp = (strategy.dp or 1) * factor
        samples = max(1, global_batch // dp)
        wider = replace(
            strategy,
            dp=dp,
            shard_size=dp,
            zero=3,
            micro_batches=samples,
            bucket_mb="auto",
            partition=fixed.get("partition", "auto"),
        )
        try:
            fits = estimator.on(replace(cluster, devices=cluster.devices * factor)).estimate(wider, samples).fits
        except AutoparError:
            break
        if fits:
            batch = f" and a global batch of {samples * dp}" if samples * dp != global_batch else ""
            yield f"{cluster.devices * factor} devices{batch}, with zero=3"
            break
    yield f"{format_bytes(leanest.peak_bytes)} of usable memory per device"
