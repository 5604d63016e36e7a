"""Devices and the links between them."""

import difflib
import math
import os
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import psutil
import torch

from autopar.cost_models.constants import FITTED, Constants
from autopar.errors import StrategyError
from autopar.formats.cluster import (
    LINK_SHARE,
    MEMORY_SHARE,
    MOST_DEVICES,
    NETWORK_SHARE,
    PRODUCT_SHARE,
    ClusterFile,
    read_cluster,
)
from autopar.formats.documents import looks_like_path
from autopar.ir.mesh import Axis, Mesh

GIB = 2**30
_CPU_RESERVE = 0.1
_CONTEXT_BYTES = GIB
"""The driver, the CUDA context, the kernels' code and the libraries' workspaces."""
_AXIS_BYTES = 3 * GIB // 2
"""NCCL's buffers for one mesh axis, and the allocator's pool for its stream, which no other stream can use."""
_LARGEST_FIXED_SHARE = 0.15
"""Small GPUs have fewer multiprocessors and links, and need less of both."""
_FRAGMENTATION = 0.08
"""What the allocator holds in pieces too small to use, as a share of what is allocated."""
_BOARD_OF_FOUR = 4
_SLOWEST_NVLINK = 100e9


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    memory_bytes_per_second: float
    flops_16: float
    """The best measured FLOP/s of a large matrix product in bf16 or fp16; the next two in fp32 and fp64."""
    flops_32: float
    flops_64: float
    op_seconds: float = 5e-6
    """The fixed cost of one op on the device."""
    threads: int = 1
    """Of a CPU. Some kernels give each one a buffer."""
    product_efficiency: float = 1.0
    """The share of the device's FLOP/s that matrix products reach in a long training run."""
    attention_efficiency: float = 1.0
    """The same for fused attention."""
    streaming_efficiency: float = 1.0
    """The share of the memory's rate that all other kernels reach."""
    peak_flops_16: float = 0.0
    """The data sheet's, without sparsity. 0 where there is none."""
    multiprocessors: int = 0
    """Of a GPU. A product that cannot keep all of them busy is slower."""
    packing_bytes_per_second: float = 0.0
    """How fast a CPU copies a product's operands into its kernel's layout. 0 where it was not measured."""
    view_seconds: float = 0.0
    """Of a CPU, whose cores also run the Python: the cost of making a view."""
    launch_seconds: float = 0.0
    """The host's time per kernel, which it spends while a GPU runs earlier ones. The next one is per collective."""
    collective_launch_seconds: float = 0.0
    stolen_share: float = 0.0
    """Of a collective's time, what it takes from a GPU's kernels."""
    rank_spread: float = 0.0
    """The standard deviation of the devices' speeds, as a share."""
    host_bytes_per_second: float = 20e9
    """Between the device and pinned host memory, one way. The default is what PCIe 4 reaches."""
    disk_bytes_per_second: float = 2e9
    """Of the node's disk, which its devices share. The default is one NVMe drive's."""
    host_memory_bytes: int = 0
    """What one device may use of its node's memory for offload. Where it is 0, the planner offloads only if told to."""

    def flops(self, dtype: torch.dtype) -> float:
        return {8: self.flops_64, 4: self.flops_32}.get(dtype.itemsize, self.flops_16)

    def peak_flops(self, dtype: torch.dtype) -> float:
        """What MFU is a share of. Without a data sheet, that is the measured rate."""
        return self.flops(dtype) * (self.peak_flops_16 / self.flops_16 or 1.0)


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

    def room_bytes(self, axes: int) -> int:
        """What tensors may take of a device, in a job that talks along so many mesh axes."""
        if self.backend == "gloo":
            return int(self.device.memory_bytes * (1 - _CPU_RESERVE))
        return int((self.device.memory_bytes - self._fixed_bytes(axes)) / (1 + _FRAGMENTATION))

    def footprint_bytes(self, peak_bytes: int, axes: int) -> int:
        """What a GPU has in use, as `nvidia-smi` shows it, when tensors take `peak_bytes`."""
        return int(peak_bytes * (1 + _FRAGMENTATION) + self._fixed_bytes(axes))

    def _fixed_bytes(self, axes: int) -> float:
        return min(_CONTEXT_BYTES + axes * _AXIS_BYTES, _LARGEST_FIXED_SHARE * self.device.memory_bytes)

    @property
    def usable_bytes(self) -> int:
        """Under plain data parallelism."""
        return self.room_bytes(self.devices > 1)

    @property
    def stolen_share(self) -> float:
        """Gloo moves bytes with the cores that compute."""
        return 0.5 if self.backend == "gloo" else self.device.stolen_share

    @property
    def straggling(self) -> float:
        """By what share the slowest device is slower than the mean: the expected maximum of so many normal draws."""
        return self.device.rank_spread * math.sqrt(2 * math.log(self.devices))

    def nodes(self, mesh: Mesh, axis: Axis) -> int:
        """How many a group along `axis` spans. Where groups differ, one that crosses a boundary counts."""
        stride, ranks, per_node = mesh.stride(axis), mesh.size(axis), self.devices_per_node
        if mesh.world_size <= per_node or per_node % (stride * ranks) == 0:
            return 1
        return max(2, min(ranks, math.ceil(stride * ranks / per_node)))

    def link(self, mesh: Mesh, axis: Axis) -> Link:
        """The slowest link in a ring along `axis`, with one ring's share of its bandwidth."""
        if self.nodes(mesh, axis) == 1:
            return self._link_within(mesh.size(axis))
        rings_per_node = min(mesh.stride(axis), self.devices_per_node)
        shared = min(self.between_nodes.bytes_per_second / rings_per_node, self.within_node.bytes_per_second)
        return replace(self.between_nodes, bytes_per_second=shared)

    def _link_within(self, ranks: int) -> Link:
        """A board of four GPUs has no switch: each has a third of its NVLinks to each of the others."""
        rate = self.within_node.bytes_per_second
        if self.backend == "gloo" or self.devices_per_node != _BOARD_OF_FOUR or rate < _SLOWEST_NVLINK or ranks == 1:
            return self.within_node
        return replace(self.within_node, bytes_per_second=rate * (ranks - 1) / (_BOARD_OF_FOUR - 1))


