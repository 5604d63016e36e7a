"""Devices and the links between them."""

import difflib
import math
import os
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import psutil
import torch

from autopar.errors import StrategyError
from autopar.formats.cluster import MOST_DEVICES, ClusterFile, read_cluster
from autopar.formats.documents import looks_like_path
from autopar.ir.mesh import Axis, Mesh

GIB = 2**30
RESERVE = 0.1
"""The share of a device's memory left for its context, NCCL's buffers and the allocator's fragmentation."""


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    memory_bytes_per_second: float
    flops_16: float
    """Sustained FLOP/s of a large matrix product in bf16 or fp16; the next two in fp32 and fp64."""
    flops_32: float
    flops_64: float
    op_seconds: float = 5e-6
    """The fixed cost of launching one op."""
    threads: int = 1
    """Of a CPU. Some kernels give each one a buffer."""
    product_efficiency: float = 1.0
    """The share of the device's FLOP/s that matrix products reach in a long training run."""
    attention_efficiency: float = 1.0
    """The same for fused attention."""
    streaming_efficiency: float = 1.0
    """The share of the memory's rate that all other kernels reach."""
    exposed_share: float = 0.0
    """How much of the shorter of a product's arithmetic and traffic the longer fails to hide. It slows thin ones."""
    host_bytes_per_second: float = 20e9
    """Between the device and pinned host memory, one way. The default is what PCIe 4 reaches."""
    disk_bytes_per_second: float = 2e9
    """Of the node's disk, which its devices share. The default is one NVMe drive's."""
    host_memory_bytes: int = 0
    """What one device may use of its node's memory for offload. Where it is 0, the planner offloads only if told to."""

    def flops(self, dtype: torch.dtype) -> float:
        return {8: self.flops_64, 4: self.flops_32}.get(dtype.itemsize, self.flops_16)


@dataclass(frozen=True)
class Link:
    latency_seconds: float
    """Per collective."""
    hop_seconds: float
    """Per step of a ring or a tree that crosses this link."""
    bytes_per_second: float
    """One way: per device inside a node, per node between nodes."""


@dataclass(frozen=True)
class Cluster:
    """Identical devices, `devices_per_node` to a node. Get one from `Cluster.load`."""

    device: Device
    devices: int
    devices_per_node: int
    within_node: Link
    between_nodes: Link
    backend: Literal["nccl", "gloo"] = "nccl"

    @staticmethod
    def load(preset_or_path: "str | os.PathLike[str] | Cluster") -> "Cluster":
        """A preset such as `"64xa100-80gb"`, `"2xcpu"` for ranks on this host, or a TOML or JSON cluster file."""
        if isinstance(preset_or_path, Cluster):
            return preset_or_path
        if looks_like_path(preset_or_path):
            return _from_file(read_cluster(preset_or_path))
        try:
            return preset(str(preset_or_path))
        except StrategyError:
            if not os.path.isfile(str(preset_or_path)):
                raise
        return _from_file(read_cluster(str(preset_or_path)))

    @property
    def usable_bytes(self) -> int:
        return int(self.device.memory_bytes * (1 - RESERVE))

    def nodes(self, mesh: Mesh, axis: Axis) -> int:
        """How many a group along `axis` spans. Where groups differ, one that crosses a boundary counts."""
        stride, ranks, per_node = mesh.stride(axis), mesh.size(axis), self.devices_per_node
        if mesh.world_size <= per_node or per_node % (stride * ranks) == 0:
            return 1
        return max(2, min(ranks, math.ceil(stride * ranks / per_node)))

    def link(self, mesh: Mesh, axis: Axis) -> Link:
        """The slowest link in a ring along `axis`, with one ring's share of its bandwidth."""
        if self.nodes(mesh, axis) == 1:
            return self.within_node
        rings_per_node = min(mesh.stride(axis), self.devices_per_node)
        shared = min(self.between_nodes.bytes_per_second / rings_per_node, self.within_node.bytes_per_second)
        return replace(self.between_nodes, bytes_per_second=shared)


