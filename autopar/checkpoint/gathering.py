"""Put an optimizer's state together in memory, one tensor at a time."""

from typing import Any

import torch

from autopar.checkpoint import arguments
from autopar.checkpoint.optimizer_state import describe_optimizer, merge_entries, pack
from autopar.checkpoint.pieces import Part, box
from autopar.checkpoint.values import decode
from autopar.errors import CheckpointError
from autopar.runtime.offload.store import release

_CALLER = "full_optimizer_state_dict"
_Share = tuple[dict[str, Any], dict[str, Any]]
"""An optimizer's entry, and the shape and dtype of each tensor in it."""


def gather_optimizer(model: Any, optimizer: Any, rank0_only: bool) -> dict[str, Any]:
    weights = arguments.weights_of(model, _CALLER)
    world, parts = weights.world, dict[str, Part]()

    def describe() -> _Share:
        if optimizer is None or isinstance(optimizer, list | tuple):
            raise CheckpointError(f"{_CALLER} takes one optimizer. Call it once for each.")
        weights.flush()
        entry = describe_optimizer(arguments.optimizers_of(optimizer, weights)[0], weights, "optimizer", parts)
        return entry, {key: (part.shape, part.dtype) for key, part in parts.items()}

    def merge(left: _Share, right: _Share) -> _Share:
        return merge_entries([left[0], right[0]]), left[1] | right[1]

    merged = world.share(f"in {_CALLER}", world.reduce(f"in {_CALLER}", describe, merge))
    assert merged
    (entry, types), keeps = merged, world.rank == 0 or not rank0_only
    wholes = {}
    for key, (shape, dtype) in types.items():
        whole = torch.zeros(shape, dtype=dtype, device=world.device)
        if key in parts:
            for offsets, view in parts[key].pieces:
                box(whole, offsets, view.shape).copy_(view)
                release(view)
        # Each element comes from one rank, so a sum of bytes is exact for every dtype.
        world.all_reduce(whole.view(-1).view(torch.uint8), None)
        if keeps:
            wholes[key] = whole.cpu()
    if not keeps:
        return {}
    states = {name: decode(tree, wholes.__getitem__) for name, tree in entry["state"].items()}
    return pack(entry["groups"], decode(entry["shared"], wholes.__getitem__), states)
