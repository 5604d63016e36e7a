"""The collectives between tensor-parallel ranks. Parts may differ in size, so they travel padded to the largest."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from autopar.ir.split import Split
from autopar.runtime import transport
from autopar.runtime.transport import Transfer
from autopar.runtime.world import World


def _numels(world: World, shape: Sequence[int], split: Split) -> list[int]:
    return [math.prod(split.local_shape(shape, rank, world.mesh.tp)) for rank in range(world.mesh.tp)]


def all_reduce(world: World, terms: torch.Tensor, pairwise: bool) -> Transfer:
    if pairwise:
        return transport.swap_and_add(world, "tp", terms.contiguous())
    return transport.all_reduce(world, "tp", terms.clone(memory_format=torch.contiguous_format))


def all_gather(world: World, local: torch.Tensor, shape: Sequence[int], split: Split, pairwise: bool) -> Transfer:
    numels = _numels(world, shape, split)
    parts = local.new_empty(len(numels), numels[0])
    parts[world.index("tp"), : local.numel()].view(local.shape).copy_(local)

    def assemble(_: torch.Tensor) -> torch.Tensor:
        if math.prod(shape[: split.dim]) * split.outer == 1 and not split.parts and numels[0] == numels[-1]:
            return parts.view(shape)
        whole = parts.new_empty(shape)
        for rank, numel in enumerate(numels):
            split.put(whole, parts[rank, :numel], rank, len(numels))
        return whole

    return replace(transport.all_gather(world, "tp", parts.view(-1), pairwise), finish=assemble)


def reduce_scatter(world: World, terms: torch.Tensor, split: Split, pairwise: bool) -> Transfer:
    numels, own = _numels(world, terms.shape, split), world.index("tp")
    parts = terms.new_empty(len(numels), numels[0])
    for rank, numel in enumerate(numels):
        parts[rank, :numel] = split.take(terms, rank, len(numels)).view(-1)
    shape = split.local_shape(terms.shape, own, len(numels))
    transfer = transport.reduce_scatter(world, "tp", parts.view(-1), pairwise)
    return replace(transfer, finish=lambda flat: flat[: numels[own]].view(shape))
