"""Measure what `ep` and `cp` save in memory, and what the zero-bubble schedule saves in time.

python benchmarks/axes.py
python benchmarks/axes.py --only context
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from launch import run_on_ranks
from peak_memory import measure_peak_bytes
from workload import WORKLOADS, Batch, Llama, Shape, build_batch, build_optimizer

import autopar

LONG = Llama(layers=4, hidden=128, mlp=384, heads=8, vocabulary=512, use_cache=False)
LENGTH, LONGER = 2048, 3.5
MICRO_BATCHES, ROUNDS = 4, 7


def experts() -> str:
    workload = WORKLOADS["experts"]
    model = autopar.compile(workload.model.build(), {"ep": 2, "zero": 0}, example_inputs=workload.batch(0))
    weights = [each for name, each in model.named_parameters() if ".experts." in name]
    held = sum(each.shard.local.untyped_storage().nbytes() for each in weights) / sum(each.nbytes for each in weights)
    return f"At ep=2 a rank stores {held:.3f} of the experts' weights."


def activation_bytes(strategy: dict[str, Any], length: int) -> int:
    """The peak of a forward and backward, less that of a very short one."""

    def step(batch: Batch, model: Any) -> None:
        model(**batch).loss.backward()
        model.zero_grad()

    def build() -> Any:
        model = autopar.compile(LONG.build(), strategy | {"zero": 0, "recompute": "none"}, example_inputs=batches[0])
        for batch in batches:
            step(batch, model)
        return model

    batches = [build_batch(Shape(1, each), 0, LONG.vocabulary) for each in (length, 8)]
    model = build()
    long, short = (measure_peak_bytes(lambda: model, partial(step, each))[1] for each in batches)
    return long - short


def context() -> str:
    whole, split = activation_bytes({}, LENGTH), activation_bytes({"cp": 4}, LENGTH)
    longer = activation_bytes({"cp": 4}, int(LONGER * LENGTH))
    return (
        f"{LENGTH} tokens take {whole / 2**20:.1f} MiB of activations. At cp=4 they take {split / whole:.3f} of that, "
        f"and {LONGER} times as many take {longer / whole:.3f}."
    )


def pipeline() -> str:
    batch, seconds = build_batch(Shape(MICRO_BATCHES, 128), 0), dict[str, list[float]]()
    models = {
        name: autopar.compile(
            Llama().build(), {"pp": 2, "micro_batches": MICRO_BATCHES, "schedule": name}, example_inputs=batch
        )
        for name in ("1f1b", "zero_bubble")
    }
    optimizers = {name: build_optimizer(model.parameters()) for name, model in models.items()}
    for _ in range(1 + ROUNDS):
        for name, model in models.items():
            dist.barrier()
            start = time.perf_counter()
            model.train_step(batch)
            optimizers[name].step()
            optimizers[name].zero_grad()
            dist.barrier()
            seconds.setdefault(name, []).append(time.perf_counter() - start)
    plain, filled = (statistics.median(each[1:]) for each in seconds.values())
    return (
        f"With {MICRO_BATCHES} micro-batches on two stages, zero_bubble is {plain / filled:.2f} times as fast as 1f1b."
    )


PARTS: dict[str, tuple[Callable[[], str], int]] = {
    "experts": (experts, 2),
    "context": (context, 4),
    "pipeline": (pipeline, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    for name in parser.parse_args().only:
        job, ranks = PARTS[name]
        print(run_on_ranks(job, ranks=ranks, malloc="tuned")[0], flush=True)


if __name__ == "__main__":
    main()
