"""Predict two gains that Paddle published, for what `compile` emits on a GPT of the same size.

The reports do not name every setting, so each line says which were assumed.
"""

from dataclasses import replace
from functools import cache
from typing import Any

from autopar.cost_models.hardware import Cluster
from autopar.planner.estimator import Estimate, Estimator
from autopar.strategy import Strategy

from .model import Shape, workload_of

_LENGTH, _BATCH = 1024, 8
_workload = cache(workload_of)


def _estimate(hidden: int, layers: int, cluster: Cluster, **fields: Any) -> Estimate:
    shape = Shape("gpt", hidden, hidden // 128, hidden // 128, 4 * hidden, 50304, flash=False)
    dp = cluster.devices // fields.get("tp", 1)
    strategy = Strategy(dp=dp, shard_size=dp, optimizer="adamw-fused", sequence_parallel=False)
    return Estimator(_workload(shape, layers, _LENGTH), cluster).exactly(replace(strategy, **fields), _BATCH)


def _report(subject: str, before: Estimate, after: Estimate, published: str) -> None:
    gain = before.step_seconds / after.step_seconds - 1
    print(f"| {subject} | {before.step_seconds:.3f} s | {after.step_seconds:.3f} s | {gain:+.1%} | {published} |")


def main() -> None:
    print("| Change | Before | After | Predicted gain | Published |")
    for gpu in ("a100-80gb", "v100-32gb"):
        for gpus, published in ((8, "+5.3%"), (16, "+3.2%")):
            cluster = Cluster.load(f"{gpus}x{gpu}")
            greedy = _estimate(4096, 32, cluster, zero=2, recompute="full", partition="greedy", bucket_mb=0)
            ordered = _estimate(4096, 32, cluster, zero=2, recompute="full", partition="construction")
            _report(f"6.7B, stage 2, greedy to ordered and bucketed, {gpus}x{gpu}", greedy, ordered, published)
        for recompute in ("none", "full"):
            cluster = Cluster.load(f"8x{gpu}")
            before, after = (
                _estimate(2048, 24, cluster, tp=8, zero=0, recompute=recompute, sequence_parallel=each)
                for each in (False, True)
            )
            _report(f"1.3B, tp=8, sequence parallelism, recompute {recompute}, 8x{gpu}", before, after, "about +10%")


if __name__ == "__main__":
    main()
