"""Gradients from bucket to `.grad`.

A bucket holds contributions whose sum over the data-parallel ranks is the gradient. What has accumulated earlier is
folded in when the bucket opens, so accumulation needs no second copy and is right with or without `no_sync`.
"""

import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from autopar.errors import AutoparError
from autopar.ir.sharding import Bucket, Slot, view_at
from autopar.kernels.experts import add_products
from autopar.runtime.offload.store import Store
from autopar.runtime.state.sharded_tensor import Shard, ShardedTensor, local_part
from autopar.runtime.state.weights import Weights
from autopar.torch_private import accumulator, base_of

Reducer = Callable[[Collection[Bucket], Collection[int]], None]
"""Reduces these buckets, given the parameters that have a gradient on any rank."""


class OpenBucket:
    """A gradient bucket that is being filled."""

    def __init__(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None:
        self.flat, self._scale, self._slots = flat, scale, bucket.slot_of
        self.empty = set(self._slots)

    def view(self, parameter: int) -> torch.Tensor:
        slot = self._slots[parameter]
        return self.flat[slot.start : slot.stop]

    def write(self, parameter: int, value: torch.Tensor) -> None:
        target = view_at(self.flat, self._slots[parameter].start, value.shape)
        if parameter in self.empty:
            torch.mul(value, self._scale, out=target)
            self.empty.remove(parameter)
        else:
            target.add_(value, alpha=self._scale)

    def write_product(
        self, parameter: int, left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor | None
    ) -> None:
        start, shape, beta = (
            self._slots[parameter].start,
            (left.size(0), right.size(1)),
            int(parameter not in self.empty),
        )
        if offsets is None:
            view_at(self.flat, start, shape).addmm_(left, right, beta=beta, alpha=self._scale)
        else:
            add_products(view_at(self.flat, start, (len(offsets), *shape)), left, right, offsets, beta, self._scale)
        self.empty.discard(parameter)

    def sealed(self) -> torch.Tensor:
        """The buffer, with zeros for the gradients that this rank does not have."""
        while self.empty:
            self.view(self.empty.pop()).zero_()
        return self.flat


class Gradients:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.world = weights, weights.world
        self._deferred: dict[Bucket, Reducer] = {}
        self._homes: dict[Bucket, Callable[[], torch.Tensor | None]] = {}
        self.accumulators: dict[int, torch.autograd.graph.Node] = {}
        is_moved = any(each.zero or each.offload for each in weights.partition.segments)
        self.is_watching = self.world.size > 1 or is_moved
        """False where autograd can be left to make `.grad`."""
        self.receive: Callable[[int, torch.Tensor | None], None]
        """What gets the gradients that autograd finds."""
        self.watch_autograd()

    def watch_autograd(self) -> None:
        """Catch gradients from outside the graphs. A parameter gets a new accumulator when its device changes."""
        for index, parameter in enumerate(self.weights.parameters):
            if self.is_watching and (parameter.is_floating_point() or parameter.is_complex()):
                trainable = parameter.requires_grad
                node = accumulator(parameter.requires_grad_())
                parameter.requires_grad_(trainable)
                if self.accumulators.get(index) is not node:
                    node.register_prehook(partial(_from_autograd, weakref.ref(self), index))
                    self.accumulators[index] = node

    def existing(self) -> frozenset[int]:
        return frozenset(index for index, parameter in enumerate(self.weights.parameters) if parameter.grad is not None)

    def shards(self) -> list[Shard]:
        gradients = (parameter.grad for parameter in self.weights.parameters)
        return [each.shard for each in gradients if isinstance(each, ShardedTensor)]

    def earlier(self, index: int) -> tuple[torch.Tensor, bool] | None:
        """What this rank has of a gradient so far, and whether that is still unreduced."""
        gradient = self.weights.parameters[index].grad
        if isinstance(gradient, ShardedTensor) and gradient.shard.unreduced:
            return gradient.shard.local, True
        return None if gradient is None else (local_part(gradient, self.weights.ownership[index]), False)

    def open(self, bucket: Bucket) -> OpenBucket:
        mesh = self.world.mesh
        parameters = self.weights.parameters
        begun = (slot for slot in bucket.slots if parameters[slot.parameter].grad is not None)
        earlier = {slot: found for slot in begun if (found := self.earlier(slot.parameter)) and found[0].numel()}
        store = self.weights.store_of(bucket)
        flat = None if store else _common_buffer(bucket, {slot: tensor for slot, (tensor, _) in earlier.items()})
        reused = flat is not None
        if flat is None:
            flat = torch.empty(bucket.numel, dtype=bucket.dtype, device=self.world.device)
        opened = OpenBucket(bucket, flat, 1 / mesh.size("dp"))
        for slot, (tensor, unreduced) in earlier.items():
            target = opened.view(slot.parameter)
            if tensor.numel() < slot.numel:
                owned = bucket.owned(slot, self.world.index("shard"), mesh.size("shard"))
                target = target.zero_()[owned.start : owned.stop]
            if store:
                store.read_into(target.view(tensor.shape), tensor)
            elif not reused:
                target.view(tensor.shape).copy_(tensor)
            if not unreduced and (replicas := mesh.size(bucket.replica_axis)) > 1:
                target.div_(replicas)
            opened.empty.remove(slot.parameter)
        return opened

    def adopt(self, bucket: Bucket, index: int, value: torch.Tensor) -> OpenBucket:
        """Open a bucket of one gradient in the storage of `value`, unless there is something to add it to."""
        if self.weights.parameters[index].grad is not None or not value.is_contiguous():
            opened = self.open(bucket)
            opened.write(index, value)
            return opened
        ranks = self.world.mesh.size("dp")
        opened = OpenBucket(bucket, (value.div_(ranks) if ranks > 1 else value).view(-1), 1 / ranks)
        opened.empty.clear()
        return opened

    def keep(self, bucket: Bucket, share: torch.Tensor, present: Collection[int]) -> None:
        start = bucket.share(*self.world.place("shard")).start
        self._deferred.pop(bucket, None)
        share = self._evicted(bucket, share, present)
        nothing, store = share[:0], self.weights.store_of(bucket)
        for slot in bucket.slots:
            if slot.parameter in present:
                shape = self.weights.ownership[slot.parameter].local_shape
                local = nothing if shape == (0,) else view_at(share, max(slot.start - start, 0), shape)
                self._assign(slot.parameter, local, False, store)

    def defer(self, bucket: Bucket, opened: OpenBucket, present: Collection[int], reducer: Reducer) -> None:
        self._deferred[bucket] = reducer
        opened.flat = self._evicted(bucket, opened.sealed(), present)
        for index in bucket.parameters:
            if index in present:
                self.assign(index, opened.view(index), True)

    def _evicted(self, bucket: Bucket, flat: torch.Tensor, present: Collection[int]) -> torch.Tensor:
        """An offloaded bucket's gradients in their store: where the earlier ones lie, if there are any."""
        store = self.weights.store_of(bucket)
        if store is None or not any(index in present for index in bucket.parameters):
            return flat
        earlier = [found[0] for index in bucket.parameters if (found := self.earlier(index)) and found[0].numel()]
        home = self._homes.get(bucket, lambda: None)()
        if (
            home is None
            or home.shape != flat.shape
            or not earlier
            or any(base_of(each) is not home for each in earlier)
        ):
            home = store.allocate(flat.numel(), flat.dtype)
            self._homes[bucket] = weakref.ref(home)
        store.write(home, flat)
        return home

    def assign(self, index: int, local: torch.Tensor, unreduced: bool) -> None:
        store = self.weights.store_of(self.weights.partition.places[index][0].bucket)
        self._assign(index, local.to(self.weights.parameters[index].device), unreduced, store)

    def _assign(self, index: int, local: torch.Tensor, unreduced: bool, store: Store | None) -> None:
        parameter, ownership = self.weights.parameters[index], self.weights.ownership[index]
        family: weakref.ref[Any] = weakref.ref(self)
        gradient, local = parameter.grad, local.to(parameter.device) if store else local
        # Ops on a wrapper release the pages that they map, so clipping does not bring all gradients into memory.
        is_wrapped = ownership.axes or unreduced or (store is not None and store.is_mapped)
        if gradient is not None and isinstance(gradient, ShardedTensor) and gradient.shard.family == family:
            gradient.shard.local, gradient.shard.unreduced = local, unreduced
            gradient.shard.touch()
        elif is_wrapped:
            parameter.grad = ShardedTensor(Shard(local, ownership, family, unreduced))
        if not is_wrapped:
            parameter.grad = local

    def settle(self, before_step: bool = False) -> None:
        """Reduce what `no_sync` put off, because someone is about to read it."""
        if not self._deferred or not any(shard.unreduced for shard in self.shards()):
            return
        world, own = self.world, self.existing()
        present = world.union("reducing the gradients that no_sync put off", own)
        for reducer in dict.fromkeys(self._deferred.values()):
            reducer({bucket for bucket, each in self._deferred.items() if each == reducer}, present)
        if present != own and not before_step:
            raise AutoparError("Only some ranks have certain gradients so far. Run the last backward outside no_sync.")

    def add_from_outside(self, index: int, gradient: torch.Tensor) -> None:
        """Average a gradient that no bucket has carried, such as that of an L2 penalty."""
        world, ownership = self.world, self.weights.ownership[index]
        world.roll_call(f"adding to the gradient of {ownership.name} from outside the model", "stage")
        mean = (gradient.detach().to_dense() / world.mesh.size("stage")).to(world.device).contiguous()
        world.all_reduce(mean, "dp")
        world.all_reduce(mean, "tp")
        local, earlier = ownership.take(mean).to(gradient.device), self.weights.parameters[index].grad
        self.assign(index, local.clone() if earlier is None else local + local_part(earlier, ownership), False)


def _from_autograd(
    gradients: weakref.ref[Gradients], index: int, incoming: tuple[torch.Tensor | None]
) -> tuple[None] | None:
    if (alive := gradients()) is None:
        return None
    alive.receive(index, None if incoming[0] is None else incoming[0].detach())
    return (None,)


def _common_buffer(bucket: Bucket, gradients: dict[Slot, torch.Tensor]) -> torch.Tensor | None:
    """The buffer of an earlier backward, if all the bucket's gradients still lie in it."""
    if len(gradients) < len(bucket.slots):
        return None
    first = next(iter(gradients.values()))
    flat = first.view(-1) if first.numel() == bucket.numel and first.is_contiguous() else base_of(first)
    if flat is None or flat.shape != (bucket.numel,):
        return None
    start, itemsize = flat.data_ptr(), bucket.dtype.itemsize
    in_place = all(
        tensor.numel() == slot.numel and tensor.is_contiguous() and tensor.data_ptr() == start + slot.start * itemsize
        for slot, tensor in gradients.items()
    )
    return flat if in_place else None
