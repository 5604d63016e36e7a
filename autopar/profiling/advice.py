"""The few changes that would shorten the measured step most."""

import statistics
from collections.abc import Iterator, Sequence

import torch

from autopar.ir.listing import format_seconds
from autopar.planner.estimator import product_dtype
from autopar.profiling.expectation import Expectation
from autopar.profiling.measuring import Measured

_MOST = 3
_WORTHWHILE = 0.03
"""Of the step."""


def advice(ranks: Sequence[Measured], slowest: int, expected: Expectation | None) -> list[str]:
    changes = [*_measured(ranks, slowest), *(_predicted(expected) if expected else ())]
    if expected is None:
        changes.append((1.0, "The calls ran eagerly, so nothing was planned. model.explain() says why."))
    return [text for share, text in sorted(changes, reverse=True) if share >= _WORTHWHILE][:_MOST]


def busy_seconds(rank: Measured) -> float:
    return sum(rank.seconds.values()) - rank.seconds["communication"]


def _measured(ranks: Sequence[Measured], slowest: int) -> Iterator[tuple[float, str]]:
    own, step = ranks[slowest].seconds, sum(ranks[slowest].seconds.values())
    others = [busy_seconds(each) for index, each in enumerate(ranks) if index != slowest]
    if others and (late := busy_seconds(ranks[slowest]) - statistics.median(others)) > 0:
        text = f"Rank {slowest} works {format_seconds(late)} longer than the others, who wait for it."
        yield late / step, f"{text} Look at its device, and at its share of the work: up to {late / step:.0%}."
    share = own["host"] / step
    # Some of it is in every step.
    yield (
        share / 2,
        f"Shorten what runs between the graphs, such as loading data, clipping and logging: up to {share:.0%}.",
    )


def _predicted(expected: Expectation) -> Iterator[tuple[float, str]]:
    best: dict[tuple[str, ...], tuple[float, str]] = {}
    for change, share in expected.savings():
        name, value = next(iter(change.items()))
        action = "Make the optimizer with fused=True" if name == "optimizer" else f"Set {name}={value!r}"
        best[tuple(change)] = max(
            best.get(tuple(change), (0.0, "")), (share, f"{action}: predicted to save {share:.0%}.")
        )
    yield from best.values()
    prediction, strategy = expected.prediction, expected.resolution.strategy
    shares = {cause: seconds / prediction.step_seconds for cause, seconds in prediction.parts.items()}
    if expected.resolution.cluster.backend == "nccl":
        if product_dtype(strategy, expected.program) is torch.float32:
            yield shares["compute"] / 2, "Set precision='bf16': the products run in fp32, several times slower."
        waiting = f"the GPU is predicted to wait {shares['host']:.0%} of the step for launches."
        yield shares["host"], f"Use larger micro-batches, or compiler='inductor': {waiting}"
    yield shares["bubble"] / 2, f"Use more micro-batches: the pipeline is idle for {shares['bubble']:.0%} of the step."
