"""Estimates as a table for the terminal."""

from collections.abc import Sequence

from autopar.ir.listing import format_seconds
from autopar.planner.estimator import Estimate
from autopar.report.candidates import pipeline_label
from autopar.strategy import offload_tiers

_KINDS = {
    "weights": "weights",
    "gradients": "grads",
    "optimizer": "optim",
    "activations": "activ",
    "communication": "comm",
}


def plan_table(estimates: Sequence[Estimate]) -> str:
    """Plain aligned text, so that nothing is cut off in a narrow terminal or a pipe."""
    rows = [
        [
            "#",
            "dp",
            "tp",
            "pp",
            "zero",
            "partition",
            "recompute",
            "micro",
            "step",
            "tokens/s",
            "util",
            "GiB",
            *_KINDS.values(),
        ]
    ]
    for number, each in enumerate(estimates, 1):
        strategy = each.strategy
        group = f"/{strategy.shard_size}" if strategy.zero and strategy.shard_size != strategy.dp else ""
        rows.append(
            [
                str(number),
                str(strategy.dp),
                f"{strategy.tp}{'+sp' if strategy.sequence_parallel else ''}",
                pipeline_label(strategy),
                f"{strategy.zero}{group}{'*' if strategy.overrides else ''}",
                strategy.partition,
                strategy.recompute,
                f"{strategy.micro_batches}x{each.samples}",
                format_seconds(each.step_seconds),
                f"{each.tokens / each.step_seconds:,.0f}",
                f"{each.utilisation:.0%}",
                *(
                    f"{nbytes / 2**30:.2f}"
                    for nbytes in (each.peak_bytes, *map(each.prediction.memory_bytes.__getitem__, _KINDS))
                ),
            ]
        )
    if any(each.prediction.stored_bytes for each in estimates):
        rows[0].append("offloaded")
        for row, each in zip(rows[1:], estimates, strict=True):
            tiers = "+".join(sorted(offload_tiers(each.strategy)))
            row.append(f"{each.prediction.stored_bytes / 2**30:.2f} {tiers}" if each.prediction.stored_bytes else "-")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    legend = (
        "pp 4x2: interleaved, with 2 stages a rank; pp 4: 1f1b;\n"
        "zero 3/8: sharded in groups of 8; *: per-block overrides; micro: micro-batches x sequences in each;\n"
        "util: share of the sustained matrix rate; GiB: the heaviest rank's peak, then by kind"
    )
    return "\n".join(("", *lines, "", legend))
