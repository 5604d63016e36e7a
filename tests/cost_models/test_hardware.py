"""Cluster presets, the GPU at hand, and the latency of collectives."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from autopar import AutoparError, Cluster
from autopar.cost_models import communication
from autopar.cost_models.hardware import GIB, this_host
from autopar.ir.collectives import Collective
from autopar.ir.mesh import Mesh


@pytest.mark.parametrize("name", ["v100-32gb", "a100-40gb", "a100-80gb", "h100-80gb", "h200-141gb", "b200-180gb"])
def test_preset_has_the_count_and_about_the_memory_in_its_name(name):
    cluster = Cluster.load(f"64x{name}")
    assert (cluster.device.name, cluster.devices, cluster.devices_per_node, cluster.backend) == (name, 64, 8, "nccl")
    assert cluster.device.memory_bytes / 2**30 == pytest.approx(int(name[5:-2]), rel=0.02)
    assert cluster.usable_bytes < cluster.device.memory_bytes


@pytest.mark.parametrize(
    ("text", "meaning"), [(" 8 x H100 ", "8xh100-80gb"), ("a100", "1xa100-80gb"), ("2xv100", "2xv100-32gb")]
)
def test_short_spellings_mean_the_full_preset(text, meaning):
    assert Cluster.load(text) == Cluster.load(meaning)


def test_cpu_means_gloo_ranks_on_this_host():
    cluster = Cluster.load("3xcpu")
    assert (cluster.devices, cluster.devices_per_node, cluster.backend) == (3, 3, "gloo")
    assert Cluster.load(cluster) is cluster


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8xh100-80g", "Did you mean 8xh100-80gb"),
        ("tpu", "Unknown cluster 'tpu'.*a100-80gb"),
        ("", "Unknown cluster ''"),
        (8, "Unknown cluster '8'"),
        ("-1xa100", "Unknown cluster"),
        ("0xa100", "devices, not 0"),
        ("999999999xa100", "devices, not 999999999"),
    ],
)
def test_bad_cluster_is_refused_with_the_value_and_the_way_out(text, message):
    with pytest.raises(AutoparError, match=message):
        Cluster.load(text)


def test_only_groups_that_leave_a_node_pay_for_the_network():
    cluster, mesh = Cluster.load("32xh100"), Mesh.of(replica=4, shard=8)
    assert cluster.link(mesh, "shard") == cluster.within_node
    assert cluster.link(mesh, "replica").bytes_per_second == cluster.between_nodes.bytes_per_second / 8


def microseconds(kind, mesh, axis="shard", root=None):
    call = Collective(kind=kind, axis=axis, nbytes=1, root=root)
    return float(communication.seconds(call, mesh, Cluster.load(f"{mesh.world_size}xh100"))) * 1e6


@pytest.mark.parametrize(("kind", "root"), [("all_gather", None), ("reduce_scatter", None), ("broadcast", 0)])
def test_ring_of_1024_ranks_takes_what_nccl_expects(kind, root):
    """Its tuner gives 1,246 to 4,833 microseconds, from its fastest protocol to its slowest."""
    assert 1246 < microseconds(kind, Mesh.of(shard=1024), root=root) < 4833
    assert microseconds(kind, Mesh.of(shard=1024), root=root) > 1.9 * microseconds(kind, Mesh.of(shard=512), root=root)


def test_trees_serve_all_reduce_and_groups_with_one_rank_to_a_node():
    for kind, tp in (("all_reduce", 1), ("all_gather", 8)):
        large, small = (microseconds(kind, Mesh.of(shard=ranks // tp, tp=tp)) for ranks in (1024, 512))
        assert small < large < 1.2 * small


def host_with(name, gib, capability=(8, 0), multiprocessors=108, megahertz=(1410, 1215), bus_bits=5120):
    properties = SimpleNamespace(
        name=name,
        total_memory=gib * GIB,
        major=capability[0],
        minor=capability[1],
        multi_processor_count=multiprocessors,
        clock_rate=megahertz[0] * 1000,
        memory_clock_rate=megahertz[1] * 1000,
        memory_bus_width=bus_bits,
    )
    with mock.patch.multiple(
        torch.cuda,
        get_device_properties=lambda _: properties,
        mem_get_info=lambda _: (gib * GIB - 2, gib * GIB),
        memory_reserved=lambda _: 1,
    ):
        return this_host(torch.device("cuda", 0), 16, 4)


@pytest.mark.parametrize(
    ("name", "gib", "preset"),
    [
        ("NVIDIA A100-SXM4-40GB", 39, "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", 79, "a100-80gb"),
        ("NVIDIA H100 80GB HBM3", 79, "h100"),
        ("NVIDIA GB200", 185, "b200"),
    ],
)
def test_known_gpu_takes_its_preset_and_its_free_memory(name, gib, preset):
    found, expected = host_with(name, gib), Cluster.load(preset)
    assert found.device.memory_bytes_per_second == expected.device.memory_bytes_per_second
    assert (found.within_node, found.device.memory_bytes) == (expected.within_node, gib * GIB - 1)
    assert (found.devices, found.devices_per_node) == (16, 4)


def test_other_gpu_is_priced_from_its_properties_and_without_nvlink():
    """The L4's data sheet gives 121 TFLOP/s in bf16 and 300 GB/s."""
    found = host_with("NVIDIA L4", 22, (8, 9), 58, (2040, 6251), 192)
    assert 0.7 * 121e12 < found.device.flops_16 < 121e12
    assert 0.7 * 300e9 < found.device.memory_bytes_per_second < 300e9
    for name in ("NVIDIA L4", "NVIDIA RTX A1000", "NVIDIA A100 80GB PCIe", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"):
        assert host_with(name, 20).within_node.bytes_per_second < 64e9
