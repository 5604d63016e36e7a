"""What the program's own ops do at run time. An emitted graph calls these methods on its first argument."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from autopar.ir.loss_kernels import projection
from autopar.ir.sharding import Schedule
from autopar.ir.split import Split
from autopar.runtime import tensor_collectives, transport
from autopar.runtime.draws import Draws
from autopar.runtime.gradients import Gradients, OpenBucket
from autopar.runtime.lazy_result import LazyResult
from autopar.runtime.offload_step import Paging
from autopar.runtime.transport import Transfer


@dataclass
class Step(Paging):
    """The state of one forward and its backward, or of one weight exchange."""

    gradients: Gradients
    schedule: Schedule
    sizes: dict[str, Any]
    seed: int = 0
    present: Collection[int] = ()
    """The parameters that have a gradient, on any rank, once this backward is done."""
    inbox: dict[Any, Any] = field(default_factory=dict)
    outbox: dict[Any, Any] = field(default_factory=dict)
    """What a pipeline stage gets from its neighbour and leaves for it. The timetable says when they travel."""

    def __post_init__(self) -> None:
        self.weights, self.world = self.gradients.weights, self.gradients.world

    def size(self, name: str) -> Any:
        return self.sizes[name]

    def define_size(self, name: str, value: Any, path: tuple[int, ...]) -> Any:
        for index in path:
            value = value.shape[index] if isinstance(value, torch.Tensor) else value[index]
        self.sizes[name] = value
        return value

    @cached_property
    def _draws(self) -> Draws:
        return Draws(self.world, self.seed)

    def draw(self, draw: int, is_split: bool, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._draws.run(draw, is_split, op, *args, **kwargs)

    def start_all_reduce(self, terms: torch.Tensor, pairwise: bool) -> Transfer:
        with self.world.guard("summing activations"):
            return tensor_collectives.all_reduce(self.world, terms, pairwise)

    def start_all_gather(
        self, part: torch.Tensor, shape: Sequence[int], split: Sequence[Any], pairwise: bool
    ) -> Transfer:
        with self.world.guard("gathering activations"):
            return tensor_collectives.all_gather(self.world, part, shape, Split(*split), pairwise)

    def start_reduce_scatter(self, terms: torch.Tensor, split: Sequence[Any], pairwise: bool) -> Transfer:
        with self.world.guard("summing activations"):
            return tensor_collectives.reduce_scatter(self.world, terms, Split(*split), pairwise)

    def split_result(self, part: torch.Tensor, shape: Sequence[int], split: Sequence[Any], index: int) -> torch.Tensor:
        world = self.world

        def gather() -> torch.Tensor:
            world.roll_call("reading an output that tensor parallelism splits, such as logits", "tp", (index, shape))
            return tensor_collectives.all_gather(world, part, shape, Split(*split), world.backend == "gloo").wait(world)

        return LazyResult(shape, part, [gather])

    def lazy_result(
        self, left: torch.Tensor, right: torch.Tensor, bias: Any, shape: Sequence[int], dtype: torch.dtype, index: int
    ) -> torch.Tensor:
        def compute() -> torch.Tensor:
            with torch.autocast(left.device.type, enabled=False):
                return projection(left, right, bias).view(shape).to(dtype)

        return LazyResult(shape, left.new_empty(0, dtype=dtype), [compute])

    def send(self, value: Any, name: str) -> None:
        self.outbox[name] = value

    def receive(self, name: str) -> Any:
        return self.inbox.pop(name)

    def parameter(self, index: int) -> torch.Tensor:
        return self.weights.read(index)

    def write_back(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        tensor.copy_(value)

    def stored_weights(self, index: int) -> torch.Tensor:
        return self.weights.stored(self.schedule.weights[index]).to(self.world.device)

    def start_gather(self, stored: torch.Tensor, index: int, pairwise: bool) -> Transfer:
        bucket, world, flat = self.schedule.weights[index], self.world, stored
        if len(stored) != bucket.numel:
            share = bucket.share(world.index("shard"), world.mesh.shard)
            flat = stored.new_empty(bucket.numel)
            flat[share.start : share.stop] = stored
        with world.guard("gathering weights"):
            if bucket.owner is None:
                return transport.all_gather(world, "shard", flat, pairwise)
            return transport.broadcast(world, "shard", flat, bucket.owner, pairwise)

    def weight(self, flat: torch.Tensor, start: int, stop: int, shape: tuple[int, ...]) -> torch.Tensor:
        return flat[start:stop].view(shape)

    def keep_weights(self, transfer: Transfer, index: int) -> None:
        self.weights.keep(self.schedule.weights[index], transfer)

    def open_bucket(self, index: int) -> OpenBucket:
        return self.gradients.open(self.schedule.gradients[index])

    def adopt_gradient(self, value: torch.Tensor, index: int, parameter: int) -> OpenBucket:
        return self.gradients.adopt(self.schedule.gradients[index], parameter, value)

    def write_gradient(self, opened: OpenBucket, value: torch.Tensor, parameter: int) -> None:
        opened.write(parameter, value)

    def write_product(
        self, opened: OpenBucket, left: torch.Tensor, right: torch.Tensor, flip: bool, parameter: int
    ) -> None:
        opened.write_product(parameter, *((right.t(), left.t()) if flip else (left, right)))

    def start_reduce(self, opened: OpenBucket, index: int, pairwise: bool) -> Transfer:
        with self.world.guard("reducing gradients"):
            return self.gradients.start_reduce(self.schedule.gradients[index], opened, pairwise)

    def start_replica_sum(self, share: OpenBucket | torch.Tensor, index: int, pairwise: bool) -> Transfer:
        with self.world.guard("reducing gradients"):
            return transport.all_reduce(self.world, self.schedule.gradients[index].replica_axis, _flat(share))

    def wait(self, transfer: Transfer) -> Any:
        return transfer.wait(self.world)

    def keep_gradients(self, share: OpenBucket | torch.Tensor, index: int) -> None:
        self.gradients.keep(self.schedule.gradients[index], _flat(share), self.present)

    evict_gradients = keep_gradients

    def defer_gradients(self, opened: OpenBucket, index: int) -> None:
        self.gradients.defer(self.schedule.gradients[index], opened, self.present)


def _flat(share: OpenBucket | torch.Tensor) -> torch.Tensor:
    return share.sealed() if isinstance(share, OpenBucket) else share
