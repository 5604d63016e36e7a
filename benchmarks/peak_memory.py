"""Peak bytes of live CPU tensors, from the allocator events of torch's profiler.

Unlike the resident set size, this leaves out imported code, the allocator's free lists and whatever the process held
before, so systems can be measured one after another in one process. It also leaves out memory that is not a tensor's,
such as Python objects and gloo's own scratch space.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
from torch._C._profiler import _ExtraFields_Allocation

State = TypeVar("State")


def measure_peak_bytes(build: Callable[[], State], run: Callable[[State], object]) -> tuple[State, int]:
    """Return `build()` and the peak during `run(state)`, counting all tensors that either of them allocated.

    What `build` keeps (weights, optimizer state, buffers) counts, and what it frees again does not. To measure steady
    training, end `build` with a first step.
    """
    gc.collect()
    with counting_on_all_threads():
        before_bytes = live_bytes()
        state = build()
        gc.collect()
        return state, highest_total_bytes(lambda: run(state)) - before_bytes


@contextmanager
def counting_on_all_threads() -> Iterator[None]:
    """Make the CPU allocator keep its running total everywhere, not only on a thread that is being profiled.

    Gloo's threads often drop the last reference to a buffer. The profiler alone misses those frees, and every such
    buffer would look like a leak. The switch has no Python binding.
    """
    library = Path(torch.__file__).parent / "lib" / ("libc10.dylib" if sys.platform == "darwin" else "libc10.so")
    switch = ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_report_cpu_memory_usage")
    previous, switch.value = switch.value, True
    try:
        yield
    finally:
        switch.value = previous


def live_bytes() -> int:
    return highest_total_bytes(lambda: None)


def highest_total_bytes(work: Callable[[], object]) -> int:
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        torch.empty(1, dtype=torch.uint8)  # an event that reports the total even if `work` allocates nothing
        work()

    highest_bytes = 0
    events = list(profiler.kineto_results.experimental_event_tree())
    while events:
        event = events.pop()
        events.extend(event.children)
        if isinstance(event.extra_fields, _ExtraFields_Allocation) and event.extra_fields.device.type == "cpu":
            highest_bytes = max(highest_bytes, event.extra_fields.total_allocated)
    return highest_bytes
