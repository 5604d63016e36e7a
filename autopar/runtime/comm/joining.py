"""Choose this rank's device, and join the other ranks of the job."""

import atexit
import logging
import operator
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autopar.errors import AutoparError, OutOfStepError, StrategyError
from autopar.runtime.comm import groups
from autopar.runtime.comm.hosts import Hosts
from autopar.runtime.comm.launchers import Launch, find_launch, stated_local_ranks
from autopar.runtime.comm.world import World

DEFAULT_TIMEOUT_SECONDS = 600
META = torch.device("meta")
_MESH_FORM = (
    "mesh must be a DeviceMesh of shape (dp,), (dp, tp) or (pp, dp, tp) that holds this rank, in ascending order."
)


def joined_world(device: Any, mesh: Any, timeout: Any, home: Callable[[], torch.device] = lambda: META) -> World:
    """The first three are `compile`'s arguments, unchecked. `home` says where the model lies: meta if on no device.

    A rank whose arguments are wrong joins all the same, as it would by default, to tell the others.
    """
    launch, failures = find_launch(), list[Exception]()

    def attempt(work: Callable[[], Any], default: Any) -> Any:
        try:
            return work()
        except Exception as error:
            failures.append(error)
            return default

    seconds = attempt(lambda: _seconds(timeout), DEFAULT_TIMEOUT_SECONDS)
    attempt(lambda: _check_mesh(mesh), None)
    mesh = mesh if isinstance(mesh, DeviceMesh) else None
    members = None if mesh is None else sorted(mesh.mesh.flatten().tolist())
    if members is not None and dist.get_rank() not in members:
        raise StrategyError(_MESH_FORM)
    chosen = attempt(lambda: _made_current(choose_device(device, mesh, home(), launch)), None)
    chosen = chosen or _made_current(choose_device(None, None, META, launch))
    if launch and not dist.is_initialized():
        _start_default_group(launch, chosen, seconds)
    # Other groups depend on the arguments, so the ranks compare those in one that does not.
    lobby = Hosts(chosen, seconds, members, "lobby")
    lobby.roll_call("checking its arguments", failure=failures[0] if failures else None)
    if not lobby.is_same("choosing its device", chosen.type):
        raise OutOfStepError(
            f"Rank {lobby.rank} would train on {chosen}, and another rank on another kind of device. Pass the same "
            "device= on every rank, and check that each sees a GPU."
        )
    return World(chosen, lobby.maximum("choosing its timeout", lambda: seconds), members)


def _seconds(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise AutoparError(f"timeout={timeout!r} is not valid. Give a number of seconds above zero.")
    return timeout


def _check_mesh(mesh: Any) -> None:
    if mesh is None:
        return
    members = mesh.mesh.flatten().tolist() if isinstance(mesh, DeviceMesh) else []
    if not members or mesh.ndim > 3 or members != sorted(members):
        raise StrategyError(_MESH_FORM)


def choose_device(wanted: Any, mesh: DeviceMesh | None, home: torch.device, launch: Launch | None) -> torch.device:
    if wanted is not None:
        device = _usable(wanted, f"device={wanted!r}")
    elif mesh is not None:
        device = _usable(mesh.device_type, f"The mesh's device type {mesh.device_type!r}")
    else:
        device = torch.device("cuda" if _defaults_to_gpu(home, launch) else "cpu")
    if device.type == "cpu":
        return torch.device("cpu")
    return device if device.index is not None else torch.device("cuda", _gpu_index(home, launch))


def _usable(wanted: Any, subject: str) -> torch.device:
    try:
        device = torch.device("cuda", wanted) if type(wanted) is int else torch.device(wanted)
    except (RuntimeError, TypeError):
        device = META
    if device.type not in ("cpu", "cuda"):
        raise AutoparError(
            f"{subject} is not one that autopar trains on. Use 'cpu', 'cuda', or a GPU such as 'cuda:1'."
        )
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device.type == "cuda" and (device.index or 0) >= count:
        raise AutoparError(
            f"{subject} is not there: torch sees {count} GPUs. Check CUDA_VISIBLE_DEVICES and that torch is built for "
            "CUDA, or pass device='cpu'."
        )
    return device


def _defaults_to_gpu(home: torch.device, launch: Launch | None) -> bool:
    if home.type == "cuda":
        return True
    if dist.is_initialized() and not groups.is_fake():
        # `get_backend` says "undefined" for a group that was made without naming one.
        return "nccl" in dist.get_backend_config()
    return torch.cuda.is_available() and (home == META or launch is not None or groups.is_fake())


def _gpu_index(home: torch.device, launch: Launch | None) -> int:
    default: Any = dist.group.WORLD
    if dist.is_initialized() and default.bound_device_id is not None:
        return default.bound_device_id.index
    # Under a launcher, GPU 0 is where a plain `.cuda()` has put every rank's model.
    if home.type == "cuda" and (home.index or launch is None):
        return home.index
    if launch and launch.local_rank is not None:
        # A scheduler may show each rank its own GPU alone.
        return launch.local_rank % torch.cuda.device_count()
    return torch.cuda.current_device()


def _made_current(device: torch.device) -> torch.device:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _start_default_group(launch: Launch, device: torch.device, timeout_seconds: float) -> None:
    init_method = launch.init_method()
    try:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method,
            timedelta(seconds=timeout_seconds),
            launch.world_size,
            launch.rank,
        )
    except (RuntimeError, ValueError) as error:
        raise OutOfStepError(
            f"Rank {launch.rank} of the {launch.world_size} that {launch.launcher} started could not meet the others "
            f"at {init_method}. Every rank must call compile within timeout={timeout_seconds:g} seconds, and reach "
            f"rank 0 at MASTER_ADDR and a free MASTER_PORT. {type(error).__name__}: {error}"
        ) from error
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        groups.forget_groups()
        dist.destroy_process_group()


def count_local_ranks(world: World) -> int:
    """The ranks on this node, as the launcher says, or else those on rank 0's host. All ranks call this."""
    activity = "counting its node's ranks"
    first_host = world.from_first(activity, socket.gethostname)
    counted = world.share(
        activity, world.reduce(activity, lambda: int(socket.gethostname() == first_host), operator.add)
    )
    assert counted
    if stated := stated_local_ranks():
        return stated
    if world.is_rehearsal and world.device.type == "cuda":
        return min(torch.cuda.device_count(), world.size)
    return min(counted, world.size)


def announce(world: World, local_ranks: int, gpu_name: str, is_estimated: bool) -> None:
    """Say where training runs, since a default may have chosen."""
    where = f"{world.device} ({gpu_name})" if world.device.type == "cuda" else "the CPU"
    ranks = f"as rank 0 of {world.size}, with {local_ranks} on this node" if world.size > 1 else "in one process"
    message = f"autopar: training on {where}, {ranks}."
    if world.device.type == "cpu" and torch.cuda.is_available():
        message += " This machine has a GPU; device='cuda' uses it."
    if is_estimated:
        message += (
            " This GPU has no preset, so its speed is estimated from its clocks, with PCIe links. "
            "`autopar calibrate` measures it for cluster=."
        )
    if world.rank == 0:
        _say_once(message)


@cache
def _say_once(message: str) -> None:
    # The lowest level that Python shows without being set up.
    logging.getLogger("autopar").warning(message)
