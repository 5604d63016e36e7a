"""`autopar.compile`."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from autopar.compiler.build import build_engine
from autopar.cost_models.hardware import Cluster
from autopar.ir.mesh import USER_AXES
from autopar.module.parallel_module import ParallelModule
from autopar.passes.user_pass.definition import Pass
from autopar.runtime.comm.joining import DEFAULT_TIMEOUT_SECONDS
from autopar.runtime.comm.world import World
from autopar.strategy import Planned, Strategy


def compile(
    model: nn.Module,
    strategy: Strategy | Planned | dict[str, Any] | str | os.PathLike[str] = "auto",
    *,
    weights: str | os.PathLike[str] | None = None,
    example_inputs: Any = None,
    cluster: Cluster | str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
    mesh: DeviceMesh | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    passes: Sequence[Pass] = (),
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> ParallelModule:
    """Compile `model` for training on all ranks. Every rank calls this, and makes its optimizer afterwards.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keywords; without it the trace waits for the first
    call. `cluster` is the hardware that decisions are priced on, by default this job's. `mesh` picks the ranks, by
    default all. `timeout` is how many seconds a rank waits for the others. If this refuses, the model is untouched.
    `passes` are your own graph transformations. `weights` is a hub name, or a folder or file of safetensors, to load
    shard by shard. A model built in `deferred()` gets its values from there, or else from its constructors.
    `device` is where to train: by default the mesh's, the process group's or the model's, as the manual says.
    """
    engine = build_engine(model, strategy, weights, example_inputs, cluster, device, mesh, dump_dir, passes, timeout)
    with engine.world.all_or_none("compiling"):
        return ParallelModule(engine, mesh or _device_mesh(engine.world))


def _device_mesh(world: World) -> DeviceMesh | None:
    if not dist.is_initialized():
        return None
    axes = {name: axis for name, axis in USER_AXES.items() if world.mesh.size(axis) > 1}
    groups, names = list(map(world.group, axes.values())) or [dist.group.WORLD], tuple(axes) or ("dp",)
    if len(axes) > 1:
        grid = torch.tensor(world.members).view(list(map(world.mesh.size, axes.values())))
        return DeviceMesh.from_group(groups, world.device.type, grid, mesh_dim_names=names)
    return DeviceMesh.from_group(groups[0], world.device.type, mesh_dim_names=names)
