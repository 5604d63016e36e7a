"""Who owns each parameter, how parameters are packed, and the order in which the packs travel."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import torch

from autopar.ir.mesh import Axis

# CUDA kernels and NCCL slow down on addresses that are not multiples of 16 bytes. Counting elements gives a master
# weight, its 16-bit copy and its gradient one layout.
_ALIGNMENT = 8
EVERYONE = -1
"""The owner of what is not sharded."""


@dataclass(frozen=True)
class Slot:
    """A parameter's place in a flat buffer, in elements."""

    parameter: int
    start: int
    numel: int

    @property
    def stop(self) -> int:
        return self.start + self.numel


@dataclass(frozen=True)
class Bucket:
    """Parameters of one dtype that lie side by side in a flat buffer."""

    slots: tuple[Slot, ...]
    numel: int
    dtype: torch.dtype
    owner: int | None
    """The index in the shard group that owns all of it, or None where each rank owns an equal share."""
    ep: int = 1
    """Into how many groups its parameters' experts are split. Then it holds one group, which only its ranks share."""

    def __hash__(self) -> int:
        return hash((self.slots[:1], self.numel))

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @cached_property
    def parameters(self) -> list[int]:
        return [slot.parameter for slot in self.slots]

    @cached_property
    def slot_of(self) -> dict[int, Slot]:
        return {slot.parameter: slot for slot in self.slots}

    @property
    def is_sharded(self) -> bool:
        return self.owner != EVERYONE

    @property
    def shard_axis(self) -> Axis:
        return "expert_shard" if self.ep > 1 else "shard"

    @property
    def replica_axis(self) -> Axis:
        """The ranks that own the same share."""
        return "replica" if self.is_sharded or self.ep > 1 else "dp"

    def share(self, index: int, shard_size: int) -> range:
        """The elements of the buffer that rank `index` of the shard group owns."""
        if self.owner is not None:
            return range(self.numel if self.owner in (index, EVERYONE) else 0)
        numel, index = self.numel // (shard_size // self.ep), index // self.ep
        return range(index * numel, (index + 1) * numel)

    def owned(self, slot: Slot, index: int, shard_size: int) -> range:
        """The elements of one flattened parameter that rank `index` owns."""
        share = self.share(index, shard_size)
        start, stop = max(share.start, slot.start), min(share.stop, slot.stop)
        return range(start - slot.start, stop - slot.start) if start < stop else range(0)

    def owned_of_all(self, slot: Slot, index: int, shard_size: int) -> range:
        """The same, counted over the experts of all groups."""
        owned, first = self.owned(slot, index, shard_size), index % self.ep * slot.numel
        return range(first + owned.start, first + owned.stop) if owned else owned


def pack(numels: dict[int, int], dtype: torch.dtype, owner: int | None, shard_size: int, ep: int = 1) -> Bucket:
    """Lay parameters out in the given order. Any run of them, packed again, keeps its relative offsets."""
    slots, stop = [], 0
    for parameter, numel in numels.items():
        slots.append(Slot(parameter, stop, numel))
        stop += numel + -numel % _ALIGNMENT
    if owner is None:
        stop += -stop % (_ALIGNMENT * shard_size // ep)
    return Bucket(tuple(slots), stop, dtype, owner, ep)


def view_at(flat: torch.Tensor, start: int, shape: tuple[int, ...]) -> torch.Tensor:
    """A slice of a flat buffer in a shape, in one dispatch."""
    return flat.as_strided(shape, _strides(shape), flat.storage_offset() + start)


@cache
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Segment:
    """One allocation of weights. What travels is a run of its parameters, or all of it where it is cut."""

    bucket: Bucket
    zero: int
    """Its ZeRO stage."""
    working_dtype: torch.dtype | None = None
    """That of the copy which graphs read and ranks exchange, where it is not the master itself."""
    offload: str | None = None
    """The tier that stores its weights, gradients and optimizer state. Such a segment is a chunk."""

    @property
    def shards_masters(self) -> bool:
        """With a working copy on every rank, only the owner needs the master."""
        return self.zero == 3 or (self.zero > 0 and self.working_dtype is not None)


@dataclass(frozen=True)
class Partition:
    kind: str
    segments: tuple[Segment, ...]
    imbalance: float
    """The heaviest rank's load over the mean."""
    bucket_bytes: int | None = None
    """The bucket size, where the segments fix it because they are cut."""
    uncut_owners: tuple[int | None, ...] = ()
    """Where `"auto"` has cut tensors, each one's owner if it had not. Per-rank optimizer files may have that layout."""

    @cached_property
    def places(self) -> dict[int, tuple[Segment, Slot]]:
        return {slot.parameter: (segment, slot) for segment in self.segments for slot in segment.bucket.slots}

    def zero(self, bucket: Bucket) -> int:
        return self.places[bucket.slots[0].parameter][0].zero

    @cached_property
    def segment_numbers(self) -> dict[int, int]:
        return {index: number for number, each in enumerate(self.segments) for index in each.bucket.parameters}

    def offload(self, bucket: Bucket) -> str | None:
        return self.places[bucket.slots[0].parameter][0].offload

    @property
    def is_offloaded(self) -> bool:
        return any(each.offload for each in self.segments)


@dataclass(frozen=True)
class Schedule:
    """The collectives between data-parallel ranks. Every trace on every rank starts them in this order."""

    bucket_bytes: int
    weights: tuple[Bucket, ...]
    gradients: tuple[Bucket, ...]
    forward: tuple[int, ...]
    """Weight buckets gathered in forward."""
    backward: tuple[tuple[Literal["gather", "reduce"], int], ...]
    """Weight buckets gathered again and gradient buckets reduced in backward."""
    exchanges: tuple[int, ...] = ()
    """Under `ep`, for each of those, how many collectives between experts start before it."""
