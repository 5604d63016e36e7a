"""One rank's part of the race: contenders take turns, so that a slow spell of the machine falls on all of them."""

import gc
import random
import statistics
import sys
import time
import warnings
from dataclasses import dataclass

import torch.distributed as dist
from contenders import CONTENDERS, Trainer
from peak_memory import measure_peak_bytes
from workload import Batch, Workload

WARMUP_STEPS = 2


@dataclass(frozen=True)
class Measurement:
    step_seconds: list[float]
    peak_bytes: int
    losses: list[float]  # by rank
    collectives: int | None

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.step_seconds)

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)


def take_turns(names: list[str], workload: Workload, rounds: int) -> dict[str, Measurement]:
    # DeepSpeed calls deprecated collectives, and torch would warn again in the middle of every step.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed")
    batches = {name: CONTENDERS[name].batch(workload) for name in names}
    trainers, peak_bytes = {}, {}
    for name in names:
        announce(f"{workload}: warming up {name}")
        trainers[name], peak_bytes[name] = warm_up(name, workload, batches[name])

    # Otherwise one contender's turn would pay for a garbage collection over everybody's objects.
    gc.freeze()
    seconds: dict[str, list[float]] = {name: [] for name in names}
    losses = {}
    for number in range(rounds):
        announce(f"{workload}: round {number + 1} of {rounds}")
        # A new order each round, the same on all ranks, so that nobody always inherits the same heap and caches.
        for name in random.Random(number).sample(names, len(names)):
            dist.barrier()
            start = time.perf_counter()
            losses[name] = trainers[name].step(batches[name])
            trainers[name].finish()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)

    return {
        name: Measurement(seconds[name], peak_bytes[name], [losses[name]], trainers[name].collectives_per_step())
        for name in names
    }


def warm_up(name: str, workload: Workload, batch: Batch) -> tuple[Trainer, int]:
    """Take two untimed steps. The first compiles and creates optimizer state, and the second gives the peak memory."""

    def build() -> Trainer:
        contender, model = CONTENDERS[name], workload.model.build()
        trainer = contender.prepare(model, batch) if contender.needs_example else contender.prepare(model)
        trainer.clips = workload.clips
        trainer.step(batch)
        return trainer

    return measure_peak_bytes(build, lambda trainer: (trainer.step(batch), trainer.finish()))


def merge_ranks(measurements: list[Measurement]) -> Measurement:
    """Take the slowest rank of each round, the fullest rank, and every rank's loss."""
    return Measurement(
        step_seconds=[max(times) for times in zip(*(each.step_seconds for each in measurements), strict=True)],
        peak_bytes=max(each.peak_bytes for each in measurements),
        losses=[each.loss for each in measurements],
        collectives=measurements[0].collectives,
    )


def announce(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, file=sys.stderr, flush=True)