# Fitted to published runs by benchmarks/score_runs.py, as docs/cost-model.md describes.
FITTED = {
    "ampere_product": 0.795,
    "ampere_attention": 0.70,
    "hopper_product": 0.723,
    "hopper_attention": 0.422,
    "blackwell_product": 0.619,
    "streaming_efficiency": 0.966,
    "exposed_share": 1.0,
    "op_seconds": 7.37e-6,
    "hop_seconds": 3.31e-6,
    "nvlink_efficiency": 0.8,
    "network_efficiency": 0.95,
}
_GENERATIONS = {"v": "ampere", "a": "ampere", "h": "hopper", "b": "blackwell"}


def with_constants(nominal: Cluster, constants: dict[str, float]) -> Cluster:
    """`nominal` has its links' vendor rates. A generation that lacks a constant takes Hopper's."""
    generation = _GENERATIONS[nominal.device.name[0]]
    device = replace(
        nominal.device,
        op_seconds=constants["op_seconds"],
        product_efficiency=constants[f"{generation}_product"],
        attention_efficiency=constants.get(f"{generation}_attention", constants["hopper_attention"]),
        streaming_efficiency=constants["streaming_efficiency"],
        exposed_share=constants["exposed_share"],
    )
    within, between = (
        replace(link, bytes_per_second=link.bytes_per_second * constants[efficiency])
        for link, efficiency in (
            (nominal.within_node, "nvlink_efficiency"),
            (nominal.between_nodes, "network_efficiency"),
        )
    )
    within = replace(within, hop_seconds=constants["hop_seconds"])
    return replace(nominal, device=device, within_node=within, between_nodes=between)


def _node(name: str, gib: int, memory: float, tflops: tuple[float, float, float], nvlink: float, gbps: int) -> Cluster:
    """From vendor figures. A plain copy reaches about 85% of the memory bandwidth."""
    flops_16, flops_32, flops_64 = (each * 1e12 for each in tflops)
    host = 0.77e9 * {"v": 16, "a": 32}.get(name[0], 64)
    device = Device(name, gib * GIB, 0.85 * memory * 1e9, flops_16, flops_32, flops_64, host_bytes_per_second=host)
    # Half of a node's memory, taken to be 512 GiB with V100s and 1 TiB with the others.
    device = replace(device, host_memory_bytes=(32 if name[0] == "v" else 64) * GIB)
    links = Link(15e-6, 0, nvlink * 1e9), Link(30e-6, 5e-6, gbps * 1e9 / 8)
    return with_constants(Cluster(device, 8, 8, *links), FITTED)


_PRESETS = {
    each.device.name: each
    for each in (
        _node("v100-32gb", 32, 900, (100, 14, 7), 150, 400),
        _node("a100-40gb", 40, 1555, (271, 18, 18), 300, 1600),
        _node("a100-80gb", 80, 2039, (271, 18, 18), 300, 1600),
        _node("h100-80gb", 80, 3350, (795, 54, 54), 450, 3200),
        _node("h200-141gb", 140, 4800, (795, 54, 54), 450, 3200),
        _node("b200-180gb", 178, 8000, (1745, 64, 32), 900, 3200),
    )
}
_FLOPS_PER_CLOCK = {
    (6, 0): (256, 256, 8),
    (7, 0): (1024, 128, 64),
    (7, 5): (1024, 128, 4),
    (8, 0): (2048, 128, 128),
    (8, 6): (1024, 256, 4),
    (9, 0): (4096, 256, 256),
    (10, 0): (8192, 256, 128),
    (11, 0): (1024, 256, 4),
}
"""Of one multiprocessor in 16, 32 and 64 bits, from each compute capability up to the next that is listed."""
_SUSTAINED = 0.85
"""The share of the peak rate that the presets' large matrix products reach."""
_SHORT_NAMES = {name.partition("-")[0]: name for name in _PRESETS}


def _from_file(file: ClusterFile) -> Cluster:
    settings = file.settings
    if file.base is None:
        # A bandwidth stays as it is here only if no collective uses that link.
        flops = file.device["flops_16"]
        device = Device("custom", 0, 0.0, flops, flops / 16, flops / 32)
        base = Cluster(device, 1, 1, Link(15e-6, 3e-6, 1e11), Link(30e-6, 5e-6, 1e11))
    else:
        try:
            base = preset(file.base.word)
            if base.backend == "gloo" and "devices" in settings:
                # CPU ranks share this host's memory and cores, so what each has depends on their number.
                base = preset(f"{settings.get('devices_per_node', settings['devices'])}xcpu")
        except StrategyError as error:
            file.base.fail(str(error).removeprefix(f"{file.base.source}: "))
    links = {name: replace(getattr(base, name), **stated) for name, stated in file.links.items()}
    return replace(base, device=replace(base.device, **file.device), **settings, **links)


