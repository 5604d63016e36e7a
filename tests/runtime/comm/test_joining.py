"""Launchers, and the choice of a device. GPUs are stood in for, and only 127.0.0.1 is connected to."""

import os
import socket
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.compiler import build as compiler
from autopar.runtime.comm import joining
from autopar.runtime.comm.joining import choose_device
from autopar.runtime.comm.launchers import find_launch, first_host, stated_local_ranks
from tests.support.marks import sweep
from tests.support.reference import check_training

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "20", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
BATCH_SCRIPT |= {"SLURM_NNODES": "3", "SLURM_JOB_NODELIST": "gpu[06-08]"}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_ID": "2", "SLURM_STEP_NUM_TASKS": "12", "SLURM_PROCID": "9", "SLURM_LOCALID": "1"}
SRUN |= {"SLURM_STEP_NODELIST": "gpu[07-08]", "SLURM_STEP_TASKS_PER_NODE": "8(x1),4", "SLURM_NODEID": "1"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}
MPIRUN |= {"OMPI_COMM_WORLD_LOCAL_RANK": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, (9, 12, 1, 4)),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "", "SLURM_STEP_NUM_NODES": "2"}, (9, 12, 1, 6)),
        (SRUN | MPIRUN, (5, 6, 2, 3)),
        (SRUN | MPIRUN | TORCHRUN, (3, 4, 1, 2)),
    ],
)
def test_innermost_launcher_gives_the_rank_and_the_ranks_per_node(environment, expected):
    launch = find_launch(environment)
    assert (launch.rank, launch.world_size, launch.local_rank, stated_local_ranks(environment)) == expected


@pytest.mark.parametrize("step", [None, "4294967294", "4294967290", "-5"])
def test_batch_script_or_shell_of_an_allocation_is_a_world_of_one(step):
    assert find_launch(BATCH_SCRIPT | ({"SLURM_STEP_ID": step} if step else {})) is None
    assert find_launch(BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}) is None


@pytest.mark.parametrize(
    ("listed", "first"),
    [
        ("gpu7", "gpu7"),
        ("gpu[007-009,012],cpu3", "gpu007"),
        ("a-1,b-[2-3]", "a-1"),
        ("node-[5,7-9]", "node-5"),
        ("rack[1-2]-gpu[03-04].cluster", "rack1-gpu03.cluster"),
        ("", None),
    ],
)
def test_first_host_of_a_node_list(listed, first):
    assert first_host(listed) == first


def test_ranks_meet_at_the_steps_first_node_on_a_port_of_that_step_unless_told():
    def place(environment):
        return find_launch(environment).init_method(environment)

    assert place(SRUN).startswith("tcp://gpu07:")
    assert place(SRUN) == place(SRUN | {"SLURM_PROCID": "0"}) != place(SRUN | {"SLURM_STEP_ID": "3"})
    assert place(SRUN | {"MASTER_ADDR": "::1", "MASTER_PORT": "81"}) == "tcp://[::1]:81"
    assert place(MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "6"}).startswith("tcp://127.0.0.1:")
    for environment, message in [
        (MPIRUN, "Set MASTER_ADDR"),
        (TORCHRUN, "MASTER_ADDR and MASTER_PORT"),
        (TORCHRUN | {"RANK": "4"}, "RANK=4 and WORLD_SIZE=4"),
        (SRUN | {"MASTER_PORT": "http"}, "MASTER_PORT='http'"),
    ]:
        with pytest.raises(autopar.AutoparError, match=message):
            place(environment)


def train_under(launcher, port):
    rank = str(dist.get_rank())
    dist.barrier()
    dist.destroy_process_group()
    variables = {
        "srun": {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NNODES": "1"}
        | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), rank),
        "mpirun": dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), "2")
        | dict.fromkeys(("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), rank),
    }
    with mock.patch.dict(os.environ, variables[launcher] | {"MASTER_PORT": str(port)}):
        os.environ.pop("MASTER_ADDR", None)
        model = autopar.compile(nn.Linear(2, 2), {"zero": 0}, timeout=60)
        assert (model.dp_rank, model.dp_size) == (int(rank), 2)
        check_training("mlp", {"zero": 2})


@pytest.mark.parametrize("launcher", sweep(["srun", "mpirun"], ["srun"]))
def test_tasks_of_a_launcher_train_as_one_job(ranks, launcher):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks.run(2, train_under, launcher, port)


@contextmanager
def machine(gpus=4, group=None, bound=None):
    """`group` is the default group's backend configuration."""
    with ExitStack() as stack:
        cuda = {"is_available": lambda: gpus > 0, "device_count": lambda: gpus, "current_device": lambda: 0}
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        if group:
            default = SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=bound))
            answers = {"is_initialized": lambda: True, "get_backend": lambda: "undefined"}
            stack.enter_context(mock.patch.multiple(dist, **answers, get_backend_config=lambda: group, group=default))
        yield


