"""Calibrate this machine, then compare predicted with measured steps on the race's workloads, on two CPU ranks.

python benchmarks/step_time_accuracy.py [--workload NAME...] [--strategy NAME...]

The table goes to standard output and progress to standard error. The exit status is 1 if an error is over 15%.
"""

import argparse
import gc
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from contenders import AutoparTrainer
from launch import MALLOC_SETTINGS, run_on_ranks
from race import RANKS
from turns import WARMUP_STEPS, announce
from workload import WORKLOADS, build_optimizer

import autopar
from autopar.cli.calibration import calibrate_cluster
from autopar.formats.cluster import write_cluster

TOLERANCE = 0.15
COMMON = {"optimizer": "adamw-fused", "recompute": "none"}
STRATEGIES: dict[str, dict[str, Any]] = {
    **{f"stage-{zero}": {"zero": zero} for zero in range(4)},
    "even": {"zero": 2, "partition": "even"},
    "recompute": {"zero": 2, "recompute": "full"},
    "skip-padding": {"zero": 2, "skip_padding": True},
    "tp": {"tp": 2, "zero": 0, "sequence_parallel": False},
    "sp": {"tp": 2, "zero": 0, "sequence_parallel": True},
}
Case = tuple[str, str]
"""A workload and a strategy."""


def measure(cases: list[Case], rounds: int, cluster_file: Path) -> dict[Case, dict[str, float]]:
    """Write the cluster file, and return the parts of each case's median step."""
    # On these very ranks, so that it sees the allocator settings that the steps see.
    cluster = calibrate_cluster(progress=announce)
    if dist.get_rank() == 0:
        write_cluster(cluster_file, cluster)
    dist.barrier()
    measured = {}
    for name, strategy in cases:
        announce(f"{name}, {strategy}")
        workload, fields = WORKLOADS[name], COMMON | STRATEGIES[strategy]
        batch = workload.batch(dist.get_rank() // fields.get("tp", 1))
        model = autopar.compile(workload.model.build(), fields, example_inputs=batch, cluster=cluster_file)
        trainer = AutoparTrainer(model, build_optimizer(model.parameters()))
        trainer.clips = workload.clips
        for _ in range(WARMUP_STEPS):
            trainer.step(batch)
        # Otherwise a step would pay for a garbage collection over the earlier cases' objects.
        gc.freeze()
        steps = []
        for _ in range(rounds):
            with model.profile() as report:
                trainer.step(batch)
            steps.append(report.seconds)
        measured[name, strategy] = sorted(steps, key=lambda parts: sum(parts.values()))[rounds // 2]
    return measured


def predict(case: Case, cluster_file: Path) -> dict[str, float]:
    workload = WORKLOADS[case[0]]
    plan = autopar.estimate(
        workload.model.build(), COMMON | STRATEGIES[case[1]], workload.batch(0), cluster=cluster_file
    )
    return plan._estimate.prediction.parts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="(default: all)")
    parser.add_argument("--strategy", nargs="+", choices=STRATEGIES, default=["stage-2"], help="(default: stage-2)")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps each (default: 5)")
    parser.add_argument("--malloc", choices=MALLOC_SETTINGS, default="tuned", help="glibc's settings (default: tuned)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    cases = [(name, strategy) for name in arguments.workload for strategy in arguments.strategy]
    with tempfile.TemporaryDirectory() as folder:
        cluster_file = Path(folder, "cluster.toml")
        job = partial(measure, cases, arguments.rounds, cluster_file)
        measured = run_on_ranks(job, ranks=RANKS, malloc=arguments.malloc)[0]
        print(f"```toml\n{cluster_file.read_text()}```\n\nMilliseconds, measured / predicted:\n")
        parts, errors = list(measured[cases[0]]), []
        print(
            f"| Workload | Strategy | Step | Error | {' | '.join(parts)} |\n| --- | --- |{' --: |' * (2 + len(parts))}"
        )
        for case in cases:
            ours, theirs = measured[case], predict(case, cluster_file)
            step, predicted = sum(ours.values()), sum(theirs.values())
            errors.append(abs(error := predicted / step - 1))
            pairs = " | ".join(f"{1e3 * ours[part]:.0f} / {1e3 * theirs[part]:.0f}" for part in parts)
            print(
                f"| {' | '.join(case)} | {1e3 * step:.0f} / {1e3 * predicted:.0f} | {error:+.1%} | {pairs} |",
                flush=True,
            )
    print(f"\nMedian error {statistics.median(errors):.1%}, largest {max(errors):.1%}.")
    return int(max(errors) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
