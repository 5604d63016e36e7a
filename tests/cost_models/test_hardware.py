"""Cluster presets."""

import pytest

from autopar import AutoparError, Cluster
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
    cluster, mesh = Cluster.load("32xh100"), Mesh(replica=4, shard=8)
    assert cluster.link(mesh, "shard") == cluster.within_node
    assert cluster.link(mesh, "replica").bytes_per_second == cluster.between_nodes.bytes_per_second / 8
