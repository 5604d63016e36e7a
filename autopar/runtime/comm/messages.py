"""Named values from one rank of a pipeline to another."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from autopar.runtime.comm.world import World

Payload: TypeAlias = dict[Any, Any]


class _Label(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Delivery:
    """One batch of sends and receives. Peers are places along the pipeline, and both ends list payloads in one order.

    Shapes and plain values go ahead between the hosts, because a stage cannot know which gradients the loss will send
    back, nor a size that depends on the data.
    """

    def __init__(self, world: World, outgoing: Sequence[tuple[int, Mapping[Any, Any]]], sources: Sequence[int]) -> None:
        self._world, ranks = world, world.peers("pp")
        self._works: list[Any] = []
        self._transfers: list[dist.P2POp] = []
        self.payloads: list[Payload] = []
        """One per source. Their tensors are filled once `wait` has returned."""
        with world.guard("talking to another pipeline stage"):
            for place, payload in outgoing:
                tensors = {key: each for key, each in payload.items() if isinstance(each, torch.Tensor)}
                labels = {key: _Label(each.shape, each.dtype) for key, each in tensors.items()}
                self._works += world.post({**payload, **labels}, ranks[place])
                for tensor in tensors.values():
                    self._add(dist.isend, tensor.detach().to(world.device).contiguous(), ranks[place])
            for place in sources:
                self.payloads.append(payload := world.fetch(ranks[place]))
                for key, label in payload.items():
                    if isinstance(label, _Label):
                        payload[key] = torch.empty(label.shape, dtype=label.dtype, device=world.device)
                        self._add(dist.irecv, payload[key], ranks[place])
            if self._transfers:
                self._works += dist.batch_isend_irecv(self._transfers)

    def _add(self, op: Any, tensor: torch.Tensor, rank: int) -> None:
        if tensor.numel():
            as_bytes = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            self._transfers.append(dist.P2POp(op, as_bytes, self._world.members[rank], self._world.group("pp")))

    def wait(self) -> list[Payload]:
        with self._world.guard("waiting for another pipeline stage"):
            while self._works:
                self._works.pop().wait()
        self._transfers.clear()
        return self.payloads


def share(world: World, place: int, payload: Payload) -> Payload:
    """On every rank of the pipeline, the payload of the one at `place`."""
    if world.index("pp") != place:
        return Delivery(world, (), (place,)).wait()[0]
    Delivery(world, [(each, payload) for each in range(world.mesh.size("pp")) if each != place], ()).wait()
    return payload
