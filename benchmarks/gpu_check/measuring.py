"""What the device does during a piece of work. The CPU form has a stand-in for each measure."""

import gc
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.peak_memory import measure_peak_bytes

State = TypeVar("State")
Work = Callable[[], object]
_ATTENTION_PREFIX = "aten::_scaled_dot_product_"


@dataclass(frozen=True, order=True)
class AttentionCall:
    kernel: str
    key_heads: int
    has_dense_mask: bool

    def __str__(self) -> str:
        return f"{self.kernel} with {self.key_heads} key heads and {'a dense' if self.has_dense_mask else 'no'} mask"


def ops_run(work: Work) -> list[Any]:
    """The profiler's events for the ATen ops, on all threads. The host sees those of a GPU too."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        work()
    return list(profiler.events())


def attention_calls(work: Work) -> list[AttentionCall]:
    """The distinct forward calls of fused attention kernels."""
    calls = set()
    for op in ops_run(work):
        if op.name.startswith(_ATTENTION_PREFIX) and not op.name.endswith(("backward", "math")):
            _, key, _, *others = op.input_shapes
            calls.add(AttentionCall(op.name.removeprefix(_ATTENTION_PREFIX), key[1], any(others)))
    return sorted(calls)


def host_waits(work: Work, device: torch.device) -> list[str]:
    """A source line for each time that the host waits for the GPU. On a CPU, an entry for each number that is read."""
    if device.type != "cuda":
        return [op.name for op in ops_run(work) if op.name == "aten::_local_scalar_dense"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


def seconds_per_call(work: Work, device: torch.device, calls: int) -> float:
    """The host may run ahead of the device between the calls, as it does in training."""
    module = torch.get_device_module(device)
    module.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    module.synchronize()
    return (time.perf_counter() - began) / calls


def peak_bytes(build: Callable[[], State], run: Callable[[State], object], device: torch.device) -> tuple[State, int]:
    """`build()`, and the peak during `run(state)` of the tensors that either of them allocated."""
    if device.type != "cuda":
        return measure_peak_bytes(build, run)
    gc.collect()
    before_bytes = torch.cuda.memory_allocated()
    state = build()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    run(state)
    return state, torch.cuda.max_memory_allocated() - before_bytes
