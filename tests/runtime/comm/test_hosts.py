"""The exchanges between the ranks' hosts, and the groups that carry them."""

import operator
import os
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from autopar.errors import AutoparError, OutOfStepError, StrategyError
from autopar.ir.mesh import Mesh
from autopar.runtime.comm import groups
from autopar.runtime.comm.hosts import Hosts
from autopar.runtime.comm.world import World
from tests.support.marks import sweep

CPU = torch.device("cpu")


def exchange():
    world, rank, size = World(CPU, 60), dist.get_rank(), dist.get_world_size()
    assert world.together("x", lambda: rank if rank != 1 else None) == [0, None, *range(2, size)]
    assert world.from_first("x", lambda: 10 // (rank == 0)) == 10
    assert [world.share("x", f"of {rank}", source) for source in range(size)] == [f"of {i}" for i in range(size)]
    assert world.maximum("x", lambda: (rank % 2, -rank)) == (1, -1)
    assert world.reduce("x", lambda: [rank], operator.add) == (None if rank else list(range(size)))
    assert world.is_same("x", "text") and not world.is_same("x", str(rank == size - 1))

    def refuse(*_):
        raise StrategyError("No.")

    last = size - 1
    for call in (world.checked, world.together, world.maximum):
        with pytest.raises(StrategyError, match="^No" if rank == last else f"^Rank {last} failed while x.*No"):
            call("x", refuse if rank == last else int)
    with pytest.raises(StrategyError, match="No"):
        world.reduce("x", int, refuse)
    with pytest.raises(Exception, match="pickle"):
        world.together("x", lambda: (each for each in ()) if rank else None)
    if size % 2 == 0:
        world.arrange(Mesh.of(shard=size // 2, tp=2))
        assert world.share("x", rank, world.peers("shard")[-1], "shard") == size - 2 + rank % 2


@pytest.mark.parametrize("world_size", sweep([2, 3, 5, 6], [3]))
def test_each_exchange_gives_its_result_or_one_ranks_error(ranks, world_size):
    ranks.run(world_size, exchange)


def count_connections():
    def connections():
        dist.barrier()
        count = sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections())
        dist.barrier()
        return count

    before, hosts = connections(), Hosts(CPU, 60, None, "counted")
    made = connections()
    hosts.reduce("x", int, operator.add)
    hosts.share("x", 1, 3)
    assert "TORCH_GLOO_LAZY_INIT" not in os.environ
    return made - before, connections() - before


def test_rank_connects_only_to_those_a_power_of_two_away(ranks):
    assert ranks.run(6, count_connections) == [(0, 4)] * 6


INTERFACES = ["lo", "docker0", "eth10", "eth1", "ib0"]


@pytest.mark.parametrize(
    ("setting", "interfaces", "expected"),
    [
        ("eth", INTERFACES, "eth10"),
        ("=eth1,ib0", INTERFACES, "eth1"),
        ("^lo,docker", INTERFACES, "eth10"),
        ("^=lo,docker0,eth10,eth", INTERFACES, "eth1"),
        ("bond", INTERFACES, None),
        (None, INTERFACES, "ib0"),
        (None, INTERFACES[:-1], "eth10"),
        (None, ["lo"], None),
    ],
)
def test_interface_is_the_one_that_nccl_picks(setting, interfaces, expected):
    assert groups.nccl_interface(setting, interfaces) == expected


@pytest.mark.parametrize(
    ("device", "variables", "expected"),
    [
        ("cuda", {}, "ib0"),
        ("cuda", {"NCCL_SOCKET_IFNAME": "=eth1"}, "eth1"),
        ("cuda", {"NCCL_SOCKET_IFNAME": "eth", "GLOO_SOCKET_IFNAME": "ib0"}, "ib0"),
        ("cpu", {}, None),
    ],
)
def test_host_group_listens_where_nccl_does_unless_told_otherwise(device, variables, expected):
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.object(groups, "_interfaces", lambda: INTERFACES),
        mock.patch.object(groups, "own_group", lambda *_: os.environ.get("GLOO_SOCKET_IFNAME")),
    ):
        assert groups.host_group([0, 1], torch.device(device), "host", 1) == expected
        assert os.environ == variables


def make_groups_beside_a_bound_one():
    default, bound, seen = dist.group.WORLD, torch.device("cuda", dist.get_rank()), []
    default.bound_device_id, new_group = bound, dist.new_group

    def watched(*args, **kwargs):
        seen.append(default.bound_device_id)
        return new_group(*args, **kwargs)

    with mock.patch.object(dist, "new_group", watched):
        if dist.get_rank():
            world = World(CPU, 60, [1, 2])
            world.all_reduce(total := torch.ones(1), None)
            assert total == 2 and set(seen) == {None}
    assert default.bound_device_id == bound
    default.bound_device_id = None


def test_groups_are_not_split_from_a_default_group_that_is_bound_to_a_device(ranks):
    ranks.run(3, make_groups_beside_a_bound_one)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("Connection closed by peer [127.0.0.1]:4711"), OutOfStepError),
        (dist.DistBackendError("NCCL error: remote process exited or there was a network error"), OutOfStepError),
        (dist.DistBackendError("NCCL error: invalid usage\nDuplicate GPU detected"), AutoparError),
        (RuntimeError("socket: Too many open files"), AutoparError),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), torch.AcceleratorError),
    ],
)
def test_failed_call_quotes_its_cause_and_blames_a_peer_only_if_one_is_lost(error, kind):
    with pytest.raises(RuntimeError) as raised, World(CPU, 60).guard("summing"):
        raise error
    assert type(raised.value) is kind
    assert " ".join(str(error).split()) in str(raised.value)
    assert ("has exited" in str(raised.value)) == (kind is OutOfStepError)


def wait_for_a_rank_that_stays_away():
    world = World(CPU, 60)
    if world.rank == 0:
        world.timeout_seconds = 0.2
        with pytest.raises(OutOfStepError, match=r"but rank 1, .* timeout=0\.2 .*Timed out"):
            world.roll_call("waiting")


def test_timeout_names_the_rank_that_was_awaited(ranks):
    ranks.run(2, wait_for_a_rank_that_stays_away)
