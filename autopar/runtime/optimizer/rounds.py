"""Show an optimizer whole tensors, each on its owner, a bounded number of bytes at a time."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from autopar.ir.whole_owners import round_bytes
from autopar.runtime.optimizer.paging import PagedState
from autopar.runtime.optimizer.probe import is_stock
from autopar.runtime.optimizer.transport import collect, distribute
from autopar.runtime.state.placement import Placement
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.runtime.state.weights import Weights


@dataclass(frozen=True)
class Member:
    """A parameter that is made whole on its owner for the step."""

    index: int
    placement: Placement
    shown: torch.Tensor
    """What stands for it in the optimizer's groups."""
    gradient: torch.Tensor | None
    """This rank's part."""


def in_rounds(weights: Weights, members: Sequence[Member]) -> list[list[Member]]:
    """Each member goes to the first round in which its owner has room, and so has the rank that stores all of it."""
    sizes = {member.index: weights.described[member.index].nbytes for member in members}
    owned_bytes = Counter[Hashable]()
    for member in members:
        owned_bytes[member.placement.owner] += sizes[member.index]
    limit_bytes = round_bytes(max(owned_bytes.values(), default=0), max(sizes.values(), default=0))
    rounds: list[tuple[list[Member], Counter[Hashable]]] = []
    for member in members:
        bucket = weights.partition.places[member.index][0].bucket
        needs: dict[Hashable, int] = {member.placement.owner: sizes[member.index]}
        if bucket.is_sharded and bucket.owner is not None:
            needs[bucket.owner] = sizes[member.index] // weights.world.mesh.size("tp")
        for team, used in rounds:
            if all(used[rank] + nbytes <= limit_bytes for rank, nbytes in needs.items()):
                team.append(member)
                used.update(needs)
                break
        else:
            rounds.append(([member], Counter(needs)))
    return [team for team, _ in rounds]


class Round:
    """Parameters that are whole at the same time. All ranks of a pipeline stage enter and leave it together."""

    def __init__(self, optimizer: Optimizer, weights: Weights, members: Sequence[Member]) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._owners = {member.index: member.placement.owner for member in members}
        self._gradients = {member.index: member.gradient for member in members if member.gradient is not None}
        self._hosted = [member for member in members if member.placement.is_here]
        self._earlier_data: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._states: list[PagedState] = []
        self.world = weights.world
        self.shown = [member.shown for member in self._hosted]

    @torch.no_grad()
    def enter(self) -> None:
        weights = self._weights
        self.world.roll_call("collecting whole tensors for an optimizer", "stage", (self._owners, [*self._gradients]))
        # A plain parameter is whole on every rank already.
        sharded = (index for index in self._owners if isinstance(weights.parameters[index], ShardedTensor))
        values = collect(weights, self._owners, {index: weights.owned(index) for index in sharded})
        gradients = collect(weights, self._owners, self._gradients)
        for member in self._hosted:
            shown = member.shown
            self._earlier_data.append((shown, shown.data))
            shown.data = values[member.index] if member.index in values else shown.data.to(self.world.device)
            shown.grad = gradients.get(member.index)
            if store := weights.store_of(weights.partition.places[member.index][0].bucket):
                self._states.append(PagedState(self._optimizer, shown, store))
        for state in self._states:
            state.enter()

    def page_out_state(self) -> None:
        while self._states:
            self._states.pop().leave()

    @torch.no_grad()
    def leave(self) -> None:
        weights = self._weights
        self.world.roll_call("handing out the weights that an optimizer has updated", "stage")
        values = {member.index: member.shown.data for member in self._hosted}
        gradients = {member.index: _gradient(member.shown) for member in self._hosted if member.gradient is not None}
        self.abandon()
        distribute(weights, self._owners, values, {index: weights.owned(index) for index in self._owners})
        del values
        # An optimizer may scale or zero the gradients in place, and the loop may rely on that. Torch's own do not.
        if not is_stock(self._optimizer):
            distribute(weights, self._owners, gradients, self._gradients)

    def abandon(self) -> None:
        """Let go of the whole tensors, and talk to no other rank."""
        while self._earlier_data:
            shown, data = self._earlier_data.pop()
            shown.grad = None
            shown.data = data
        self.page_out_state()


def _gradient(shown: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(shown.data) if shown.grad is None else shown.grad