_AMPERE_SHARE = 271 / 312
"""Of the A100's data sheet, its best measured matrix rate."""
_FIRST_HOPPER_FLOPS = 500e12


def with_constants(cluster: Cluster, constants: Constants) -> Cluster:
    """For GPUs whose best measured matrix rate and data sheet are both known."""
    device = cluster.device
    burst, is_ampere = device.flops_16 / device.peak_flops_16, device.peak_flops_16 < _FIRST_HOPPER_FLOPS
    fitted = replace(
        device,
        product_efficiency=constants.product_efficiency * (burst / _AMPERE_SHARE) ** constants.throttling,
        attention_efficiency=constants.ampere_attention if is_ampere else constants.hopper_attention,
        streaming_efficiency=constants.streaming_efficiency,
        launch_seconds=constants.launch_seconds,
        collective_launch_seconds=constants.collective_launch_seconds,
        stolen_share=constants.stolen_share,
        rank_spread=constants.rank_spread,
    )
    return replace(cluster, device=fitted)


def _node(
    name: str, gib: int, memory: float, tflops: tuple[float, ...], multiprocessors: int, nvlink: float, gbps: int
) -> Cluster:
    """From vendor figures. `tflops` has the data sheet's for 16 bits, and the best measured for 16, 32 and 64."""
    peak, flops_16, flops_32, flops_64 = (each * 1e12 for each in tflops)
    device = replace(
        Device(name, gib * GIB, MEMORY_SHARE * memory * 1e9, flops_16, flops_32, flops_64, op_seconds=4e-6),
        peak_flops_16=peak,
        multiprocessors=multiprocessors,
        host_bytes_per_second=LINK_SHARE * 1e9 * {"v": 16, "a": 32}.get(name[0], 64),
        # Half of a node's memory, taken to be 512 GiB with V100s and 1 TiB with the others.
        host_memory_bytes=(32 if name[0] == "v" else 64) * GIB,
    )
    links = Link(15e-6, 3.4e-6, LINK_SHARE * nvlink * 1e9), Link(30e-6, 5e-6, NETWORK_SHARE * gbps * 1e9 / 8)
    return with_constants(Cluster(device, 8, 8, *links), FITTED)


