"""This process's place among the ranks that train one model, and the process groups that carry their tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from autopar.errors import AutoparError
from autopar.ir.mesh import AXES, Axis, Mesh
from autopar.runtime.comm import groups
from autopar.runtime.comm.hosts import Hosts

_GROUP_AXES: tuple[Axis, ...] = ("dp", *AXES, "batch", "cp", "team", "ep", "expert_shard")
_SMALL_BYTES = 2**16
"""Up to this size a pair of ranks swaps its terms. Gloo's all-reduce takes several turns between threads."""


class World(Hosts):
    """The ranks that compile one model together."""

    def __init__(self, device: torch.device, timeout_seconds: float, members: Sequence[int] | None = None) -> None:
        super().__init__(device, timeout_seconds, members, ("host", timeout_seconds))
        self.backend = "nccl" if device.type == "cuda" else "gloo"
        self.local_ranks = 1
        """The ranks on this node, once `compile` has counted them."""
        self._groups: dict[Axis | None, Any] = {}
        self._downward: dict[Axis, Any] = {}
        if self.size > 1:
            self.connect(None)
            self._groups[None] = self._new_group([self.members], "data")

    def _new_group(self, teams: list[list[int]], purpose: str) -> Any:
        with self.guard("making process groups"):
            return groups.own_group(teams, self.backend, (purpose, self.timeout_seconds), self.timeout_seconds)

    def arrange(self, mesh: Mesh) -> None:
        if self.is_rehearsal and mesh.size("pp") > 1:
            raise AutoparError("Under the fake process group a stage would wait for its neighbours for ever. Use pp=1.")
        self.roll_call("making process groups", detail=mesh)
        self.mesh = mesh
        self.connect("stage")
        for axis in _GROUP_AXES:
            if mesh.size(axis) > 1:
                self.connect(axis, all_pairs=axis == "pp")
                distinct = dict.fromkeys(mesh.group(axis, rank) for rank in range(self.size))
                teams = [[self.members[i] for i in team] for team in distinct]
                self._groups[axis] = self._new_group(teams, "data")
                if self.backend == "gloo" and axis not in ("dp", "batch", "pp", "team"):
                    self._downward[axis] = self._new_group(teams, "downward")

    def warm_up(self) -> None:
        """NCCL takes device memory for a group at its first all-reduce, and more at its first ring collective."""
        token = self.checked("starting its communicators", lambda: torch.zeros(1, device=self.device))
        with self.guard("starting its communicators"):
            for group, axis in {group: axis for axis, group in self._groups.items()}.items():
                dist.all_reduce(token, group=group)
                dist.broadcast(token, self.members[self.peers(axis)[0]], group)
            token.item()

    def group(self, axis: Axis | None) -> Any:
        return self._groups[axis]

    def lane(self, axis: Axis, is_downward: bool) -> Any:
        """The group for sends to a lower rank, or to a higher one. Gloo locks a socket to read it or to write it."""
        return self._downward[axis] if is_downward else self._groups[axis]

    def all_reduce(self, tensor: torch.Tensor, axis: Axis | None, op: Any = dist.ReduceOp.SUM) -> None:
        if len(self.peers(axis)) > 1:
            self._hear_of_failures(axis)
            with self.guard("in an all-reduce"):
                others = [each for each in self.peers(axis) if each != self.rank]
                is_small_sum = op is dist.ReduceOp.SUM and self.backend == "gloo" and tensor.nbytes <= _SMALL_BYTES
                if is_small_sum and len(others) == 1 and tensor.is_contiguous() and not self.is_rehearsal:
                    tensor += self._swap_tensors(tensor, others[0], others[0])
                else:
                    dist.all_reduce(tensor, op, self.group(axis))

    def broadcast(self, tensor: torch.Tensor, axis: Axis | None = None, sender: int = 0) -> None:
        """Overwrite `tensor`, of any dtype and strides, with that of the rank at place `sender` along `axis`."""
        if len(self.peers(axis)) > 1 and tensor.numel():
            dense = tensor.to(self.device).contiguous()
            # A tensor of one element counts as contiguous with any stride, which a view as bytes refuses.
            as_bytes = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
            self._hear_of_failures(axis)
            with self.guard("in a broadcast"):
                dist.broadcast(as_bytes, self.members[self.peers(axis)[sender]], self.group(axis))
            if dense is not tensor:
                tensor.copy_(dense)

    def raise_everywhere(self, activity: str, axis: Axis | None, failures: list[Exception], number: int = 0) -> int:
        """If a rank along `axis` has failed, all raise. Returns the largest `number`, which travels for free."""

        def repeat() -> None:
            if failures:
                raise failures[0]

        largest, has_failed, _ = self.roll_call(activity, axis, numbers=(number, len(failures), 0))
        if has_failed:
            self.checked(activity, repeat, axis=axis)
        return largest

    def _hear_of_failures(self, axis: Axis | None) -> None:
        """Inside `all_or_none`. A rank that has failed answers roll calls, but would never join a collective."""
        if self._open_blocks and axis is None:
            self.roll_call("about to exchange a tensor")
