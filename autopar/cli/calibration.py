"""Measure the machines at hand. Ranks share cores, memory and links in training, so all of them work at once here."""

import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention as sdpa

from autopar.cost_models.compute import cpu_attention_rows
from autopar.cost_models.hardware import Cluster, Device, Link, this_host
from autopar.errors import AutoparError
from autopar.ir.mesh import Axis, Mesh
from autopar.runtime.comm.joining import count_local_ranks, joined_world
from autopar.runtime.comm.launchers import find_launch
from autopar.runtime.comm.transport import Transport
from autopar.runtime.comm.world import World
from autopar.verification.launch import run_on_ranks

Progress = Callable[[str], None]
_DEADLINE_SECONDS = 300
_ROUNDS = 5
_MIB = 2**20


def calibrate_cluster(ranks: int | None = None, progress: Progress = lambda _: None, seconds: float = 0.6) -> Cluster:
    """This job's ranks if there is a job, or else the GPU, or else `ranks` fresh CPU ranks of one thread, by default 2.

    Each figure is timed for about `seconds`. In a job every rank calls this, and rank 0 hears of the progress.
    """
    in_job = dist.is_initialized() or find_launch() is not None
    if in_job and ranks is not None:
        raise AutoparError(f"--ranks {ranks} starts ranks of its own, but this is already a job. Leave it out.")
    if in_job or (ranks is None and torch.cuda.is_available()):
        return measure(progress, seconds, None if in_job else torch.device("cuda", torch.cuda.current_device()))
    return _on_local_ranks(ranks or 2, progress, seconds)


def _on_local_ranks(ranks: int, progress: Progress, seconds: float) -> Cluster:
    """The launcher keeps the ranks' output, so rank 0 tells its progress through a file."""
    progress(f"Starting {ranks} CPU rank{'s' * (ranks > 1)}")
    with tempfile.NamedTemporaryFile("r", prefix="autopar-calibrate-") as log, ThreadPoolExecutor(1) as pool:
        arguments = (partial(_append_line, Path(log.name)), seconds)
        running = pool.submit(run_on_ranks, measure, arguments, ranks, _DEADLINE_SECONDS)
        finished = False
        while not finished:
            finished = bool(wait([running], timeout=0.1).done)
            for line in log.read().splitlines():
                progress(line)
    try:
        return running.result()
    except AutoparError as error:
        raise AutoparError(f"{str(error).partition('. ')[0].rstrip('.')}. Calibrate with fewer --ranks.") from error


def _append_line(path: Path, line: str) -> None:
    with path.open("a") as stream:
        stream.write(f"{line}\n")