def preset(text: str) -> Cluster:
    match = re.fullmatch(r"(?:(\d{1,9})\s*x\s*)?(.*)", text.strip().lower(), re.DOTALL)
    assert match
    devices, name = int(match[1] or 1), _SHORT_NAMES.get(match[2], match[2])
    if not 1 <= devices <= MOST_DEVICES:
        raise StrategyError(f"A cluster has 1 to {MOST_DEVICES} devices, not {devices}.")
    if name == "cpu":
        return this_host(torch.device("cpu"), devices, devices)
    if name not in _PRESETS:
        near = difflib.get_close_matches(name, _PRESETS, n=1)
        raise StrategyError(
            f"Unknown cluster {text!r}. {f'Did you mean {devices}x{near[0]}? ' if near else ''}"
            f"Write a count and one of cpu, {', '.join(_PRESETS)}, as in 8xh100-80gb, or the path of a cluster file."
        )
    return replace(_PRESETS[name], devices=devices)


def _preset_of(properties: Any) -> Cluster | None:
    """The presets are whole GPUs on an NVLink board, which PCIe cards and MIG slices of the same name are not."""
    # A GH200 or GB200 is an H200 or B200 beside a Grace CPU.
    words = {each.removeprefix("g") for each in re.split(r"[\s-]+", properties.name.lower())}
    if words & {"pcie", "nvl", "mig"}:
        return None
    alike = [each for name, each in _PRESETS.items() if name.partition("-")[0] in words]
    return min(alike, key=lambda each: abs(each.device.memory_bytes - properties.total_memory), default=None)


def _estimated(properties: Any) -> Cluster:
    """From the GPU's clocks and widths, with PCIe between the GPUs of a node."""
    capability = (properties.major, properties.minor)
    per_clock = _FLOPS_PER_CLOCK[max((each for each in _FLOPS_PER_CLOCK if each <= capability), default=(6, 0))]
    # Both clocks are in kHz, and memory transfers twice per cycle.
    cycles_per_second = properties.multi_processor_count * properties.clock_rate * 1e3
    memory_rate = 2 * properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8
    typical = _PRESETS["h100-80gb" if properties.major >= 9 else "a100-80gb"]
    flops_16, flops_32, flops_64 = (_SUSTAINED * each * cycles_per_second for each in per_clock)
    device = replace(
        typical.device,
        # Some drivers report no clock.
        flops_16=flops_16 or typical.device.flops_16,
        flops_32=flops_32 or typical.device.flops_32,
        flops_64=flops_64 or typical.device.flops_64,
        memory_bytes_per_second=0.85 * memory_rate or typical.device.memory_bytes_per_second,
    )
    return replace(
        typical, device=device, within_node=replace(typical.within_node, bytes_per_second=device.host_bytes_per_second)
    )


def has_preset(device: torch.device) -> bool:
    return _preset_of(torch.cuda.get_device_properties(device)) is not None


def this_host(device: torch.device, ranks: int, local_ranks: int) -> Cluster:
    """The machines of a running job, with the memory that is free now. Speeds are typical ones, not measured."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, preset = properties.name.lower(), _preset_of(properties) or _estimated(properties)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        host = psutil.virtual_memory().available // local_ranks
        gpu = replace(preset.device, name=name, memory_bytes=free, host_memory_bytes=host)
        return replace(preset, device=gpu, devices=ranks, devices_per_node=local_ranks)
    threads = min(torch.get_num_threads(), (os.cpu_count() or 1) / local_ranks)
    memory = psutil.virtual_memory().available // local_ranks
    cpu = Device("cpu", memory, 15e9, 50e9 * threads, 100e9 * threads, 50e9 * threads, threads=torch.get_num_threads())
    cpu = replace(cpu, host_bytes_per_second=cpu.memory_bytes_per_second / 2, disk_bytes_per_second=1e9)
    return Cluster(cpu, ranks, local_ranks, Link(500e-6, 50e-6, 2e9), Link(600e-6, 100e-6, 1e9), "gloo")
