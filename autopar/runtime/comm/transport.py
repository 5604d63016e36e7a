"""The abstract collectives on `torch.distributed`: as the backend's own, or as paired sends and receives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from autopar.ir.collectives import Collective, Kind, pairs_up
from autopar.ir.mesh import Axis
from autopar.ir.split import Split
from autopar.runtime.comm.world import World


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


class Transport:
    """Starts the collectives among the ranks along one axis. Ranks are numbered by their index along it."""

    def __init__(self, world: World, axis: Axis) -> None:
        self._world, self._axis = world, axis
        self._index, self._size = world.place(axis)
        self._others = [index for index in range(self._size) if index != self._index]

    def _pairs_up(self, kind: Kind, root: int | None = None) -> bool:
        return pairs_up(Collective(kind, self._axis, 0, root), self._world.mesh, self._world.backend)

    @property
    def _group(self) -> Any:
        return self._world.group(self._axis)

    def _global_rank(self, index: int) -> int:
        return self._world.members[self._world.peers(self._axis)[index]]

    def _send(self, tensor: torch.Tensor, to: int) -> Any:
        return dist.isend(tensor, self._global_rank(to), self._world.lane(self._axis, to < self._index))

    def _receive(self, tensor: torch.Tensor, source: int) -> Any:
        return dist.irecv(tensor, self._global_rank(source), self._world.lane(self._axis, self._index < source))

    def all_reduce(self, flat: torch.Tensor) -> Transfer:
        """In place."""
        return Transfer([dist.all_reduce(flat, group=self._group, async_op=True)] if flat.numel() else [], flat)

    def broadcast(self, flat: torch.Tensor, root: int) -> Transfer:
        if not self._pairs_up("broadcast", root):
            return Transfer([dist.broadcast(flat, self._global_rank(root), self._group, async_op=True)], flat)
        if self._index == root:
            return Transfer([self._send(flat, peer) for peer in self._others], flat)
        return Transfer([self._receive(flat, root)], flat)

    def reduce(self, flat: torch.Tensor, root: int) -> Transfer:
        """The result is the sum, in place, on the root and empty elsewhere."""
        result = flat if self._index == root else flat.new_empty(0)
        if not self._pairs_up("reduce", root):
            work = dist.reduce(flat, self._global_rank(root), group=self._group, async_op=True)
            return Transfer([work], result, flat)
        if self._index != root:
            return Transfer([self._send(flat, root)], result, flat)
        parts = {peer: torch.empty_like(flat) for peer in self._others}
        works = [self._receive(part, peer) for peer, part in parts.items()]
        return Transfer(works, flat, addends=list(parts.values()))

    def all_gather(self, flat: torch.Tensor) -> Transfer:
        """In place: this rank's share is already where it belongs in `flat`."""
        shares = flat.view(self._size, -1)
        own = shares[self._index]
        if not self._pairs_up("all_gather"):
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return Transfer([gather(flat, own, self._group, async_op=True)], flat)
        works = [self._receive(shares[peer], peer) for peer in self._others]
        return Transfer(works + [self._send(own, peer) for peer in self._others], flat)

    def reduce_scatter(self, flat: torch.Tensor) -> Transfer:
        shares = flat.view(self._size, -1)
        own = shares[self._index]
        if not self._pairs_up("reduce_scatter"):
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            result = torch.empty_like(own)
            return Transfer([scatter(result, flat, group=self._group, async_op=True)], result, flat)
        parts = {peer: torch.empty_like(own) for peer in self._others}
        works = [self._receive(part, peer) for peer, part in parts.items()]
        works += [self._send(shares[peer], peer) for peer in self._others]
        result, *rest = parts.values()
        return Transfer(works, result, flat, [own, *rest])

    def total(self, terms: torch.Tensor) -> Transfer:
        """An all-reduce that leaves `terms` as they are. Addition commutes, so a pair gets the same bits."""
        if not self._pairs_up("all_reduce"):
            return self.all_reduce(terms.clone(memory_format=torch.contiguous_format))
        (peer,), terms = self._others, terms.contiguous()
        theirs = torch.empty_like(terms)
        return Transfer([self._receive(theirs, peer), self._send(terms, peer)], theirs, addends=[terms])

    def _numels(self, shape: Sequence[int], split: Split) -> list[int]:
        """The parts of a split tensor may differ in size, so they travel padded to that of the first."""
        return [math.prod(split.local_shape(shape, rank, self._size)) for rank in range(self._size)]

    def whole(self, part: torch.Tensor, shape: Sequence[int], split: Split) -> Transfer:
        """An all-gather of a split tensor."""
        numels = self._numels(shape, split)
        parts, is_in_runs = part.new_empty(self._size, numels[0]), not split.parts and not split.is_mirrored
        parts[self._index, : part.numel()].view(part.shape).copy_(part)

        def assemble(_: torch.Tensor) -> torch.Tensor:
            if math.prod(shape[: split.dim]) * split.outer == 1 and is_in_runs and numels[0] == numels[-1]:
                return parts.view(shape)
            whole = parts.new_empty(shape)
            for rank, numel in enumerate(numels):
                split.put(whole, parts[rank, :numel], rank, self._size)
            return whole

        return replace(self.all_gather(parts.view(-1)), finish=assemble)

    def part_of_total(self, terms: torch.Tensor, split: Split) -> Transfer:
        """A reduce-scatter into a split tensor."""
        numels = self._numels(terms.shape, split)
        parts = terms.new_empty(self._size, numels[0])
        for rank, numel in enumerate(numels):
            parts[rank, :numel] = split.take(terms, rank, self._size).view(-1)
        shape = split.local_shape(terms.shape, self._index, self._size)
        return replace(self.reduce_scatter(parts.view(-1)), finish=lambda flat: flat[: numels[self._index]].view(shape))

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> Transfer:
        """Each rank gets the next so many of the contiguous `rows`, which arrive in the order of the ranks."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        if not self._pairs_up("all_to_all"):
            return Transfer([dist.all_to_all_single(result, rows, received, sent, self._group, True)], result, rows)
        leaving, arriving = rows.split(sent), result.split(received)
        works = [self._receive(arriving[peer], peer) for peer in self._others if arriving[peer].numel()]
        works += [self._send(leaving[peer], peer) for peer in self._others if leaving[peer].numel()]
        arriving[self._index].copy_(leaving[self._index])
        return Transfer(works, result, rows)

    def resplit(self, part: torch.Tensor, shape: Sequence[int], split: Split, other: Split) -> Transfer:
        """From this rank's part of a tensor under one split to its part under another."""
        place, ranks = (self._index, self._size), range(self._size)
        leaving = [other.take(part, rank, self._size).view(-1) for rank in ranks]
        local_shape = other.local_shape(shape, *place)
        numels = self._numels(local_shape, split)

        def assemble(flat: torch.Tensor) -> torch.Tensor:
            local = flat.new_empty(local_shape)
            for rank, piece in enumerate(flat.split(numels)):
                split.put(local, piece, rank, self._size)
            return local

        return replace(self.all_to_all(torch.cat(leaving), list(map(len, leaving)), numels), finish=assemble)
