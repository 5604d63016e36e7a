"""The abstract collectives on `torch.distributed`: as the backend's own, or as paired sends and receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from autopar.ir.mesh import Axis
from autopar.runtime.world import World


@dataclass
class Transfer:
    """A started collective. It keeps its buffers alive until `wait`."""

    works: Sequence[Any]
    result: torch.Tensor
    source: torch.Tensor | None = None
    addends: Sequence[torch.Tensor] = ()
    """Parts of a sum that are added to the result when they have arrived."""
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None

    def wait(self, world: World) -> torch.Tensor:
        with world.guard("waiting for a collective"):
            for work in self.works:
                work.wait()
        for addend in self.addends:
            self.result.add_(addend)
        return self.finish(self.result) if self.finish else self.result


def _others(world: World, axis: Axis) -> list[int]:
    """The index of every other rank along `axis`."""
    return [index for index, rank in enumerate(world.peers(axis)) if rank != world.rank]


def _global_rank(world: World, axis: Axis, index: int) -> int:
    return world.members[world.peers(axis)[index]]


def _send(world: World, axis: Axis, tensor: torch.Tensor, to: int) -> Any:
    return dist.isend(tensor, _global_rank(world, axis, to), world.lane(axis, to < world.index(axis)))


def _receive(world: World, axis: Axis, tensor: torch.Tensor, source: int) -> Any:
    return dist.irecv(tensor, _global_rank(world, axis, source), world.lane(axis, world.index(axis) < source))


def all_reduce(world: World, axis: Axis, flat: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> Transfer:
    return Transfer([dist.all_reduce(flat, op, world.group(axis), async_op=True)] if flat.numel() else [], flat)


def swap_and_add(world: World, axis: Axis, terms: torch.Tensor) -> Transfer:
    """An all-reduce between two ranks. Addition commutes, so both get the same bits."""
    (peer,) = _others(world, axis)
    theirs = torch.empty_like(terms)
    return Transfer([_receive(world, axis, theirs, peer), _send(world, axis, terms, peer)], theirs, addends=[terms])


def broadcast(world: World, axis: Axis, flat: torch.Tensor, root: int, pairwise: bool) -> Transfer:
    group = world.group(axis)
    if not pairwise:
        return Transfer([dist.broadcast(flat, _global_rank(world, axis, root), group, async_op=True)], flat)
    if world.index(axis) == root:
        return Transfer([_send(world, axis, flat, peer) for peer in _others(world, axis)], flat)
    return Transfer([_receive(world, axis, flat, root)], flat)


def reduce(world: World, axis: Axis, flat: torch.Tensor, root: int, pairwise: bool) -> Transfer:
    """The result is the sum, in place, on the root and empty elsewhere."""
    group, is_root = world.group(axis), world.index(axis) == root
    result = flat if is_root else flat.new_empty(0)
    if not pairwise:
        return Transfer([dist.reduce(flat, _global_rank(world, axis, root), group=group, async_op=True)], result, flat)
    if not is_root:
        return Transfer([_send(world, axis, flat, root)], result, flat)
    parts = {peer: torch.empty_like(flat) for peer in _others(world, axis)}
    works = [_receive(world, axis, part, peer) for peer, part in parts.items()]
    return Transfer(works, flat, addends=list(parts.values()))


def all_gather(world: World, axis: Axis, flat: torch.Tensor, pairwise: bool) -> Transfer:
    """In place: this rank's share is already where it belongs in `flat`."""
    group, shares = world.group(axis), flat.view(world.mesh.size(axis), -1)
    own = shares[world.index(axis)]
    if not pairwise:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return Transfer([gather(flat, own, group, async_op=True)], flat)
    works = [_receive(world, axis, shares[peer], peer) for peer in _others(world, axis)]
    return Transfer(works + [_send(world, axis, own, peer) for peer in _others(world, axis)], flat)


def reduce_scatter(world: World, axis: Axis, flat: torch.Tensor, pairwise: bool) -> Transfer:
    group, shares = world.group(axis), flat.view(world.mesh.size(axis), -1)
    own = shares[world.index(axis)]
    if not pairwise:
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        result = torch.empty_like(own)
        return Transfer([scatter(result, flat, group=group, async_op=True)], result, flat)
    parts = {peer: torch.empty_like(own) for peer in _others(world, axis)}
    works = [_receive(world, axis, part, peer) for peer, part in parts.items()]
    works += [_send(world, axis, shares[peer], peer) for peer in _others(world, axis)]
    result, *rest = parts.values()
    return Transfer(works, result, flat, [own, *rest])
