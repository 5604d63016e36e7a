"""The contenders of the recompute benchmark: measure each one's memory, then time them in turns."""

import gc
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from contenders import Trainer, with_autopar, without_communication
from peak_memory import counting_on_all_threads, highest_total_bytes, live_bytes
from torch import Tensor, fx, nn
from torch._dynamo import lookup_backend
from torch._functorch import config as partitioner_config
from torch.utils.checkpoint import checkpoint
from turns import announce
from workload import Batch, Shape, build_batch, build_llama

from autopar import AutoparError

SHAPE = Shape(2, 256)
COMPILE_BUDGETS = (1.0, 0.5, 0.1)
CHECKPOINT, OURS = "torch.utils.checkpoint", "autopar"
NONE, EVERY_BLOCK = "none", "every block"


@dataclass(frozen=True)
class Settings:
    layers: int
    rounds: int
    intervals: list[int]
    backend: str | None
    with_autopar: bool


@dataclass
class Point:
    system: str
    setting: str
    budget_bytes: int | None = None
    refusal: str | None = None
    peak_bytes: int = 0  # of a whole step, with weights, gradients and optimizer state
    kept_bytes: int = 0  # what forward adds and keeps for backward, with its output
    loss: float = 0.0
    step_seconds: list[float] = field(default_factory=list)


def at_peak_of(setting: str) -> str:
    return f"budget: peak of checkpointing {setting}"


def with_checkpoints(model: nn.Module, interval: int | None) -> Trainer:
    model.config.use_cache = False  # a second run of a block would append to the cache again
    for layer in model.model.layers[::interval] if interval else ():
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return without_communication(model)


def with_torch_compile(model: nn.Module, backend: str, budget: float) -> Trainer:
    # Dynamo does not guard on the budget. It does on the backend, so each budget has a function of its own.
    def compile_graph(graph: fx.GraphModule, inputs: list[Tensor]) -> Any:
        with partitioner_config.patch(activation_memory_budget=budget):
            return lookup_backend(backend)(graph, inputs)

    return without_communication(torch.compile(model, backend=compile_graph, fullgraph=True, dynamic=False))


def warm_up(point: Point, prepare: Callable[[], Trainer], batch: Batch) -> Trainer:
    """Take two untimed steps. The first compiles and creates optimizer state, and the second gives the memory."""
    gc.collect()
    with counting_on_all_threads():
        others_bytes = live_bytes()
        trainer = prepare()
        trainer.step(batch)
        gc.collect()
        resting_bytes, outputs = live_bytes(), []
        forward_bytes = highest_total_bytes(lambda: outputs.append(trainer.model(**batch)))
        point.kept_bytes = live_bytes() - resting_bytes
        # A budget covers a caller who holds the output until the step ends, so every contender is measured that way.
        update_bytes = highest_total_bytes(lambda: trainer.update(outputs[0].loss))
        point.peak_bytes = max(forward_bytes, update_bytes) - others_bytes
    return trainer


def smallest_budget(prepare: Callable[..., Trainer], model: nn.Module, batch: Batch) -> int:
    """Ask for one byte, and read the smallest budget that works from the refusal."""
    try:
        prepare(model, recompute="auto", memory_budget=1).step(batch)
    except AutoparError as error:
        if (named := max(map(int, re.findall(r"memory_budget=(\d+)", str(error))), default=1)) > 1:
            return named
        raise
    raise RuntimeError("autopar accepted a budget of one byte.")


def take_turns(settings: Settings) -> list[Point]:
    batch = build_batch(SHAPE, 0)
    points: list[Point] = []
    running: list[tuple[Point, Trainer]] = []

    def enter(point: Point, prepare: Callable[..., Trainer], **options: Any) -> Point:
        announce(f"warming up {point.system}, {point.setting}")
        points.append(point)
        try:
            running.append((point, warm_up(point, lambda: prepare(build_llama(settings.layers), **options), batch)))
        except AutoparError as error:
            if point.budget_bytes is None:
                raise
            point.refusal = str(error)
        return point

    enter(Point(CHECKPOINT, NONE), with_checkpoints, interval=None)
    checkpointed = [
        enter(Point(CHECKPOINT, EVERY_BLOCK if k == 1 else f"1 block in {k}"), with_checkpoints, interval=k)
        for k in settings.intervals
    ]
    if settings.with_autopar:
        ours = partial(with_autopar, example=batch, optimizer="adamw-fused")
        for mode in (NONE, "selective", "full"):
            enter(Point(OURS, mode), ours, recompute=mode)
        budgets = {at_peak_of(each.setting): each.peak_bytes for each in checkpointed}
        budgets["budget: the smallest"] = smallest_budget(ours, build_llama(settings.layers), batch)
        for setting, budget in budgets.items():
            enter(Point(OURS, setting, budget), ours, recompute="auto", memory_budget=budget)
    for share in COMPILE_BUDGETS if settings.backend else ():
        point = Point(f"torch.compile ({settings.backend})", f"activation_memory_budget={share}")
        enter(point, with_torch_compile, backend=settings.backend, budget=share)

    # Otherwise one contender's turn would pay for a garbage collection over everybody's objects.
    gc.freeze()
    for number in range(settings.rounds):
        announce(f"round {number + 1} of {settings.rounds}")
        for point, trainer in random.Random(number).sample(running, len(running)):
            start = time.perf_counter()
            point.loss = trainer.step(batch)
            point.step_seconds.append(time.perf_counter() - start)
    return points
