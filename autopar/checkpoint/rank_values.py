"""Values of which each rank has its own: buffers, random state and `extra`. Equal ones are stored once."""

import hashlib
from typing import Any

import torch

from autopar.checkpoint.manifest import digest
from autopar.checkpoint.pieces import Part, raw_bytes, whole_part, written_part
from autopar.checkpoint.values import encode
from autopar.errors import CheckpointError
from autopar.ir.mesh import Mesh
from autopar.runtime.sharded_tensor import ShardedTensor, ShardedView
from autopar.runtime.world import World


def fingerprint(value: Any, key: str) -> str:
    tensors: dict[str, torch.Tensor] = {}
    code = hashlib.sha256(digest(encode(value, key, tensors)).encode())
    for name, tensor in tensors.items():
        if isinstance(tensor, ShardedView):
            raise CheckpointError(f"{name} is a view of a sharded tensor. Save its clone(), made on every rank.")
        code.update(f"{tensor.shape} {tensor.dtype}".encode())
        if not isinstance(tensor, ShardedTensor):
            code.update(raw_bytes(tensor))
    return code.hexdigest()[:32]


def describe_value(value: Any, key: str, fingerprints: list[str], rank: int, parts: dict[str, Part]) -> Any:
    """The value's JSON form if this rank is the first that has it. What it writes is added to `parts`."""
    source, tensors = fingerprints.index(fingerprints[rank]), dict[str, torch.Tensor]()
    tree = encode(value, f"rank-{source}/{key}" if source else key, tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, ShardedTensor):
            if len(set(fingerprints)) > 1:
                raise CheckpointError(
                    f"{key} holds sharded tensors beside values that differ between ranks. Make those two entries."
                )
            parts[name] = written_part(tensor.shard.local, tensor.shard.placement)
        elif source == rank:
            parts[name] = whole_part(tensor)
    return tree if source == rank else None


def merge_values(fingerprints: list[str], trees: list[Any]) -> dict[str, Any]:
    distinct = list(dict.fromkeys(fingerprints))
    entry: dict[str, Any] = {"values": [trees[fingerprints.index(each)] for each in distinct]}
    return entry | ({"by_rank": [distinct.index(each) for each in fingerprints]} if distinct[1:] else {})


def describe_layout(mesh: Mesh) -> dict[str, int]:
    return {"pp": mesh.pp, "dp": mesh.size("dp"), "tp": mesh.tp}


class Heritage:
    """Whose saved values this rank takes: its own on the same layout, and otherwise its replica's first rank's."""

    def __init__(self, layout: dict[str, int], world: World) -> None:
        self._layout, self.replica = layout, world.index("dp")
        self.is_new = self.replica >= layout["dp"]
        self.has_same_replicas = layout["dp"] == world.mesh.size("dp")
        is_same = layout == describe_layout(world.mesh)
        self._source = world.rank if is_same else 0 if self.is_new else self.replica * layout["tp"]

    def own(self, entry: dict[str, Any]) -> Any:
        return entry["values"][entry["by_rank"][self._source] if "by_rank" in entry else 0]

    def own_or_first(self, entry: dict[str, Any]) -> Any:
        """With another number of replicas no rank continues an old one, so all start from rank 0's."""
        return self.own(entry) if self.has_same_replicas else entry["values"][0]

    def differs(self, entry: dict[str, Any]) -> bool:
        """Whether the saved replicas had different values."""
        return len(set(entry.get("by_rank", ())[: self._layout["dp"] * self._layout["tp"] : self._layout["tp"]])) > 1
