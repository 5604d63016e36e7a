"""Means and spreads of whole parameters, from the parts that the ranks hold."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from autopar.errors import AutoparError
from autopar.module.parallel_module import ParallelModule
from autopar.runtime.comm.world import World
from autopar.runtime.offload.store import release
from autopar.runtime.state.placement import Placement
from autopar.runtime.state.sharded_tensor import local_part
from autopar.runtime.state.weights import Weights

_CHUNK_ELEMENTS = 2**20
"""How many are widened to float64 at a time."""


@dataclass(frozen=True)
class Statistics:
    """Of one parameter. A standard deviation is the population's, as `std(correction=0)` gives it."""

    weight_mean: float | None
    weight_std: float | None
    gradient_mean: float | None
    gradient_std: float | None
    update_mean: float | None
    update_std: float | None


def parameter_statistics(model: ParallelModule, *, step: Callable[[], object] | None = None) -> dict[str, Statistics]:
    """By name, the mean and standard deviation of each whole weight and gradient. Every rank must call it.

    With `step`, such as `optimizer.step`, it then calls that and also measures the update: the new weight less the
    old. What does not exist, such as a frozen parameter's gradient, is None.
    """
    if not isinstance(model, ParallelModule):
        raise AutoparError(f"parameter_statistics takes what autopar.compile returned, not a {type(model).__name__}.")
    if step is not None and not callable(step):
        raise AutoparError(f"step is a {type(step).__name__}. Give a function, as in step=optimizer.step.")
    gradients = model._engine.session.gradients
    weights, world = gradients.weights, gradients.world
    world.roll_call("in parameter_statistics", detail=step is None)
    gradients.settle()
    weights.flush()
    moments = torch.zeros(len(weights.parameters), 3, 3, dtype=torch.float64, device=world.device)
    earlier: dict[int, torch.Tensor] = {}
    with torch.no_grad():
        for index, (parameter, ownership) in enumerate(zip(weights.parameters, weights.ownership, strict=True)):
            weight = _share(weights.owned(index), ownership)
            moments[index, 0] = _moments(weight)
            if parameter.grad is not None:
                moments[index, 1] = _moments(_share(local_part(parameter.grad, ownership), ownership))
            if step is not None and parameter.requires_grad and weight.numel():
                earlier[index] = _copy(weight, weights, index)
    if step is not None:
        step()
        world.roll_call("in parameter_statistics, after its step")
        weights.flush()
    with torch.no_grad():
        while earlier:
            index, before = earlier.popitem()
            moments[index, 2] = _moments(_share(weights.owned(index), weights.ownership[index]), before)
    return {
        ownership.name: Statistics(*(value if count else None for count, *values in rows for value in values))
        for ownership, rows in zip(weights.ownership, _over_ranks(moments, world).tolist(), strict=True)
    }


def _share(local: torch.Tensor, ownership: Placement) -> torch.Tensor:
    """The elements that this rank counts, flat. Ranks that hold the same ones divide them, and so the work."""
    flat = local.detach().reshape(-1)
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    world = ownership.world
    for axis in ("replica", "shard", "tp"):
        if axis not in ownership.axes:
            flat = flat.tensor_split(world.mesh.size(axis))[world.index(axis)]
    return flat if ownership.counts("pp") else flat[:0]


def _copy(weight: torch.Tensor, weights: Weights, index: int) -> torch.Tensor:
    """An offloaded weight's copy goes to the same store, since the device has no room for it."""
    store = weights.store_of(weights.partition.places[index][0].bucket)
    copy = store.allocate(weight.numel(), weight.dtype).copy_(weight) if store else weight.clone()
    release(copy)
    release(weight)
    return copy


def _moments(flat: torch.Tensor, less: torch.Tensor | None = None) -> torch.Tensor:
    """The count, the sum, and the sum of squared distances from the mean."""
    rows = []
    for start in range(0, len(flat), _CHUNK_ELEMENTS):
        chunk = flat[start : start + _CHUNK_ELEMENTS].to(torch.float64, copy=True)
        if less is not None:
            chunk -= less[start : start + _CHUNK_ELEMENTS]
        total = chunk.sum()
        rows.append(
            torch.stack((total.new_full((), len(chunk)), total, chunk.sub_(total / len(chunk)).square_().sum()))
        )
    for each in (flat,) if less is None else (flat, less):
        release(each)
    if not rows:
        return flat.new_zeros(3, dtype=torch.float64)
    parts = torch.stack(rows)
    count, total, _ = parts.sum(0)
    return torch.stack((count, total, _squares_about(total / count, parts).sum()))


def _squares_about(mean: torch.Tensor, moments: torch.Tensor) -> torch.Tensor:
    """Unlike a sum of plain squares, this keeps a small spread around a large mean."""
    count, total, squares = moments.unbind(-1)
    return squares + count * (total / count.clamp(min=1) - mean).square()


def _over_ranks(moments: torch.Tensor, world: World) -> torch.Tensor:
    """The count, the mean and the standard deviation."""
    sums = moments[..., :2].clone(memory_format=torch.contiguous_format)
    world.all_reduce(sums, None)
    count, mean = sums[..., 0], sums[..., 1] / sums[..., 0]
    squares = _squares_about(mean, moments).contiguous()
    world.all_reduce(squares, None)
    return torch.stack((count, mean, (squares / count).sqrt()), -1)
