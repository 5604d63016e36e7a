"""Calibrate this machine, then compare predicted with measured step times on two CPU ranks of one thread.

python benchmarks/step_time_accuracy.py

The table goes to standard output and progress to standard error. The exit status is 1 if an error is over 15%.
"""

import argparse
import gc
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from contenders import Trainer
from launch import MALLOC_SETTINGS, run_on_ranks
from race import RANKS, parse_shape
from turns import WARMUP_STEPS, announce
from workload import Shape, build_batch, build_llama, build_optimizer

import autopar
from autopar.cli.calibration import calibrate_cluster
from autopar.formats.cluster import write_cluster

LAYERS = 4
TOLERANCE = 0.15
COMMON = {"optimizer": "adamw-fused", "recompute": "none"}
STRATEGIES: dict[str, dict[str, Any]] = {
    **{f"stage {zero}": {"zero": zero} for zero in range(4)},
    "stage 2, even": {"zero": 2, "partition": "even"},
    "stage 3, even": {"zero": 3, "partition": "even"},
    "stage 2, full recompute": {"zero": 2, "recompute": "full"},
    "tp=2": {"tp": 2, "zero": 0, "sequence_parallel": False},
    "tp=2, sequence parallel": {"tp": 2, "zero": 0, "sequence_parallel": True},
}


def take_turns(shape: Shape, rounds: int, cluster_file: Path) -> dict[str, list[float]]:
    """Write the cluster file, and return this rank's step times under each strategy."""
    # On these very ranks, so that it sees the allocator settings that the steps see.
    cluster = calibrate_cluster(progress=announce)
    if dist.get_rank() == 0:
        write_cluster(cluster_file, cluster)
    dist.barrier()

    steps = {}
    for name, fields in STRATEGIES.items():
        announce(f"warming up {name}")
        batch = build_batch(shape, dist.get_rank() // fields.get("tp", 1))
        model = autopar.compile(
            build_llama(LAYERS),
            COMMON | fields,
            example_inputs=batch,
            cluster=cluster_file,
        )
        steps[name] = partial(Trainer(model, build_optimizer(model.parameters())).step, batch)
        for _ in range(WARMUP_STEPS):
            steps[name]()

    # Otherwise one strategy's turn would pay for a garbage collection over everybody's objects.
    gc.freeze()
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        announce(f"round {number + 1} of {rounds}")
        for name in random.Random(number).sample(list(steps), len(steps)):
            dist.barrier()
            start = time.perf_counter()
            steps[name]()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def predict(fields: dict[str, Any], shape: Shape, cluster_file: Path) -> float:
    batch = build_batch(shape, 0)
    strategy, inputs = autopar.Strategy(**COMMON | fields), batch
    return autopar.estimate(build_llama(LAYERS), strategy, inputs, cluster=cluster_file).step_seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=parse_shape, default=Shape(2, 256), help="per rank (default: 2x256)")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps each (default: 5)")
    parser.add_argument("--malloc", choices=MALLOC_SETTINGS, default="tuned", help="glibc's settings (default: tuned)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        cluster_file = Path(folder, "cluster.toml")
        job = partial(take_turns, arguments.shape, arguments.rounds, cluster_file)
        by_rank = run_on_ranks(job, ranks=RANKS, malloc=arguments.malloc)
        print(f"```toml\n{cluster_file.read_text()}```\n")
        print("| Strategy | Measured, ms | Range, ms | Predicted, ms | Error |\n| --- | ---: | ---: | ---: | ---: |")
        errors = []
        for name, fields in STRATEGIES.items():
            times = [1e3 * max(each) for each in zip(*(rank[name] for rank in by_rank), strict=True)]
            measured, predicted = statistics.median(times), 1e3 * predict(fields, arguments.shape, cluster_file)
            errors.append(abs(error := predicted / measured - 1))
            spread = f"{min(times):.0f} to {max(times):.0f}"
            print(f"| {name} | {measured:.0f} | {spread} | {predicted:.0f} | {error:+.1%} |", flush=True)
    print(f"\nMedian error {statistics.median(errors):.1%}, largest {max(errors):.1%}.")
    return int(max(errors) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
