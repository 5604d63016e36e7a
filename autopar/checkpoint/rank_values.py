"""Values of which each rank has its own: buffers, random state and `extra`. Those equal to rank 0's are stored once."""

import hashlib
from typing import Any

import torch

from autopar.checkpoint.catalogue import Catalogue
from autopar.checkpoint.manifest import digest
from autopar.checkpoint.pieces import Part, raw_bytes, whole_part, written_part
from autopar.checkpoint.values import encode
from autopar.errors import CheckpointError
from autopar.ir.mesh import Mesh
from autopar.runtime.comm.world import World
from autopar.runtime.state.sharded_tensor import ShardedTensor, ShardedView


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


def describe_first_value(value: Any, key: str, leads: bool, parts: dict[str, Part]) -> Any:
    """The JSON form of a value that equals rank 0's. What this rank writes of it is added to `parts`."""
    tensors: dict[str, torch.Tensor] = {}
    tree = encode(value, key, tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, ShardedTensor):
            parts[name] = written_part(tensor.shard.local, tensor.shard.placement)
        elif leads:
            parts[name] = whole_part(tensor)
    return tree


def describe_own_value(value: Any, key: str, rank: int, parts: dict[str, Part]) -> Any:
    """The same for one that differs from rank 0's."""
    tensors: dict[str, torch.Tensor] = {}
    tree = encode(value, f"rank-{rank}/{key}", tensors)
    if any(isinstance(each, ShardedTensor) for each in tensors.values()):
        raise CheckpointError(
            f"{key} holds sharded tensors beside values that differ between ranks. Make those two entries."
        )
    parts.update({name: whole_part(tensor) for name, tensor in tensors.items()})
    return tree


def describe_layout(mesh: Mesh) -> dict[str, int]:
    """Context-parallel ranks count as `tp`, since they too take one batch."""
    return {"pp": mesh.size("pp"), "dp": mesh.size("batch"), "tp": mesh.size("team")}


class Heritage:
    """Whose saved values this rank takes: its own on the same layout, and otherwise its replica's first rank's."""

    def __init__(self, catalogue: Catalogue, world: World) -> None:
        layout = catalogue.manifest["layout"]
        self._catalogue, self.replica = catalogue, world.index("batch")
        self.is_new = self.replica >= layout["dp"]
        self.has_same_replicas = layout["dp"] == world.mesh.size("batch")
        is_same = layout == describe_layout(world.mesh)
        self._source = world.rank if is_same else 0 if self.is_new else self.replica * layout["tp"]

    def own(self, section: str, name: str) -> Any:
        return self._catalogue.value(section, name, self._source)

    def own_or_first(self, section: str, name: str) -> Any:
        """With another number of replicas no rank continues an old one, so all start from rank 0's."""
        return self._catalogue.value(section, name, self._source if self.has_same_replicas else 0)

    def differs(self, section: str, name: str) -> bool:
        """Whether the saved replicas had different values."""
        return self._catalogue.manifest[section][name]["differs"]
