"""Each cause that the cost model has moves a price the way that it does on a GPU."""

from dataclasses import replace

import pytest
import torch

from autopar import Cluster
from autopar.cost_models import communication, compute
from autopar.cost_models.hardware import GIB
from autopar.cost_models.product_shapes import Product
from autopar.cost_models.sizes import Sizes
from autopar.cost_models.timeline import Start, Wait, simulate
from autopar.formats.cluster import write_cluster
from autopar.ir.collectives import Collective
from autopar.ir.mesh import Mesh

H100 = Cluster.load("64xh100")


def rate(rows, columns, depth, experts=1, device=H100.device):
    product = Product(experts, rows, columns, depth, "rows" * (experts > 1))
    work = compute.Work(2 * rows * columns * depth, 1, torch.bfloat16, product=product)
    return work.flops / compute.seconds(work, device, Sizes({})) / device.peak_flops_16


def test_small_odd_and_scattered_products_are_slower_than_large_ones():
    assert 0.5 < rate(8192, 8192, 8192) < 0.7
    assert rate(512, 1024, 8192) < rate(8192, 8192, 8192) / 2
    assert rate(8192, 65, 8192) < 0.6 * rate(8192, 128, 8192)
    assert rate(2048, 4096, 4096, experts=128) < rate(2048, 4096, 4096) / 2


def test_axes_that_cross_nodes_together_share_the_network_and_others_do_not():
    def seconds(mesh, axes):
        events = [*(Start(axis, axis, 1.0) for axis in axes), *map(Wait, axes)]
        sharing = communication.sharing(mesh, H100)
        return simulate(events, replace(sharing, stolen={})).seconds

    assert seconds(Mesh.of(replica=2, shard=32), ("replica", "shard")) == pytest.approx(2)
    assert seconds(Mesh.of(shard=8, tp=8), ("shard", "tp")) == pytest.approx(1)


def test_an_all_to_all_has_one_network_card_where_a_ring_has_the_nodes():
    mesh = Mesh.of(shard=64, ep=64)
    exchange, ring = (
        communication.seconds(Collective(kind, "ep", GIB), mesh, H100) for kind in ("all_to_all", "all_gather")
    )
    assert exchange == pytest.approx(GIB * 7 / 8 / (0.9 * 50e9), rel=0.01) and exchange > 5 * ring


def test_two_gpus_of_a_board_of_four_have_a_third_of_the_links():
    board = replace(H100, devices_per_node=4)
    assert board.link(Mesh.of(tp=4), "tp") == H100.within_node
    assert board.link(Mesh.of(tp=2), "tp").bytes_per_second == pytest.approx(H100.within_node.bytes_per_second / 3)


def test_more_ranks_have_a_slower_slowest_one_and_more_axes_less_room():
    assert Cluster.load("1xh100").straggling == 0 < H100.straggling < Cluster.load("16384xh100").straggling < 0.1
    assert H100.room_bytes(3) < H100.room_bytes(1) < 0.9 * H100.device.memory_bytes
    assert H100.footprint_bytes(H100.room_bytes(3), 3) == pytest.approx(H100.device.memory_bytes)


@pytest.mark.parametrize(
    ("preset", "tflops", "memory", "nvlink", "gbps"), [("a100", 312, 2039, 300, 1600), ("h100", 989, 3350, 450, 3200)]
)
def test_a_file_with_the_data_sheet_is_priced_like_the_preset_and_so_is_a_written_one(
    tmp_path, preset, tflops, memory, nvlink, gbps
):
    (tmp_path / "sheet.toml").write_text(
        f'version = 1\ndevices = 16\nmemory = "80 GiB"\ntflops = {tflops}\nmemory_bandwidth = "{memory} GB/s"\n'
        f'[within_node]\nbandwidth = "{nvlink} GB/s"\n[between_nodes]\nbandwidth = "{gbps} Gbit/s"\n'
    )
    expected = Cluster.load(f"16x{preset}")
    write_cluster(tmp_path / "written.toml", expected)
    for found in map(Cluster.load, tmp_path.iterdir()):
        assert rate(4096, 4096, 4096, device=found.device) == pytest.approx(
            rate(4096, 4096, 4096, device=expected.device)
        )
        assert found.between_nodes.bytes_per_second == pytest.approx(expected.between_nodes.bytes_per_second)
        assert (found.straggling, found.device.peak_flops_16) == (expected.straggling, pytest.approx(tflops * 1e12))
