"""An optimizer's state as a single process would have it, from the parts on the ranks or from per-rank files."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from autopar.errors import AutoparError
from autopar.ir.mesh import AXES
from autopar.runtime.comm.meeting import check_room
from autopar.runtime.comm.world import World
from autopar.runtime.offload.store import release
from autopar.runtime.optimizer.layout import Layout, holds_state, localise, outside_placement
from autopar.runtime.optimizer.paging import counts_on_device
from autopar.runtime.state.placement import Placement
from autopar.runtime.state.weights import Weights
from autopar.torch_private import pytree

STAMP = "autopar_shard"
"""In each group of a state dict that holds one rank's part: a checksum of which part."""
ACTIVITY = "in the state_dict() of an optimizer with sharded state"
WAY_OUT = "autopar.save writes each rank's part and gathers nothing."


@dataclass(frozen=True)
class _Outline:
    """Stands for a tensor while the ranks agree on the form of a parameter's state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_divided: bool


@dataclass(frozen=True)
class _Report:
    rank: int
    state: Any
    """With outlines in place of all tensors but scalars."""


def _agree(world: World, placements: Mapping[int, Placement], states: Mapping[Any, Any]) -> dict[int, _Report]:
    """For each parameter that has state, what the first of the ranks that hold it says of it."""

    def outline(tensor: torch.Tensor, placement: Placement) -> Any:
        if tensor.shape == placement.local_shape != placement.shape:
            return _Outline(placement.shape, tensor.dtype, True)
        is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        if is_dense and tensor.ndim:
            return _Outline(tuple(tensor.shape), tensor.dtype, False)
        return tensor.detach().to("cpu", copy=True)

    def describe() -> dict[int, Any]:
        return {
            number: pytree.tree_map_only(torch.Tensor, lambda tensor, own=placement: outline(tensor, own), state)  # type: ignore[misc]
            for number, placement in placements.items()
            if (state := states.get(number)) and holds_state(placement) and all(placement.counts(axis) for axis in AXES)
        }

    reports: dict[int, _Report] = {}
    for rank, described in enumerate(world.together(ACTIVITY, describe)):
        for number, state in described.items():
            reports.setdefault(number, _Report(rank, state))
    return dict(sorted(reports.items()))


def _whole_state(report: _Report, placement: Placement, state: Any) -> Any:
    """One parameter's state on the CPU of every rank."""
    world = placement.world
    leaves, structure = pytree.tree_flatten_with_path(report.state)
    own = dict(pytree.tree_flatten_with_path(state)[0]) if holds_state(placement) else {}

    def whole(outline: _Outline, local: torch.Tensor | None) -> torch.Tensor:
        if outline.is_divided:
            # A rank with no element of the parameter has no state for it.
            local = torch.zeros(placement.local_shape, dtype=outline.dtype) if local is None else local
            tensor = placement.gather(local.detach())
        else:
            tensor = torch.zeros(outline.shape, dtype=outline.dtype, device=world.device)
            if world.rank == report.rank and local is not None:
                tensor.copy_(local.detach())
            # Only one rank adds anything, so a sum of bytes is exact for every dtype.
            world.all_reduce(tensor.view(-1).view(torch.uint8), None)
        if local is not None:
            release(local)
        return tensor.cpu()

    values = [whole(leaf, own.get(path)) if isinstance(leaf, _Outline) else leaf for path, leaf in leaves]
    return pytree.tree_unflatten(values, structure)


def gather_state_dict(optimizer: Optimizer, layout: Layout, worlds: list[World], state_dict: dict[str, Any]) -> None:
    """Put whole copies in place of this rank's parts. All ranks call it."""
    placements: dict[int, Placement] = {}
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for parameter, number in zip(group["params"], saved["params"], strict=True):
            placements[number] = layout.get(parameter) or outside_placement(worlds[0], "parameter", parameter.shape)
    parts = state_dict["state"]
    wholes: dict[Any, Any] = {}
    for world in worlds:
        own = {number: placement for number, placement in placements.items() if placement.world is world}
        reports = _agree(world, own, parts)
        leaves = pytree.tree_leaves([report.state for report in reports.values()])
        nbytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves if isinstance(leaf, _Outline))
        check_room(world, ACTIVITY, nbytes, WAY_OUT)
        wholes |= {number: _whole_state(report, own[number], parts.get(number)) for number, report in reports.items()}
    covered = {number for number, placement in placements.items() if placement.world in worlds}
    state_dict["state"] = wholes | {key: state for key, state in parts.items() if key not in covered}


def adopt_per_rank_state(optimizer: Optimizer, layout: Layout, homes: Mapping[torch.Tensor, Weights]) -> None:
    """After each rank has loaded a state dict with its own part only: check that, and lay the parts out anew."""
    world = next(iter(homes.values())).world
    for place in (_as_gradient, _as_uncut):
        saved = {parameter: place(weights, weights.index_of(parameter)) for parameter, weights in homes.items()}
        if all(world.together("checking a loaded optimizer state", _stamp_check(optimizer, saved))):
            break
    else:
        raise AutoparError(
            "The optimizer state that was loaded is the part of another rank, strategy or number of ranks. Such files "
            "were saved one per rank: load each on its own rank, under the strategy that saved it."
        )
    for parameter, placement, state in _whole_states(optimizer, saved):
        localise(state, placement if (own := layout.get(parameter)) is None else own)
        optimizer.state[parameter] = _on_device(state, parameter.device, counts_on_device(optimizer, parameter))
    for group in optimizer.param_groups:
        group.pop(STAMP, None)


def _as_gradient(weights: Weights, index: int) -> Placement:
    return weights.ownership[index]


def _as_uncut(weights: Weights, index: int) -> Placement:
    placement, owners = weights.ownership[index], weights.partition.uncut_owners
    if not owners or placement.owned is None:
        return placement
    is_owner = owners[index] == weights.world.index("shard")
    return replace(placement, owned=range(math.prod(placement.slice_shape) if is_owner else 0))


def _stamp_check(optimizer: Optimizer, saved: Mapping[torch.Tensor, Placement]) -> Callable[[], bool]:
    def stamp(group: dict[str, Any]) -> int:
        placements = [saved[parameter] for parameter in group["params"] if parameter in saved]
        parts = [(each.is_here and each.owned, each.split and each.world.index("tp")) for each in placements]
        return zlib.crc32(repr(parts).encode())

    return lambda: all(group[STAMP] == stamp(group) for group in optimizer.param_groups if STAMP in group)


def _whole_states(
    optimizer: Optimizer, saved: Mapping[torch.Tensor, Placement]
) -> Iterator[tuple[torch.Tensor, Placement, Any]]:
    parameters = [parameter for parameter, placement in saved.items() if placement.axes]
    for world in dict.fromkeys(saved[parameter].world for parameter in parameters):
        placements = {number: saved[each] for number, each in enumerate(parameters) if saved[each].world is world}
        reports = _agree(world, placements, {number: optimizer.state.get(parameters[number]) for number in placements})
        for number, report in reports.items():
            parameter, placement = parameters[number], placements[number]
            yield parameter, placement, _whole_state(report, placement, optimizer.state.get(parameter))


def _on_device(state: dict[Any, Any], device: torch.device, with_step: bool) -> dict[Any, Any]:
    """Where `load_state_dict` puts each value."""
    moved = {key: value for key, value in state.items() if with_step or key != "step"}
    return state | pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), moved)
