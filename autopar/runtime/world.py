"""This process's place among the ranks, and the host-side talk that keeps them in step."""

import atexit
import os
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from autopar.errors import AutoparError, OutOfStepError
from autopar.ir.mesh import Axis, Mesh

Result = TypeVar("Result")
_POST_TAG = 1
_GROUPS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
"""Per default group, the groups made so far. Each costs threads and sockets, so compiled models share them."""


class World:
    """The ranks that compile one model together. Ranks are numbered by their position in `members`."""

    def __init__(self, device: torch.device, timeout_seconds: float, members: Sequence[int] | None = None) -> None:
        self.device, self.timeout_seconds = device, timeout_seconds
        self.mesh = Mesh()
        self.salt = 0
        """Tells this model's roll calls from those of another compiled model."""
        self.members = list(members or range(dist.get_world_size())) if dist.is_initialized() else [0]
        self.rank = self.members.index(dist.get_rank()) if dist.is_initialized() else 0
        self.backend = "nccl" if device.type == "cuda" else "gloo"
        self._groups: dict[Axis | None, Any] = {}
        self._downward: dict[Axis, Any] = {}
        self._is_alone = False
        self.is_rehearsal = dist.is_initialized() and dist.get_backend() == "fake"
        """Under torch's fake process group one process plays one rank, and the others are taken to agree with it."""
        if self.size > 1:
            with self.guard("joining the other ranks"):
                self._host = self._new_group([self.members], "gloo", "host")
                self._groups[None] = self._new_group([self.members], self.backend, "data")

    @property
    def size(self) -> int:
        return len(self.members)

    def _new_group(self, teams: list[list[int]], backend: str, purpose: str) -> Any:
        made = _GROUPS.setdefault(dist.group.WORLD, {})
        is_everyone = self.size == dist.get_world_size()
        timeout, backend = timedelta(seconds=self.timeout_seconds), "fake" if self.is_rehearsal else backend
        for team in teams:
            key = (tuple(team), backend, purpose, timeout)
            if key not in made and (is_everyone or dist.get_rank() in team):
                made[key] = dist.new_group(team, timeout, backend, use_local_synchronization=not is_everyone)
            if dist.get_rank() in team:
                mine = made[key]
        return mine

    def arrange(self, mesh: Mesh) -> None:
        if self.is_rehearsal and mesh.pp > 1:
            raise AutoparError("Under the fake process group a stage would wait for its neighbours for ever. Use pp=1.")
        self.mesh = mesh
        for axis in ("dp", "replica", "shard", "tp", "pp"):
            if mesh.size(axis) > 1:
                distinct = dict.fromkeys(mesh.group(axis, rank) for rank in range(self.size))
                teams = [[self.members[i] for i in team] for team in distinct]
                with self.guard("making process groups"):
                    self._groups[axis] = self._new_group(teams, self.backend, "data")
                    if self.backend == "gloo" and axis in ("replica", "shard", "tp"):
                        self._downward[axis] = self._new_group(teams, self.backend, "downward")

    def group(self, axis: Axis | None) -> Any:
        return self._groups[axis]

    def lane(self, axis: Axis, is_downward: bool) -> Any:
        """The group for sends to a lower rank, or to a higher one. Gloo locks a socket to read it or to write it."""
        return self._downward[axis] if is_downward else self._groups[axis]

    def index(self, axis: Axis) -> int:
        return self.mesh.index(axis, self.rank)

    def peers(self, axis: Axis | None) -> Sequence[int]:
        return range(self.size) if axis is None else self.mesh.group(axis, self.rank)

    @contextmanager
    def guard(self, activity: str) -> Iterator[None]:
        """Explain a failed `torch.distributed` call."""
        try:
            yield
        except (AutoparError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise OutOfStepError(
                f"Rank {self.rank} was {activity}, but another rank has exited or did not get there within "
                f"timeout={self.timeout_seconds:g} seconds. If one failed, its own error is the cause. Otherwise make "
                "every rank run the same steps: as many batches, and no gradient norm or sharded read on rank 0 alone."
            ) from error

    def _spread(self, value: Any, merge: Callable[[Any, Any], Any], axis: Axis | None, swap: Any) -> Any:
        """Merge a value over the ranks in log2(n) rounds. A rank's value may arrive twice, so `merge` is idempotent."""
        peers = self.peers(axis)
        own, distance = peers.index(self.rank), 1
        while distance < len(peers) and not self.is_rehearsal:
            value = merge(value, swap(value, peers[(own + distance) % len(peers)], peers[own - distance]))
            distance *= 2
        return value

    def _swap_tensors(
        self, value: torch.Tensor, to: int, source: int, theirs: torch.Tensor | None = None
    ) -> torch.Tensor:
        theirs = torch.empty_like(value) if theirs is None else theirs
        receive = dist.irecv(theirs, self.members[source], self._host)
        for work in (dist.isend(value, self.members[to], self._host), receive):
            work.wait()  # type: ignore[union-attr]
        return theirs

    def _swap_objects(self, value: Any, to: int, source: int) -> Any:
        mine = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        length = self._swap_tensors(torch.tensor([len(mine)], device="cpu"), to, source)
        return pickle.loads(self._swap_tensors(mine, to, source, mine.new_empty(int(length))).numpy().tobytes())

    def post(self, value: Any, to: int) -> list[Any]:
        """Start sending an object to a rank that will `fetch` it."""
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        parts = (torch.tensor([len(data)], device="cpu"), data)
        return [dist.isend(each, self.members[to], self._host, _POST_TAG) for each in parts]

    def fetch(self, source: int) -> Any:
        dist.recv(length := torch.tensor([0], device="cpu"), self.members[source], self._host, _POST_TAG)
        data = length.new_empty(int(length), dtype=torch.uint8)
        dist.recv(data, self.members[source], self._host, _POST_TAG)
        return pickle.loads(data.numpy().tobytes())

    @contextmanager
    def without_other_stages(self) -> Iterator[None]:
        """Around the user's code on the last stage of a pipeline, while the others are busy."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def _collect(self, value: Any, axis: Axis | None) -> list[Any]:
        values = self._spread({self.rank: value}, lambda left, right: left | right, axis, self._swap_objects)
        return [values.get(rank, value) for rank in self.peers(axis)]

    def roll_call(
        self, activity: str, axis: Axis | None = None, detail: Any = "", numbers: tuple[int, int, int] = (0, 0, 0)
    ) -> list[int]:
        """Check on the host that the ranks are about to do the same thing, and return the maximum of `numbers`.

        Without it, a rank that is a step ahead would pair its buckets with other ones of the same size.
        """
        if len(self.peers(axis)) == 1:
            return list(numbers)
        if self._is_alone and axis in (None, "pp"):
            raise AutoparError(
                f"loss_fn is {activity}, but it runs on the last pipeline stage alone. Compute a term that reads "
                "parameters after train_step, on all ranks, and call its backward() there."
            )
        code = zlib.crc32(f"{self.salt} {activity} {detail}".encode())
        with self.guard(activity):
            mine = torch.tensor([code, -code, *numbers], device="cpu")
            highest, lowest, *largest = self._spread(mine, torch.maximum, axis, self._swap_tensors).tolist()
            if highest == -lowest:
                return largest
            doing = self._collect((activity, code), axis)
        first = {each: rank for rank, each in reversed(list(zip(self.peers(axis), doing, strict=True)))}
        told = "; ".join(f"rank {rank} is {each[0]}" for each, rank in sorted(first.items(), key=lambda item: item[1]))
        same = " (of another model, other tensors, or with other parameters frozen)" * (
            len({each[0] for each in first}) == 1
        )
        raise OutOfStepError(
            f"The ranks are out of step: {told}{same}. Every rank must make the same calls in the same order: as many "
            "batches, the same requires_grad, and no gradient norm or sharded read on rank 0 alone."
        )

    def union(
        self, activity: str, members: frozenset[int], detail: Any = "", axis: Axis | None = "stage"
    ) -> frozenset[int]:
        """A roll call that also unites a set over the ranks. It costs nothing more where all have the same one."""
        code = zlib.crc32(repr(sorted(members)).encode())
        highest, lowest, _ = self.roll_call(activity, axis, detail, (code, -code, 0))
        if highest == -lowest:
            return members
        with self.guard(activity):
            return self._spread(members, frozenset.union, axis, self._swap_objects)

    def together(
        self, activity: str, work: Callable[[], Result], detail: Any = "", axis: Axis | None = None
    ) -> list[Result]:
        """Every rank's result of `work`. If it fails on one rank, all of them raise."""
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        self.roll_call(activity, axis, detail)
        with self.guard(activity):
            reports = self._collect((result, failure and f"{type(failure).__name__}: {failure}"), axis)
        if failure:
            raise failure
        for rank, (_, message) in zip(self.peers(axis), reports, strict=True):
            if message:
                raise AutoparError(f"Rank {rank} failed while {activity}. {message}")
        return [result for result, _ in reports]

    def all_reduce(self, tensor: torch.Tensor, axis: Axis | None, op: Any = dist.ReduceOp.SUM) -> None:
        if len(self.peers(axis)) > 1:
            with self.guard("in an all-reduce"):
                dist.all_reduce(tensor, op, self.group(axis))

    def broadcast(self, tensor: torch.Tensor, axis: Axis | None = None) -> None:
        """Overwrite `tensor`, of any dtype and strides, with that of the first rank along `axis`."""
        if len(self.peers(axis)) > 1 and tensor.numel():
            dense = tensor.to(self.device).contiguous()
            with self.guard("in a broadcast"):
                dist.broadcast(dense.view(-1).view(torch.uint8), self.members[self.peers(axis)[0]], self.group(axis))
            if dense is not tensor:
                tensor.copy_(dense)


def local_ranks(world_size: int) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size))


def join(model_device: torch.device | None, timeout_seconds: float) -> torch.device:
    """Join the launcher's process group unless one exists, and return the device to train on."""
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    on_gpu = model_device is not None and model_device.type == "cuda"
    if dist.is_initialized():
        on_gpu = on_gpu or "nccl" in dist.get_backend() or (dist.get_backend() == "fake" and torch.cuda.is_available())
    elif launched:
        on_gpu = torch.cuda.is_available()
    if model_device is not None and model_device.type == "cuda" and (model_device.index or not launched):
        device = model_device
    elif on_gpu:
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
        )
    else:
        device = torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    if launched and not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(seconds=timeout_seconds))
        atexit.register(_leave)
    return device


def _leave() -> None:
    if dist.is_initialized():
        _GROUPS.clear()
        dist.destroy_process_group()
