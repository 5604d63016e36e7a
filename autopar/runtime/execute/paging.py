"""What the fetches and evictions of a program do at run time."""

from functools import cached_property

import torch

from autopar.errors import AutoparError
from autopar.ir.sharding import Schedule
from autopar.runtime.comm.transport import Transfer
from autopar.runtime.offload.store import Fetch
from autopar.runtime.state.weights import Weights
from autopar.torch_private import edit_count


class Paging:
    """The part of a `Step` that offload adds."""

    weights: Weights
    schedule: Schedule

    @cached_property
    def _edits(self) -> dict[int, int]:
        return {}

    def start_fetch(self, chunk: int) -> Fetch:
        segment = self.weights.partition.segments[chunk]
        assert segment.offload
        flat = self.weights.stored(segment.bucket)
        if not self.weights.stores[segment.offload].holds(flat):
            self.weights.release(segment)  # `p.data = ...` has moved a weight, so `flat` is a copy.
        return self.weights.stores[segment.offload].fetch(flat)

    def start_fetch_input(self, home: torch.Tensor, tier: str) -> Fetch:
        return self.weights.stores[tier].fetch(home)

    def fetched(self, fetch: Fetch) -> torch.Tensor:
        return fetch()

    def chunk_weight(
        self, flat: torch.Tensor, start: int, stop: int, shape: tuple[int, ...], index: int
    ) -> torch.Tensor:
        # Autograd would notice an edit of a weight that it had saved, but backward fetches this one anew.
        edits = edit_count(self.weights.parameters[index])
        if self._edits.setdefault(index, edits) != edits:
            raise AutoparError(
                f"{self.weights.described[index].name} was modified by an inplace operation between this forward and "
                "its backward. Call backward() first."
            )
        return flat[start:stop].view(shape)

    def evict(self, value: torch.Tensor, tier: str) -> None:
        self.weights.stores[tier].release(value)

    def evict_input(self, value: torch.Tensor, tier: str) -> torch.Tensor:
        return self.weights.stores[tier].put(value)

    def fetch_weights(self, index: int) -> torch.Tensor:
        bucket, world = self.schedule.weights[index], self.weights.world
        if bucket.owner not in (None, world.index("shard")):
            return torch.empty(bucket.numel, dtype=bucket.dtype, device=world.device)
        store = self.weights.store_of(bucket)
        assert store
        return store.fetch(self.weights.stored(bucket), to_edit=bucket.owner is None)()

    def evict_weights(self, transfer: Transfer, index: int) -> None:
        bucket, flat = self.schedule.weights[index], transfer.wait(self.weights.world)
        store = self.weights.store_of(bucket)
        assert store
        if bucket.owner != self.weights.world.index("shard"):
            store.write(self.weights.stored(bucket), flat)
            store.flush()
            self.weights.copy_if_displaced(bucket, flat)
        store.release(flat)