def measure(progress: Progress, seconds: float, device: torch.device | None = None) -> Cluster:
    """On every rank of the process group, if there is one. A link that no two ranks share keeps typical figures."""
    world = joined_world(device, None, _DEADLINE_SECONDS)
    local_ranks = count_local_ranks(world)
    counts = world.together("counting its node's ranks", lambda: local_ranks)
    per_node = counts[0]
    if len(set(counts)) > 1 or world.size % per_node:
        raise AutoparError(f"The nodes have {sorted(set(counts))} of {world.size} ranks. Start as many on each.")
    world.arrange(Mesh.of(replica=world.size // per_node, shard=per_node))
    hosts = world.together("reading its free memory", lambda: this_host(world.device, world.size, per_node))
    cluster = min(hosts, key=lambda each: each.device.memory_bytes)
    bench, tell = _Bench(world, seconds), progress if world.rank == 0 else lambda _: None

    cluster = replace(cluster, device=_measured(cluster.device, bench, tell))
    if per_node > 1:
        tell("Timing collectives within a node")
        cluster = replace(cluster, within_node=bench.link("shard", cluster.within_node))
    if world.size > per_node:
        tell("Timing collectives between nodes")
        ring = bench.link("replica", cluster.between_nodes)
        # Each local rank ran a ring of its own through the node's link.
        cluster = replace(cluster, between_nodes=replace(ring, bytes_per_second=ring.bytes_per_second * per_node))
    return cluster


def _measured(typical: Device, bench: "_Bench", tell: Progress) -> Device:
    narrow, products, small = _narrow_dtype(bench.device), {}, []
    for dtype in (narrow, torch.float32, torch.float64):
        tell(f"Timing matrix products in {str(dtype).removeprefix('torch.')}")
        products[dtype] = bench.square_layer(dtype)
        # Python's speed changes from second to second on a shared machine, so it is sampled all along.
        small.append((bench.op_seconds(), bench.view_seconds()))
    per_byte = _packing_seconds(products[torch.float32], bench.thin_layer()) if bench.is_cpu else 0.0
    rates = {
        dtype: each.flops / max(each.seconds - each.nbytes * per_byte, each.seconds / 2)
        for dtype, each in products.items()
    }
    tell("Timing attention, memory and small ops")
    dtype = torch.float32 if bench.is_cpu else narrow
    device = replace(
        typical,
        flops_16=rates[narrow],
        flops_32=rates[torch.float32],
        flops_64=rates[torch.float64],
        product_efficiency=1.0,
        attention_efficiency=min(10.0, max(0.001, bench.attention_flops(dtype) / rates[dtype])),
        memory_bytes_per_second=bench.memory_bytes_per_second(),
    )
    small.append((bench.op_seconds(), bench.view_seconds()))
    op_seconds, view_seconds = map(statistics.mean, zip(*small, strict=True))
    if not bench.is_cpu:
        # Small ops time the host, and a launch in training costs it at least that.
        return replace(device, launch_seconds=max(typical.launch_seconds, op_seconds))
    packing = 1 / max(per_byte, 1 / device.memory_bytes_per_second)
    return replace(device, packing_bytes_per_second=packing, op_seconds=op_seconds, view_seconds=view_seconds)


class _Timed(NamedTuple):
    flops: float
    nbytes: float
    seconds: float


def _packing_seconds(square: _Timed, thin: _Timed) -> float:
    """Per byte, if each of the two takes so much per FLOP and so much per byte."""
    extra = thin.seconds / thin.flops - square.seconds / square.flops
    denser = thin.nbytes / thin.flops - square.nbytes / square.flops
    return max(0.0, extra / denser) if denser > 0 else 0.0


def _narrow_dtype(device: torch.device) -> torch.dtype:
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if lacks_bf16 else torch.bfloat16


class _Bench:
    """Every count and size follows from the slowest rank's times, so that all ranks take the same steps."""

    def __init__(self, world: World, seconds: float) -> None:
        self._world, self._round_seconds = world, seconds / _ROUNDS
        self.device, self.is_cpu = world.device, world.device.type == "cpu"

    def _ones(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=self._world.device)

    def _round(self, work: Callable[[], object], calls: int) -> float:
        """Seconds per call on the slowest rank."""
        synchronize = partial(torch.get_device_module(self._world.device).synchronize, self._world.device)
        synchronize()
        self._world.roll_call("calibrating")
        start = time.perf_counter_ns()
        for _ in range(calls):
            work()
        synchronize()
        nanoseconds = time.perf_counter_ns() - start
        return self._world.roll_call("calibrating", numbers=(nanoseconds, 0, 0))[0] / 1e9 / calls

    def _once(self, work: Callable[[], object]) -> float:
        """The first call also picks a kernel, faults pages in or opens connections."""
        return min(self._round(work, 1) for _ in range(2))

    def _time(self, work: Callable[[], object]) -> float:
        calls = max(1, round(self._round_seconds / self._once(work)))
        return statistics.median(self._round(work, calls) for _ in range(_ROUNDS))

    def _grow(self, make: Callable[[int], Callable[[], object]], size: int, largest: int, cost: int) -> int:
        """Double `size`, which multiplies the time by `cost`, for as long as a call still fits in a round."""
        while size < largest and cost * self._once(make(size)) < 2 * self._round_seconds:
            size *= 2
        return size

    def _layer(self, rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> Callable[[], object]:
        """The three products of a linear layer: forward, and the gradients of its input and its weight."""
        # Random values, since a GPU draws less power on constants and clocks higher.
        x, weight, gradient = (
            self._ones(*shape, dtype=dtype).normal_() for shape in ((rows, inputs), (outputs, inputs), (rows, outputs))
        )
        return lambda: (x @ weight.T, gradient @ weight, gradient.T @ x)

    def _timed_layer(self, rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> _Timed:
        numel = rows * inputs + inputs * outputs + rows * outputs
        seconds = self._time(self._layer(rows, inputs, outputs, dtype))
        return _Timed(3 * 2 * rows * inputs * outputs, 3 * numel * dtype.itemsize, seconds)

    def square_layer(self, dtype: torch.dtype) -> _Timed:
        limits = (32, 512) if self.is_cpu else (1024, 8192)
        width = self._grow(lambda width: self._layer(width, width, 3 * width, dtype), *limits, 8)
        return self._timed_layer(width, width, 3 * width, dtype)

    def thin_layer(self) -> _Timed:
        """With a weight too large for the caches, as a whole model's are."""
        inputs = self._grow(lambda inputs: self._layer(32, inputs, 4096, torch.float32), 128, 2048, 2)
        return self._timed_layer(32, inputs, 4096, torch.float32)

    def attention_flops(self, dtype: torch.dtype) -> float:
        """Of causal attention and its backward, counted as the cost model counts them."""
        heads, width = (2, 64) if self.is_cpu else (64, 128)

        def attention(length: int) -> Callable[[], object]:
            inputs = [self._ones(1, heads, length, width, dtype=dtype).normal_().requires_grad_() for _ in range(3)]
            return lambda: torch.autograd.grad(
                sdpa(inputs[0], inputs[1], inputs[2], is_causal=True), inputs, inputs[0].detach()
            )

        with torch.enable_grad():
            length = self._grow(attention, 128, 2048 if self.is_cpu else 8192, 4)
            seconds = self._time(attention(length))
        diagonal = cpu_attention_rows(length) if self.is_cpu else 0
        return 7 * heads * length * (length + diagonal) * width / seconds

    def memory_bytes_per_second(self) -> float:
        def addition(nbytes: int) -> Callable[[], object]:
            left, right, result = (self._ones(nbytes // 4) for _ in range(3))
            return lambda: torch.add(left, right, out=result)

        nbytes = self._grow(addition, 4 * _MIB, (64 if self.is_cpu else 256) * _MIB, 2)
        return 3 * nbytes / self._time(addition(nbytes))

    def op_seconds(self) -> float:
        """Called as the emitted graphs call them."""
        aten, small = torch.ops.aten, self._ones(8, 8)

        def ops() -> object:
            summed = aten.add.Tensor(aten.mm.default(small, small), small)
            return aten.sum.dim_IntList(aten.mul.Tensor(summed, 0.5), [1])

        return self._time(ops) / 4

    def view_seconds(self) -> float:
        aten, small = torch.ops.aten, self._ones(8, 8)
        return self._time(lambda: aten.t.default(aten.view.default(small, [4, 16]))) / 2

    def link(self, axis: Axis, typical: Link) -> Link:
        """From a gather and a reduction, small and large, lowered as in training."""
        world, ranks = self._world, self._world.mesh.size(axis)

        def exchange(share_bytes: int) -> Callable[[], object]:
            flat = self._ones(ranks * share_bytes // 4).zero_()
            starts = (Transport(world, axis).all_gather, Transport(world, axis).reduce_scatter)
            return lambda: [start(flat).wait(world) for start in starts]

        small = self._time(exchange(64)) / 2
        share_bytes = self._grow(exchange, _MIB // 4, (16 if self.is_cpu else 256) * _MIB // ranks, 2)
        large = self._time(exchange(share_bytes)) / 2
        # One group size cannot tell the cost per collective from that per hop, so they keep their typical ratio.
        scale = small / (typical.latency_seconds + (ranks - 1) * typical.hop_seconds)
        # On a busy machine the small exchange can take as long as the large one.
        sending = max(large - small, large / 2)
        return Link(scale * typical.latency_seconds, scale * typical.hop_seconds, (ranks - 1) * share_bytes / sending)
