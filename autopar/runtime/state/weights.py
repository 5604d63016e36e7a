"""The model's parameters on this rank, in flat segments."""

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autopar.ir.mesh import Axis
from autopar.ir.program import Parameter, Program
from autopar.ir.sharding import Bucket, Segment, Slot
from autopar.runtime.comm.transport import Transfer, Transport
from autopar.runtime.comm.world import World
from autopar.runtime.offload.store import Store, release
from autopar.runtime.state.late_weights import Arrivals
from autopar.runtime.state.masters import Masters
from autopar.runtime.state.placement import Placement
from autopar.runtime.state.sharded_tensor import Shard, ShardedParameter, ShardedTensor
from autopar.torch_private import is_profiling, move_hooks, own_parameters

RETIRED: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
"""By id, the parameters that `compile` has replaced. An optimizer that holds one would train nothing."""


class Weights:
    def __init__(
        self,
        model: nn.Module,
        described: tuple[Parameter, ...],
        program: Program,
        world: World,
        stores: Mapping[str, Store],
        parts: Callable[[Sequence[tuple[torch.Tensor, Placement]]], Iterator[torch.Tensor]],
    ) -> None:
        """Take over the model's parameters one at a time, with `parts`' values, and put them where `program` says."""
        assert program.partition
        partition, self.stores = program.partition, stores
        self.partition, self.world, self.described, self.splits = partition, world, described, program.splits
        self.program, self.arrivals = program, Arrivals(world)
        self._holders = [program.holders(index) for index in range(len(described))]
        self.parameters: list[nn.Parameter] = list(model.parameters())
        self.ownership = [self._ownership(index) for index in range(len(described))]
        """Per parameter, the part whose gradient and optimizer state are here."""
        self._flats: dict[int, torch.Tensor] = {}
        self._working: dict[int, torch.Tensor] = {}
        """Per segment, like `_flats`, the low-precision copies."""
        self._cast_from: dict[int, int] = {}
        """Per sharded parameter, the version of the master that its working copy holds."""
        originals = list(self.parameters)
        homes: dict[int, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, parameter in own_parameters(module).items():
                homes.setdefault(id(parameter), []).append((module, name))
        order = [index for segment in partition.segments for index in segment.bucket.parameters]
        values = parts([(self.parameters[index], self._stored_part(index)) for index in order])
        for segment in partition.segments:
            if segment.zero or segment.offload:
                self._flats[id(segment)] = self._zeros(segment, len(self._span(segment)), segment.bucket.dtype)
            if segment.working_dtype:
                is_whole = segment.zero < 3 and self._is_here(segment)
                numel = segment.bucket.numel if is_whole else len(self._span(segment))
                self._working[id(segment)] = self._zeros(segment, numel, segment.working_dtype)
            for slot in segment.bucket.slots:
                original = self.parameters[slot.parameter]
                self.parameters[slot.parameter] = placed = self._place(original, next(values), segment, slot)
                for module, name in homes[id(original)]:
                    own_parameters(module)[name] = placed
            self.release(segment)
        _repoint(model, dict(zip(map(id, originals), self.parameters, strict=True)))
        self.masters = Masters(world, partition, self.parameters)
        self._indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}

    def _zeros(self, segment: Segment, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if segment.offload:
            return self.stores[segment.offload].allocate(numel, dtype)  # A new store holds zeros.
        return torch.zeros(numel, dtype=dtype, device=self.world.device)

    def store_of(self, bucket: Bucket) -> Store | None:
        return self.stores.get(self.partition.offload(bucket) or "")

    def release(self, segment: Segment) -> None:
        """After an offloaded segment was read or edited in its store."""
        if segment.offload:
            for flats in (self._flats, self._working):
                if id(segment) in flats:
                    release(flats[id(segment)])

    def flush(self) -> None:
        """Let the host read what was evicted or is still arriving."""
        self.arrivals.wait()
        for store in self.stores.values():
            store.flush()

    def storages(self) -> dict[int, int]:
        """By address, the bytes of weights and working copies that this rank keeps on its device."""
        self.arrivals.wait()
        resident = [each for each in self.partition.segments if not each.offload]
        tensors = [self.local(index) for each in resident for index in each.bucket.parameters]
        tensors += [self._working[id(each)] for each in resident if each.working_dtype]
        return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}

    def index_of(self, parameter: torch.Tensor) -> int:
        return self._indices[id(parameter)]

    def is_cut(self, index: int) -> bool:
        bucket = self.partition.places[index][0].bucket
        return index in self.splits or bucket.owner is None or bucket.ep > 1

    def _slice(self, index: int) -> Placement:
        parameter, split = self.described[index], self.splits[index].split if index in self.splits else None
        key = (parameter.shape, split and (split, self.world.mesh), self._holders[index], self.world.mesh.size("pp"))
        placement = Placement(self.world, parameter.name, parameter.shape, key, split, holders=self._holders[index])
        if index not in self.program.experts:
            return placement
        (group, ep), numel = self.world.place("ep"), self.program.parameters[index].numel
        owned, is_copy = range(group * numel, (group + 1) * numel), self.world.index("expert_shard") > 0
        return replace(placement, key=(key, self.world.mesh), owned=owned, ep=ep, is_copy=is_copy)

    def _is_here(self, segment: Segment) -> bool:
        return self.ownership[segment.bucket.slots[0].parameter].is_here

    def _ownership(self, index: int) -> Placement:
        (segment, slot), world, placement = self.partition.places[index], self.world, self._slice(index)
        if not segment.zero:
            return placement
        owned = segment.bucket.owned_of_all(slot, *world.place("shard"))
        cuts = segment.bucket.owner if segment.bucket.owner is not None else (slot.start, segment.bucket.numel)
        return replace(placement, owned=owned, key=(placement.key, world.mesh, cuts), is_copy=False)

    def _span(self, segment: Segment) -> range:
        """The elements of a segment whose masters are stored here."""
        bucket = segment.bucket
        if not self._is_here(segment):
            return range(0)
        return bucket.share(*self.world.place("shard")) if segment.shards_masters else range(bucket.numel)

    def _home(self, index: int) -> torch.Tensor:
        """Where a parameter's stored elements belong in its segment, flat."""
        segment, slot = self.partition.places[index]
        span = self._span(segment)
        return self._flats[id(segment)][max(slot.start - span.start, 0) : max(slot.stop - span.start, 0)]

    def _stored_part(self, index: int) -> Placement:
        return self.ownership[index] if self.partition.places[index][0].shards_masters else self._slice(index)

    def _place(self, original: nn.Parameter, local: torch.Tensor, segment: Segment, slot: Slot) -> nn.Parameter:
        placement = self._stored_part(slot.parameter)
        original.grad = None
        if segment.zero or segment.offload:
            local = self._home(slot.parameter).view(local.shape).copy_(local)
        elif placement.ep > 1:
            local = local.clone()  # A view would keep all the experts.
        if not placement.axes and not original.is_meta:
            original.data = local
            return original
        if placement.axes:
            placed = ShardedParameter(Shard(local, placement)).requires_grad_(original.requires_grad)
        else:
            # Through `.data`, so that it does not share its count of edits with the rest of its segment.
            placed = nn.Parameter(local.data, original.requires_grad)
        vars(placed).update(vars(original))
        move_hooks(original, placed)
        original.data = original.new_empty(0)
        RETIRED[id(original)] = original
        return placed

    def local(self, index: int) -> torch.Tensor:
        """The plain tensor that this rank stores for a parameter."""
        parameter = self.parameters[index]
        return parameter.shard.local if type(parameter) is ShardedParameter else parameter

    def read(self, index: int) -> torch.Tensor:
        """The tensor that graphs read for a parameter that is not gathered."""
        self.arrivals.wait_for(index)
        segment, slot = self.partition.places[index]
        if segment.working_dtype is None:
            return self.local(index)
        return self._working[id(segment)][slot.start : slot.stop].view(self.ownership[index].read_shape)

    def stale(self) -> list[int]:
        """The parameters whose working copy may be out of date. An edit of a plain one leaves no trace, so it may."""
        segments = (each for each in self.partition.segments if each.working_dtype and self._is_here(each))
        working = (slot.parameter for each in segments for slot in each.bucket.slots)
        return list(filter(self.is_stale, working))

    def is_stale(self, index: int) -> bool:
        parameter = self.parameters[index]
        return not isinstance(parameter, ShardedTensor) or parameter.shard.version != self._cast_from.get(index)

    def cast(self, index: int) -> None:
        """Bring this rank's part of a working copy up to date."""
        self.arrivals.wait()
        (segment, slot), master, parameter = self.partition.places[index], self.local(index), self.parameters[index]
        span = self._span(segment)
        start = max(slot.start, span.start) - (span.start if segment.zero == 3 else 0)
        # Through `.data`, so that a second forward does not look like an edit to the first one's backward.
        self._working[id(segment)].data[start : start + master.numel()].view(master.shape).copy_(master.detach())
        self.release(segment)
        if isinstance(parameter, ShardedTensor):
            self._cast_from[index] = parameter.shard.version

    def owned(self, index: int) -> torch.Tensor:
        """The part of a parameter that this rank's optimizer updates, sharing its storage."""
        parameter = self.parameters[index]
        if self.partition.places[index][0].shards_masters:
            return self.local(index)
        if index in self.program.experts:
            segment, slot = self.partition.places[index]
            owned = segment.bucket.owned(slot, *self.world.place("shard"))
            return self.local(index).view(-1)[owned.start : owned.stop].view(self.ownership[index].local_shape)
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
        return self.ownership[index].within(self.local(index).data)

    def _displaced(self, bucket: Bucket) -> bool:
        """Whether `p.data = ...` has moved a parameter. The old storage may be a backup, so it is left alone."""
        segment, first = self.partition.places[bucket.slots[0].parameter]
        if segment.working_dtype:
            return False
        address, itemsize = self._flats[id(segment)].data_ptr(), bucket.dtype.itemsize
        start = self._span(segment).start - (first.start - bucket.slots[0].start)
        for slot in bucket.slots:
            local = self.local(slot.parameter)
            is_home = local.data_ptr() == address + max(slot.start - start, 0) * itemsize and local.is_contiguous()
            if not is_home and local.numel():
                return True
        return False

    def stored(self, bucket: Bucket) -> torch.Tensor:
        """What this rank stores of a bucket, flat: a slice of its segment, or a copy if a parameter has moved."""
        segment, first = self.partition.places[bucket.slots[0].parameter]
        flat = (self._working if segment.working_dtype else self._flats)[id(segment)]
        if bucket.owner is not None:
            flat = flat[first.start : first.start + bucket.numel]
        if self._displaced(bucket):
            flat, start = flat.clone(), 0 if bucket.owner is not None else self._span(segment).start
            for slot in bucket.slots:
                flat[max(slot.start - start, 0) : max(slot.stop - start, 0)] = (
                    self.local(slot.parameter).detach().flatten()
                )
        return flat

    def start_gather(self, bucket: Bucket, stored: torch.Tensor, axis: Axis) -> Transfer:
        """From what each rank stores of a bucket to all of it."""
        transport, flat = Transport(self.world, axis), stored
        if len(stored) != bucket.numel:
            share = bucket.share(*self.world.place("shard"))
            flat = stored.new_empty(bucket.numel)
            flat[share.start : share.stop] = stored
        with self.world.guard("gathering weights"):
            return transport.all_gather(flat) if bucket.owner is None else transport.broadcast(flat, bucket.owner)

    def keep(self, bucket: Bucket, transfer: Transfer) -> None:
        """Make an exchanged bucket the parameters' values, now or before they are next read."""
        segment = self.partition.places[bucket.slots[0].parameter][0]
        parameters = {index: self.parameters[index] for index in bucket.parameters}
        shards = {index: each.shard for index, each in parameters.items() if isinstance(each, ShardedTensor)}
        # The profiler crashes on a transfer that outlives it.
        if len(shards) == len(parameters) and not self._displaced(bucket) and not is_profiling():
            self.arrivals.expect(transfer, dict.fromkeys(shards) if segment.working_dtype else shards)
        else:
            self.copy_if_displaced(bucket, transfer.wait(self.world))

    def copy_if_displaced(self, bucket: Bucket, flat: torch.Tensor) -> None:
        if self._displaced(bucket):
            for slot in bucket.slots:
                local = self.local(slot.parameter)
                local.data.copy_(flat[slot.start : slot.stop].view(local.shape))

    def touch(self, changed: Iterable[int]) -> None:
        for index in changed:
            if type(parameter := self.parameters[index]) is ShardedParameter:
                parameter.shard.touch()


def _repoint(model: nn.Module, successors: dict[int, nn.Parameter]) -> None:
    """Update the attributes that hold parameters a second time, in a plain list, tuple or dict."""
    seen: set[int] = set()

    def updated(value: Any) -> Any:
        if type(value) is tuple:
            entries = tuple(map(updated, value))
            return value if all(map(operator.is_, entries, value)) else entries
        if type(value) in (list, dict) and id(value) not in seen:
            seen.add(id(value))
            for key in list(value) if type(value) is dict else range(len(value)):
                value[key] = updated(value[key])
        return successors.get(id(value), value)

    for module in model.modules():
        updated(vars(module))
