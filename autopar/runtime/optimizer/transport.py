"""Bring the pieces of tensors together on their owners, and hand them out again.

Pieces travel along the shard axis, where they form a tensor-parallel slice, and slices along the `tp` axis. Each leg is
one all-to-all for all the tensors, which every rank of the axis starts in the same order.
"""

from collections.abc import Mapping
from typing import TypeAlias

import torch
import torch.distributed as dist

from autopar.ir.mesh import Axis
from autopar.ir.whole_owners import Owner
from autopar.runtime.comm.world import World
from autopar.runtime.offload.store import release
from autopar.runtime.state.weights import Weights

_Messages: TypeAlias = list[tuple[int, torch.Tensor]]
"""Tensors with the index of the rank at the other end."""
_ALIGNMENT_BYTES = 16


def collect(
    weights: Weights, owners: Mapping[int, Owner], parts: Mapping[int, torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Given this rank's part of each parameter's tensor, the whole ones that it owns."""
    world = weights.world
    slices: dict[int, torch.Tensor] = {}
    sends: _Messages = []
    receives: _Messages = []
    for index, part in parts.items():
        placement, owner = weights.ownership[index], dict(owners[index])
        if placement.split is None and not _is_at(world, owner, "tp"):
            continue
        if "shard" not in owner:
            slices[index] = part.to(world.device)
            continue
        sends.append((owner["shard"], part))
        if _is_at(world, owner, "shard"):
            slices[index] = part.new_empty(placement.slice_shape, device=world.device)
            receives += _pieces(weights, index, slices[index])
    _all_to_all(world, "shard", sends, receives)

    sends, arriving = [], dict[int, _Messages]()
    for index, sliced in slices.items():
        placement, owner = weights.ownership[index], dict(owners[index])
        if split := placement.split:
            sends.append((owner["tp"], sliced))
            if _is_at(world, owner, "tp"):
                shapes = (
                    split.local_shape(placement.shape, peer, world.mesh.size("tp"))
                    for peer in range(world.mesh.size("tp"))
                )
                arriving[index] = list(enumerate(map(sliced.new_empty, shapes)))
    _all_to_all(world, "tp", sends, [message for messages in arriving.values() for message in messages])

    wholes = {index: sliced for index, sliced in slices.items() if weights.ownership[index].split is None}
    for index in list(arriving):
        placement = weights.ownership[index]
        assert placement.split
        wholes[index] = slices[index].new_empty(placement.shape)
        for peer, sliced in arriving.pop(index):
            placement.split.put(wholes[index], sliced, peer, world.mesh.size("tp"))
    return wholes


def distribute(
    weights: Weights, owners: Mapping[int, Owner], wholes: Mapping[int, torch.Tensor], parts: Mapping[int, torch.Tensor]
) -> None:
    """Overwrite this rank's part of each parameter's tensor with the owner's whole one."""
    world = weights.world
    slices = dict(wholes) if world.mesh.size("tp") == 1 else _distribute_slices(weights, owners, wholes, parts)
    sends: _Messages = []
    receives: _Messages = []
    for index, part in parts.items():
        if "shard" in (owner := dict(owners[index])):
            receives.append((owner["shard"], part))
            if index in slices:
                sends += _pieces(weights, index, slices[index].contiguous())
    _all_to_all(world, "shard", sends, receives)


def _distribute_slices(
    weights: Weights, owners: Mapping[int, Owner], wholes: Mapping[int, torch.Tensor], parts: Mapping[int, torch.Tensor]
) -> dict[int, torch.Tensor]:
    world, ranks = weights.world, weights.world.mesh.size("tp")
    slices: dict[int, torch.Tensor] = {}
    sends: _Messages = []
    receives: _Messages = []
    for index, part in parts.items():
        placement, owner = weights.ownership[index], dict(owners[index])
        if not _is_at(world, owner, "shard"):
            continue
        slices[index] = part.new_empty(placement.slice_shape, device=world.device) if "shard" in owner else part
        receives.append((owner["tp"], slices[index]))
        if index in wholes:
            split, whole = placement.split, wholes[index]
            sends += [(peer, split.take(whole, peer, ranks) if split else whole) for peer in range(ranks)]
    _all_to_all(world, "tp", sends, receives)
    return slices


def _is_at(world: World, owner: Mapping[Axis, int], axis: Axis) -> bool:
    return axis not in owner or owner[axis] == world.index(axis)


def _pieces(weights: Weights, index: int, sliced: torch.Tensor) -> _Messages:
    """What each rank of the shard group holds of a slice, as views."""
    (segment, slot), ranks = weights.partition.places[index], weights.world.mesh.size("shard")
    spans = (segment.bucket.owned_of_all(slot, peer, ranks) for peer in range(ranks))
    return [(peer, sliced.view(-1)[span.start : span.stop]) for peer, span in enumerate(spans) if span]


def _all_to_all(world: World, axis: Axis, sends: _Messages, receives: _Messages) -> None:
    """Two ranks list the messages between them in the same order. Either all ranks list some message or none does."""
    if not sends and not receives:
        return
    own = world.index(axis)
    kept = ([tensor for peer, tensor in messages if peer == own and tensor.numel()] for messages in (sends, receives))
    for source, target in zip(*kept, strict=True):
        _copy(target, source)
    outgoing, outgoing_bytes, sources = _buffer(world, axis, sends)
    for source, place in sources:
        _copy(place, source)
    incoming, incoming_bytes, targets = _buffer(world, axis, receives)
    with world.guard("exchanging whole tensors for an optimizer"):
        dist.all_to_all_single(incoming, outgoing, incoming_bytes, outgoing_bytes, world.group(axis))
    for target, place in targets:
        _copy(target, place)


def _buffer(
    world: World, axis: Axis, messages: _Messages
) -> tuple[torch.Tensor, list[int], list[tuple[torch.Tensor, torch.Tensor]]]:
    """Room for the messages of other ranks, the bytes per rank, and each tensor with its place in that room."""
    remote = [(peer, tensor) for peer, tensor in messages if peer != world.index(axis) and tensor.numel()]
    remote.sort(key=lambda message: message[0])
    peer_bytes, starts, stop = [0] * world.mesh.size(axis), [], 0
    for peer, tensor in remote:
        padded_bytes = tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES
        starts.append(stop)
        peer_bytes[peer] += padded_bytes
        stop += padded_bytes
    flat = torch.empty(stop, dtype=torch.uint8, device=world.device)
    places = [
        (tensor, flat[start : start + tensor.nbytes].view(tensor.dtype))
        for (_, tensor), start in zip(remote, starts, strict=True)
    ]
    return flat, peer_bytes, places


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source.reshape(target.shape))
    release(source)
    release(target)
