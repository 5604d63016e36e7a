"""Why the obvious alternatives lose, and what to change when nothing fits."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from autopar.errors import AutoparError
from autopar.ir.listing import format_bytes, format_seconds
from autopar.planner.estimator import Estimate, Estimator
from autopar.planner.formulas import formulas
from autopar.planner.search import COMPARED, Found, search
from autopar.planner.search.candidates import Candidate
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
_SEARCHED += ("schedule", "tp", "pp", "cp", "ep", "dp", "offload")
_MOST_DOUBLINGS = 8
_CAUSES = {
    "compute": "computes {} longer",
    "communication": "waits {} longer for communication",
    "bubble": "waits {} longer for other stages",
    "offload": "waits {} longer for offloaded state",
    "optimizer": "spends {} longer in the optimizer",
    "host": "waits {} longer for the host to launch kernels",
    "slow ranks": "waits {} longer for the slowest rank",
}


def alternatives(found: Found) -> Iterator[str]:
    """The best plan at each other ZeRO stage and degree, and with and without recomputation and offload."""
    best = found.ranked[0]
    for name in (*COMPARED, "recompute", "offload"):
        firsts = {getattr(each.strategy, name): each for each in reversed(found.ranked)}
        verdicts = {value: _verdict(rival, best) for value, rival in firsts.items() if rival is not best}
        verdicts |= {value: _bound(each, best) for (field, value), each in found.unpriced.items() if field == name}
        for value in sorted(verdicts, key=lambda each: (each is not None, each)):
            if name != "recompute" or value == "none" or (value == "full" and firsts[value].fits):
                yield f"{name}={value}: {verdicts[value]}"


def _bound(rival: Candidate, best: Estimate) -> str:
    if not rival.may_fit:
        return f"needs at least {format_bytes(rival.nbytes)} of {format_bytes(rival.budget_bytes)}"
    lost = rival.seconds / best.step_seconds - 1
    return f"at least {lost:.0%} slower, even with perfect overlap" if lost >= 0.01 else "not reached by the search"


def _verdict(rival: Estimate, best: Estimate) -> str:
    if rival.overflows_host:
        host = rival.cluster.device.host_memory_bytes
        stored = format_bytes(rival.prediction.stored_bytes)
        return f"needs {stored} of host memory per device, which has {format_bytes(host)}"
    if not rival.fits:
        kind, nbytes = max(rival.prediction.memory_bytes.items(), key=lambda each: each[1])
        needs = f"needs {format_bytes(rival.peak_bytes)} of {format_bytes(rival.budget_bytes)}"
        return f"{needs}, {format_bytes(nbytes)} of it {kind}"
    extra = {cause: seconds - best.prediction.parts[cause] for cause, seconds in rival.prediction.parts.items()}
    cause = max(extra, key=extra.__getitem__)
    slower = f"{rival.step_seconds / best.step_seconds - 1:.1%} slower{', a tie' if rival.ties_with(best) else ''}"
    paged = f", with offload={rival.strategy.offload}" if rival.strategy.offload and not best.strategy.offload else ""
    return f"{slower}; it {_CAUSES[cause].format(format_seconds(extra[cause]))}{paged}"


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
            shard_size=dp * strategy.cp,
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
