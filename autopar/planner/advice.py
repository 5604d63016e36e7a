"""Why the obvious alternatives lose, and what to change when nothing fits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autopar.errors import AutoparError
from autopar.ir.listing import format_bytes, format_seconds
from autopar.planner.estimator import Estimate, Estimator
from autopar.planner.formulas import formulas
from autopar.planner.search import search
from autopar.strategy import compute_dtype

_SEARCHED: tuple[str, ...] = (
    "micro_batches",
    "recompute",
    "zero",
    "shard_size",
    "partition",
    "sequence_parallel",
    "virtual_stages",
)
_SEARCHED += ("schedule", "tp", "pp", "dp", "offload")
_MOST_DOUBLINGS = 8


def alternatives(ranked: Sequence[Estimate]) -> Iterator[str]:
    """The best plan at each other ZeRO stage and degree, and with and without recomputation and offload."""
    best = ranked[0]
    for name in ("zero", "tp", "pp", "recompute", "offload"):
        firsts = {getattr(each.strategy, name): each for each in reversed(ranked)}
        for value, rival in sorted(firsts.items(), key=lambda each: (each[0] is not None, each[0])):
            if rival is not best and (name != "recompute" or value in ("none", "full")):
                yield f"{name}={value}: {_verdict(rival, best)}"


def _verdict(rival: Estimate, best: Estimate) -> str:
    if rival.overflows_host:
        host = rival.cluster.device.host_memory_bytes
        stored = format_bytes(rival.prediction.stored_bytes)
        return f"needs {stored} of host memory per device, which has {format_bytes(host)}"
    if not rival.fits:
        kind, nbytes = max(rival.prediction.memory_bytes.items(), key=lambda each: each[1])
        needs = f"needs {format_bytes(rival.peak_bytes)} of {format_bytes(rival.budget_bytes)}"
        return f"{needs}, {format_bytes(nbytes)} of it {kind}"
    lost, computing = (
        rival.step_seconds - best.step_seconds,
        rival.prediction.compute_seconds - best.prediction.compute_seconds,
    )
    idling, moving = (
        rival.prediction.bubble_seconds - best.prediction.bubble_seconds,
        rival.prediction.offload_seconds - best.prediction.offload_seconds,
    )
    causes = {
        "computes {} longer": computing,
        "waits {} longer for communication": lost - computing - idling - moving,
        "waits {} longer for other stages": idling,
        "waits {} longer for offloaded state": moving,
    }
    text = max(causes, key=causes.__getitem__)
    cause = text.format(format_seconds(causes[text]))
    return f"{lost / best.step_seconds:.1%} slower; it {cause}"


def remedies(estimator: Estimator, leanest: Estimate, global_batch: int, fixed: Mapping[str, Any]) -> Iterator[str]:
    """Single changes that make a plan fit, from the smallest to the largest. Each has been priced."""
    for name in (each for each in _SEARCHED if each in fixed):
        freeing = (name, "virtual_stages") if name == "schedule" else (name,)
        rest = {key: value for key, value in fixed.items() if key not in freeing}
        if (freed := search(estimator, global_batch, rest).ranked[0]).fits:
            yield f"{name}={getattr(freed.strategy, name)!r} instead of {fixed[name]!r}"
    obstacle = estimator.workload.obstacle_to_cutting(compute_dtype(leanest.strategy))
    if obstacle and "micro_batches" not in fixed:
        count = global_batch // (leanest.strategy.dp or 1)
        if count > 1 and estimator.estimate(replace(leanest.strategy, micro_batches=count), count).fits:
            yield f"pinning micro_batches={count}, which may change the result: {obstacle}"
    if length := formulas(leanest).largest("seq"):
        yield f"sequences of at most {length} tokens"
    strategy, cluster = leanest.strategy, leanest.cluster
    if strategy.offload != "disk":
        on_disk = replace(strategy, offload="disk", memory_budget=leanest.budget_bytes)
        if (found := estimator.estimate(on_disk, global_batch // (strategy.dp or 1))).fits:
            needs = f"{format_bytes(found.prediction.stored_bytes)} of disk per device"
            yield f"offload='disk', with {needs} and {format_seconds(found.step_seconds)} a step"
    for factor in (2**each for each in range(1, _MOST_DOUBLINGS + 1)):
        dp = (strategy.dp or 1) * factor
        samples = max(1, global_batch // dp)
        wider = replace(
            strategy,
            dp=dp,
            shard_size=dp,
            zero=3,
            micro_batches=min(samples, strategy.micro_batches) if obstacle else samples,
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
    if not leanest.overflows_host:
        yield f"{format_bytes(leanest.peak_bytes)} of usable memory per device"
    elif leanest.peak_bytes <= leanest.budget_bytes:
        yield f"{format_bytes(leanest.prediction.stored_bytes)} of host memory per device"