GLOO = "cpu:gloo,cuda:gloo"


@pytest.mark.parametrize(
    ("given", "on", "expected"),
    [
        ({"home": "cpu"}, {}, "cpu"),
        ({"home": "meta"}, {}, "cuda:0"),
        ({"home": "meta"}, {"gpus": 0}, "cpu"),
        ({"home": "cuda:2"}, {}, "cuda:2"),
        ({"home": "cpu", "launch": TORCHRUN}, {}, "cuda:1"),
        ({"home": "cpu", "launch": SRUN}, {"gpus": 1}, "cuda:0"),
        ({"home": "cuda:0", "launch": MPIRUN}, {}, "cuda:2"),
        ({"home": "cpu", "launch": TORCHRUN}, {"group": "cuda:nccl"}, "cuda:1"),
        ({"home": "meta"}, {"group": "cuda:nccl", "bound": torch.device("cuda", 3)}, "cuda:3"),
        ({"home": "meta", "launch": TORCHRUN}, {"group": GLOO}, "cpu"),
        ({"home": "cuda:3"}, {"group": GLOO}, "cuda:3"),
        ({"home": "cpu", "mesh": "cuda", "launch": TORCHRUN}, {"group": GLOO}, "cuda:1"),
        ({"home": "cuda:3", "mesh": "cpu"}, {"group": "cuda:nccl"}, "cpu"),
        ({"home": "cuda:3", "mesh": "cuda", "device": "cpu"}, {"group": "cuda:nccl"}, "cpu"),
        ({"home": "cpu", "device": "cuda", "launch": TORCHRUN}, {}, "cuda:1"),
        ({"home": "cuda:2", "device": 0, "launch": TORCHRUN}, {}, "cuda:0"),
    ],
)
def test_device_is_the_given_one_or_the_meshs_the_groups_or_the_models(given, on, expected):
    mesh = SimpleNamespace(device_type=given["mesh"]) if "mesh" in given else None
    with machine(**on):
        chosen = choose_device(
            given.get("device"), mesh, torch.device(given["home"]), find_launch(given.get("launch", {}))
        )
    assert chosen == torch.device(expected)


@pytest.mark.parametrize(("built_on", "offload"), [("meta", None), ("cpu", "cpu")])
def test_meta_or_offloaded_model_takes_a_gpu_under_plain_python(built_on, offload):
    with (
        machine(),
        mock.patch.object(torch.cuda, "set_device") as set_device,
        mock.patch.object(joining, "World") as world,
    ):
        world.side_effect = InterruptedError
        with pytest.raises(InterruptedError):
            autopar.compile(nn.Linear(2, 2, device=built_on), {"zero": 3, "offload": offload})
    set_device.assert_called_once_with(torch.device("cuda", 0))
    assert world.call_args.args[0] == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("device", "message"),
    [("gpu", "Use 'cpu', 'cuda'"), ("meta", "Use 'cpu', 'cuda'"), (1.5, "device=1.5"), ("cuda:64", "torch sees")],
)
def test_unusable_device_is_refused(device, message):
    with pytest.raises(autopar.AutoparError, match=message):
        autopar.compile(nn.Linear(2, 2), device=device)


def test_where_training_runs_is_said_once(caplog):
    joining._say_once.cache_clear()
    for _ in range(2):
        assert autopar.compile(nn.Linear(2, 2), {"zero": 0}, device="cpu").device == torch.device("cpu")
    assert [each.message for each in caplog.records if "training on the CPU, in one process" in each.message] == [
        mock.ANY
    ]


def price_two_nodes():
    """Without a launcher's word, hosts are told apart by name."""
    rank, calls, this_host, all_reduce = dist.get_rank(), [], compiler.this_host, dist.all_reduce

    def read_memory(*args):
        calls.append("memory")
        found = this_host(*args)
        return replace(found, device=replace(found.device, memory_bytes=2**30 - rank))

    def reduce(*args, group):
        calls.append(tuple(dist.get_process_group_ranks(group)))
        return all_reduce(*args, group=group)

    with (
        mock.patch.object(socket, "gethostname", lambda: f"node{rank // 2}"),
        mock.patch.object(compiler, "this_host", read_memory),
        mock.patch.object(dist, "all_reduce", reduce),
    ):
        cluster = autopar.compile(nn.Linear(2, 2), {"zero": 3, "shard_size": 2})._engine.resolution.cluster
    assert (cluster.devices_per_node, cluster.device.memory_bytes) == (2, 2**30 - 3)
    shard, replica = (rank // 2 * 2, rank // 2 * 2 + 1), (rank % 2, rank % 2 + 2)
    assert calls == [(0, 1, 2, 3), replica, shard, "memory"]


def test_job_is_priced_by_its_nodes_and_its_fullest_device_once_all_groups_have_run(ranks):
    ranks.run(4, price_two_nodes)
