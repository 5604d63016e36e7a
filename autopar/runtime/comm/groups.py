"""Make autopar's own process groups, beside the user's default one."""

import os
import socket
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

_GROUPS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
"""Per default group, the groups made so far. Each costs threads and sockets, so compiled models share them."""
_NCCL_DEFAULT_INTERFACES = ("ib", "^docker,lo,virbr")
"""What NCCL tries in turn when NCCL_SOCKET_IFNAME is not set."""


def is_fake() -> bool:
    return dist.is_initialized() and dist.get_backend() == "fake"


def own_group(teams: Sequence[Sequence[int]], backend: str, purpose: Hashable, timeout_seconds: float) -> Any:
    """The group of this rank's team. All ranks of all `teams` call this, and no other rank does."""
    made = _GROUPS.setdefault(dist.group.WORLD, {})
    is_everyone = sum(map(len, teams)) == dist.get_world_size()
    timeout, backend = timedelta(seconds=timeout_seconds), "fake" if is_fake() else backend
    for team in teams:
        key, is_own = (tuple(team), backend, purpose), dist.get_rank() in team
        if key not in made and (is_everyone or is_own):
            with _unbound_default_group():
                made[key] = dist.new_group(list(team), timeout, backend, use_local_synchronization=not is_everyone)
        if is_own:
            own = made[key]
    return own


def host_group(members: Sequence[int], device: torch.device, purpose: Hashable, timeout_seconds: float) -> Any:
    """A gloo group that connects two ranks when they first talk. A full mesh would take a socket per rank."""
    settings = {"TORCH_GLOO_LAZY_INIT": "1"}
    nccl_setting = os.environ.get("NCCL_SOCKET_IFNAME")
    # Left alone, gloo listens where the host's name resolves to, which is often the loopback interface.
    follows_nccl = not os.environ.get("GLOO_SOCKET_IFNAME") and (device.type == "cuda" or nccl_setting)
    if follows_nccl and (interface := nccl_interface(nccl_setting, _interfaces())):
        settings["GLOO_SOCKET_IFNAME"] = interface
    # `new_group` takes no options for gloo, which reads these variables as it makes the group.
    with _environment(settings):
        return own_group([members], "gloo", purpose, timeout_seconds)


def forget_groups() -> None:
    _GROUPS.clear()


def nccl_interface(setting: str | None, interfaces: Sequence[str]) -> str | None:
    """The one that NCCL picks. Its setting lists prefixes; a leading ^ excludes them, and = asks for whole names."""
    for rule in (setting,) if setting else _NCCL_DEFAULT_INTERFACES:
        excludes, listed = rule.startswith("^"), rule.removeprefix("^")
        names = tuple(each.partition(":")[0] for each in listed.removeprefix("=").split(",") if each)
        for interface in interfaces:
            is_listed = interface in names if listed.startswith("=") else interface.startswith(names)
            if is_listed != excludes:
                return interface
    return None


def _interfaces() -> list[str]:
    """Those that are up and have an address."""
    states = psutil.net_if_stats()
    return [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if name in states
        and states[name].isup
        and any(each.family in (socket.AF_INET, socket.AF_INET6) for each in addresses)
    ]


@contextmanager
def _unbound_default_group() -> Iterator[None]:
    """After `init_process_group(device_id=...)`, `new_group` splits the default communicator.

    All the job's ranks must take part in a split, and those outside a mesh never would.
    """
    default: Any = dist.group.WORLD
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = bound


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(earlier)
