"""Follow one rank through the steps of a block, and sum them up."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autopar.capture.call import Call
from autopar.capture.traced import Trace
from autopar.compiler.engine import Engine
from autopar.cost_models.optimizers import OPTIMIZERS
from autopar.runtime.comm.stopwatch import Span, Stopwatch
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.torch_private import pytree

PARTS = ("compute", "communication", "optimizer", "host")


@dataclass
class _Step:
    calls: int = 0
    tokens: int = 0
    has_compiled: bool = False
    has_updated: bool = False
    is_eager: bool = False


@dataclass(frozen=True)
class Measured:
    """One rank's mean step."""

    steps: int
    left_out: int
    """The steps that traced or compiled something."""
    seconds: Mapping[str, float]
    """By part. They add up to the step."""
    calls: float
    tokens: float
    memory_bytes: Mapping[str, int]
    peak_bytes: int | None
    """Only a GPU's allocator keeps one."""


class Meter:
    """A step lasts from the end of one optimizer step to the end of the next. Without an optimizer, each `train_step`
    or call is one."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._device = engine, engine.world.device
        self._steps = [_Step()]
        self._stack = ExitStack()
        self._owned = set(map(id, engine.weights.parameters))
        self._stepping: list[Optimizer] = []
        self._memory: Counter[str] = Counter()
        self._optimizers: dict[int, int] = {}
        self._kept: list[tuple[weakref.ref[Any], int]] = []
        self._saved_bytes: dict[Any, int] = {}
        self._compiled = engine.compilations
        self.stopwatch = Stopwatch(self._device, self._on_saved)
        self.latest: tuple[Trace, Call] | None = None
        """The latest training call that ran a graph."""
        self.optimizer: str | None = None
        """Its name in a strategy, if it has one."""

    def start(self) -> None:
        engine = self._engine
        engine.world.stopwatch, engine.observer = self.stopwatch, self._on_call
        self._stack.callback(setattr, engine.world, "stopwatch", None)
        self._stack.callback(setattr, engine, "observer", None)
        self._stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._stack.enter_context(register_optimizer_step_post_hook(self._after_update))
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def stop(self) -> None:
        self._mark("end")
        self._stack.close()

    def _mark(self, name: str) -> None:
        self.stopwatch.begin("mark", name)
        self.stopwatch.end()

    def _on_call(self, inputs: Any, traced: tuple[Trace, Call] | None) -> None:
        if not torch.is_grad_enabled() or self._engine.session.is_idle or self.stopwatch.is_full:
            return
        if self._steps[-1].has_updated:
            self._steps.append(_Step())
            self._mark("next step")
        step, self.latest = self._steps[-1], traced or self.latest
        tensors = (each for each in pytree.tree_leaves(inputs) if isinstance(each, torch.Tensor) and each.ndim)
        if (first := next(tensors, None)) is not None:
            step.tokens += first.numel() if first.ndim == 2 and not first.is_floating_point() else len(first)
        step.calls += 1
        step.is_eager |= traced is None
        self._note_compilations()

    def _note_compilations(self) -> None:
        self._steps[-1].has_compiled |= self._engine.compilations != self._compiled
        self._compiled = self._engine.compilations

    def _on_saved(self, state: Any, saved: Mapping[str, Any]) -> None:
        """Adding up the storages is slow beside a small step, so it is done once for each size."""
        if (key := (id(state.schedule), *state.sizes.values())) not in self._saved_bytes:
            self._saved_bytes[key] = _bytes(saved.values(), self._device, self._engine.weights.storages())
        self._kept = [*(each for each in self._kept if each[0]()), (weakref.ref(state), self._saved_bytes[key])]
        waiting = sum(nbytes for held, nbytes in self._kept if (each := held()) and not each.has_run_backward)
        self._memory["saved activations"] = max(self._memory["saved activations"], waiting)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if self._stepping or self._owned.isdisjoint(map(id, parameters)):
            return None
        self._stepping.append(optimizer)
        self._begin_update(optimizer)
        closure = kwargs.get("closure", args[1] if args[1:] else None)

        def outside_the_update() -> Any:
            self.stopwatch.end()
            try:
                return closure()
            finally:
                self._begin_update(optimizer)

        return None if closure is None else (args[:1], kwargs | {"closure": outside_the_update})

    def _begin_update(self, optimizer: Optimizer) -> None:
        if not self._optimizers:
            self._memory["gradients"] = self._gradient_bytes()
        self.stopwatch.begin("optimizer", type(optimizer).__name__)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self._stepping:
            return
        self._stepping.clear()
        self.stopwatch.end()
        self._steps[-1].has_updated = self._steps[-1].calls > 0
        self._note_compilations()
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = _bytes(pytree.tree_leaves(list(optimizer.state.values())), self._device)
            name = type(optimizer).__name__.lower()
            name += "-momentum" * (name == "sgd" and bool(optimizer.defaults.get("momentum")))
            names = (f"{name}-fused" if optimizer.defaults.get("fused") else name, name)
            self.optimizer = next((each for each in names if each in OPTIMIZERS), None)

    def _gradient_bytes(self) -> int:
        return _bytes((each.grad for each in self._engine.weights.parameters), self._device)

    def measured(self, spans: list[Span]) -> Measured | None:
        """None if the block had no training call."""
        steps, edges = self._bounded_steps(spans)
        if not steps:
            return None
        steady = [index for index, each in enumerate(steps) if not each.has_compiled] or range(len(steps))
        seconds: dict[str, float] = dict.fromkeys(PARTS, 0.0)
        index = 0
        for span in (each for each in spans if each.kind in PARTS and each.start < edges[-1]):
            while span.start >= edges[index + 1]:
                index += 1
            seconds[span.kind] += span.own_seconds * (index in steady)
        rest = sum(edges[each + 1] - edges[each] for each in steady) - sum(seconds.values())
        # An eager call is ordinary autograd, in which kernels cannot be told from the Python around them.
        seconds["compute" if any(steps[each].is_eager for each in steady) else "host"] += rest
        memory = {
            "weights": sum(self._engine.weights.storages().values()),
            "gradients": self._memory["gradients"] or self._gradient_bytes(),
            "optimizer": sum(self._optimizers.values()),
            "saved activations": self._memory["saved activations"],
        }
        return Measured(
            len(steady),
            len(steps) - len(steady),
            {part: each / len(steady) for part, each in seconds.items()},
            sum(steps[each].calls for each in steady) / len(steady),
            sum(steps[each].tokens for each in steady) / len(steady),
            memory,
            torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else None,
        )

    def _bounded_steps(self, spans: list[Span]) -> tuple[list[_Step], list[float]]:
        """With the moments between them. What follows the last optimizer step belongs to none."""
        edges, updated = [0.0], 0.0
        for span in spans:
            if span.kind == "optimizer":
                updated = span.stop
            elif span.kind == "mark" and updated > edges[-1]:
                edges.append(updated)
        if self._steps[0].has_updated or not self._steps[0].calls:
            steps = [each for each in self._steps if each.has_updated][: len(edges) - 1]
            return steps, edges[: len(steps) + 1]
        whole, end = self._steps[0], spans[-1].stop
        count = max(1, whole.calls // self._engine.resolution.strategy.micro_batches)
        step = _Step(whole.calls // count, whole.tokens // count, is_eager=whole.is_eager)
        return list(itertools.repeat(step, count)), [end * each / count for each in range(count + 1)]


def _bytes(values: Iterable[Any], device: torch.device, known: Mapping[int, int] | None = None) -> int:
    """Of the whole storages on the device, each once, other than those that are `known` by their address."""
    local = (each.shard.local if isinstance(each, ShardedTensor) else each for each in values)
    tensors = (
        each for each in local if isinstance(each, torch.Tensor) and each.device == device and not each.is_sparse
    )
    storages = {(storage := each.untyped_storage()).data_ptr(): storage.nbytes() for each in tensors}
    return sum(nbytes for address, nbytes in storages.items() if address not in (known or ()))
