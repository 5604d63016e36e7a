"""What the program's own ops do at run time. An emitted graph calls these methods on its first argument."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from autopar.ir.mesh import Axis
from autopar.ir.sharding import Schedule, view_at
from autopar.ir.split import Split
from autopar.kernels.experts import arrivals
from autopar.kernels.loss import projection
from autopar.kernels.padding import unpack
from autopar.runtime.comm.transport import Transfer, Transport
from autopar.runtime.comm.world import World
from autopar.runtime.execute.draws import Draws
from autopar.runtime.execute.lazy_result import LazyResult
from autopar.runtime.execute.outputs import Outputs
from autopar.runtime.execute.paging import Paging
from autopar.runtime.execute.rounds import Rounds
from autopar.runtime.state.gradients import Gradients, OpenBucket, Reducer
from autopar.runtime.state.stage_gradients import sum_over_stages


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
    reducer: Reducer | None = None
    """What can later reduce the buckets that this backward defers."""
    rounds: Rounds | None = None
    """Where some rank runs eagerly at stage 3, what the collectives are started through."""
    outputs: Outputs | None = None
    has_run_backward: bool = False
    loads: dict[str, torch.Tensor] = field(default_factory=dict)
    """Per mixture, the rows that each expert has got from the `ep` group so far."""
    resume: Callable[[], None] | None = None
    """The rest of a backward that has paused."""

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

    def draw(self, draw: int, axes: Sequence[Axis], op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._draws.run(draw, axes, op, *args, **kwargs)

    def start_all_reduce(self, terms: torch.Tensor, axis: Axis) -> Transfer:
        with self.world.guard("summing activations"):
            return Transport(self.world, axis).total(terms)

    def start_all_gather(self, part: torch.Tensor, shape: Sequence[int], split: Sequence[Any], axis: Axis) -> Transfer:
        with self.world.guard("gathering activations"):
            return Transport(self.world, axis).whole(part, shape, Split(*split))

    def start_reduce_scatter(self, terms: torch.Tensor, split: Sequence[Any], axis: Axis) -> Transfer:
        with self.world.guard("summing activations"):
            return Transport(self.world, axis).part_of_total(terms, Split(*split))

    def start_resplit(
        self, part: torch.Tensor, shape: Sequence[int], split: Sequence[Any], other: Sequence[Any], axis: Axis
    ) -> Transfer:
        with self.world.guard("exchanging activations"):
            return Transport(self.world, axis).resplit(part, shape, Split(*split), Split(*other))

    def route(self, offsets: torch.Tensor, module: str) -> tuple[torch.Tensor, ...]:
        index, ranks = self.world.place("ep")
        ends = offsets.cpu().long().view(ranks, -1)
        counts = ends.diff(prepend=ends.new_zeros(ranks, 1))
        self.loads[module] = counts.sum(0) + self.loads.get(module, 0)
        return arrivals(counts, index, offsets.device)

    def start_all_to_all(
        self, rows: torch.Tensor, counts: torch.Tensor, dim: int, length: int, is_return: bool, axis: Axis
    ) -> Transfer:
        """Rows past the last expert's stay where they are, and come back as zeros."""
        sent, received = counts.tolist()[:: -1 if is_return else 1]

        def finish(arrived: torch.Tensor) -> torch.Tensor:
            if len(arrived) < length:
                arrived = torch.cat((arrived, arrived.new_zeros(length - len(arrived), *arrived.shape[1:])))
            return arrived.movedim(0, dim)

        with self.world.guard("sending rows to their experts"):
            leaving = rows.movedim(dim, 0)[: sum(sent)].contiguous()
            return replace(Transport(self.world, axis).all_to_all(leaving, sent, received), finish=finish)

    def pause(self) -> None:
        """A backward that is run in one go does not stop."""

    def split_result(
        self,
        part: torch.Tensor,
        shape: Sequence[int],
        split: Sequence[Any],
        index: int,
        axis: Axis,
        positions: Sequence[Any] = (),
    ) -> torch.Tensor:
        """With `positions`, the part is split along `cp` too."""
        world = self.world

        def gather() -> torch.Tensor:
            return _whole(world, _whole(world, part, index, "cp", *positions), index, axis, shape, split)

        return LazyResult(shape, part, [gather])

    def lazy_result(
        self,
        left: torch.Tensor,
        right: torch.Tensor,
        bias: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        index: int,
        tokens: Sequence[Any] = (),
        positions: Sequence[Any] = (),
    ) -> torch.Tensor:
        """With `tokens`, the rows of `left` are packed, and with `positions` split along `cp`."""
        world = self.world

        def compute() -> torch.Tensor:
            with torch.autocast(left.device.type, enabled=False):
                rows = projection(_whole(world, left, index, "cp", *positions), right, bias)
                return (unpack(rows, *tokens) if tokens else rows).view(shape).to(dtype)

        return LazyResult(shape, left.new_empty(0, dtype=dtype), [compute])

    def show_gradient(self, gradient: torch.Tensor, index: int) -> torch.Tensor:
        assert self.outputs
        return self.outputs.show(gradient, index)

    def send(self, value: Any, name: str, axis: Axis) -> None:
        self.outbox[name] = value

    def receive(self, name: str, axis: Axis) -> Any:
        return self.inbox.pop(name)

    def parameter(self, index: int) -> torch.Tensor:
        return self.weights.read(index)

    def write_back(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        tensor.copy_(value)

    def stored_weights(self, index: int) -> torch.Tensor:
        return self.weights.stored(self.schedule.weights[index]).to(self.world.device)

    def start_gather(self, stored: torch.Tensor, index: int, axis: Axis) -> Transfer:
        if self.rounds:
            return self.rounds.gather([index])[index]
        return self.weights.start_gather(self.schedule.weights[index], stored, axis)

    def weight(self, flat: torch.Tensor, start: int, shape: tuple[int, ...]) -> torch.Tensor:
        return view_at(flat, start, shape)

    def keep_weights(self, transfer: Transfer, index: int) -> None:
        self.weights.keep(self.schedule.weights[index], transfer)

    def open_bucket(self, index: int) -> OpenBucket:
        return self.gradients.open(self.schedule.gradients[index])

    def adopt_gradient(self, value: torch.Tensor, index: int, parameter: int) -> OpenBucket:
        return self.gradients.adopt(self.schedule.gradients[index], parameter, value)

    def write_gradient(self, opened: OpenBucket, value: torch.Tensor, parameter: int) -> None:
        opened.write(parameter, value)

    def write_product(
        self,
        opened: OpenBucket,
        left: torch.Tensor,
        right: torch.Tensor,
        flip: bool,
        parameter: int,
        offsets: Any = None,
    ) -> None:
        opened.write_product(parameter, *((right.t(), left.t()) if flip else (left, right)), offsets)

    def start_reduce(self, opened: OpenBucket, index: int, axis: Axis) -> Transfer:
        transport, flat, owner = Transport(self.world, axis), opened.sealed(), self.schedule.gradients[index].owner
        if self.rounds:
            self.rounds.await_turn()
        with self.world.guard("reducing gradients"):
            return transport.reduce_scatter(flat) if owner is None else transport.reduce(flat, owner)

    def start_replica_sum(self, share: OpenBucket | torch.Tensor, index: int, axis: Axis) -> Transfer:
        if self.rounds and not self.schedule.gradients[index].is_sharded:
            self.rounds.await_turn()
        with self.world.guard("reducing gradients"):
            return Transport(self.world, axis).all_reduce(_flat(share))

    def sum_over_stages(self, parameter: int, axis: Axis) -> None:
        sum_over_stages(self.gradients, parameter)

    def wait(self, transfer: Transfer) -> Any:
        return transfer.wait(self.world)

    def keep_gradients(self, share: OpenBucket | torch.Tensor, index: int) -> None:
        self.gradients.keep(self.schedule.gradients[index], _flat(share), self.present)

    evict_gradients = keep_gradients

    def defer_gradients(self, opened: OpenBucket, index: int) -> None:
        assert self.reducer
        self.gradients.defer(self.schedule.gradients[index], opened, self.present, self.reducer)


def _flat(share: OpenBucket | torch.Tensor) -> torch.Tensor:
    return share.sealed() if isinstance(share, OpenBucket) else share


def _whole(world: World, part: torch.Tensor, index: int, axis: Axis, *whole: Any) -> torch.Tensor:
    """`whole` is its shape and its split, if it has one."""
    if not whole:
        return part
    world.roll_call("reading an output that is split over ranks, such as logits", axis, (index, whole[0]))
    return Transport(world, axis).whole(part, whole[0], Split(*whole[1])).wait(world)