_PRESETS = {
    each.device.name: each
    for each in (
        # No best rate is published for the V100, so it takes the A100's share.
        _node("v100-32gb", 32, 900, (125, 125 * _AMPERE_SHARE, 14, 7), 80, 150, 400),
        _node("a100-40gb", 40, 1555, (312, 271, 18, 18), 108, 300, 1600),
        _node("a100-80gb", 80, 2039, (312, 271, 18, 18), 108, 300, 1600),
        _node("h100-80gb", 80, 3350, (989, 795, 54, 54), 132, 450, 3200),
        _node("h200-141gb", 140, 4800, (989, 795, 54, 54), 132, 450, 3200),
        _node("b200-180gb", 178, 8000, (2250, 1745, 64, 32), 148, 900, 3200),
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


_WITHOUT_A_BASE = ("name", "flops_32", "flops_64", "host_bytes_per_second", "host_memory_bytes")


def _at_rate(typical: Device, flops_16: float, is_measured: bool) -> Device:
    """A GPU like `typical` whose file states a rate. It keeps up the same share of its data sheet."""
    if is_measured:
        return replace(typical, peak_flops_16=max(typical.peak_flops_16, flops_16))
    scale = typical.flops_16 / typical.peak_flops_16 / PRODUCT_SHARE
    return replace(
        typical,
        peak_flops_16=flops_16 / PRODUCT_SHARE,
        product_efficiency=typical.product_efficiency * scale,
        attention_efficiency=typical.attention_efficiency * scale,
    )


def _from_file(file: ClusterFile) -> Cluster:
    settings = file.settings
    if file.base is None:
        # A bandwidth stays as it is here only if no collective uses that link.
        flops = file.device["flops_16"]
        device = Device("custom", 0, 0.0, flops, flops / 16, flops / 32)
        # Measured rates are taken as they are, unless the file describes the GPU too.
        if settings.get("backend") != "gloo" and (not file.is_measured or "multiprocessors" in file.device):
            nearest = min(_PRESETS.values(), key=lambda each: abs(math.log(each.device.flops_16 / flops))).device
            own = {each: getattr(device, each) for each in _WITHOUT_A_BASE}
            own |= {"product_efficiency": 1.0} if file.is_measured else {}
            device = replace(_at_rate(nearest, flops, file.is_measured), **own)
        base = Cluster(device, 1, 1, Link(15e-6, 3e-6, 1e11), Link(30e-6, 5e-6, 1e11))
    else:
        try:
            base = preset(file.base.word)
            if base.backend == "gloo" and "devices" in settings:
                # CPU ranks share this host's memory and cores, so what each has depends on their number.
                base = preset(f"{settings.get('devices_per_node', settings['devices'])}xcpu")
        except StrategyError as error:
            file.base.fail(str(error).removeprefix(f"{file.base.source}: "))
        if "flops_16" in file.device and base.backend == "nccl":
            base = replace(base, device=_at_rate(base.device, file.device["flops_16"], file.is_measured))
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
        peak_flops_16=flops_16 / _SUSTAINED or typical.device.peak_flops_16,
        multiprocessors=properties.multi_processor_count,
        flops_32=flops_32 or typical.device.flops_32,
        flops_64=flops_64 or typical.device.flops_64,
        memory_bytes_per_second=MEMORY_SHARE * memory_rate or typical.device.memory_bytes_per_second,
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
