"""Make the `state_dict()` of a module with sharded weights safe to pass to `torch.save`.

`torch.save` empties its file before it looks at the tensors, and scripts often call it on rank 0 alone. So
`state_dict()` is the last moment at which to refuse, and the last at which all ranks are there to gather. Its tensors
stay aliases of the parameters, and each carries a whole copy for as long as it lives.
"""

from typing import Any

from torch import nn

from autopar.runtime.comm.meeting import check_room, meet, wants_whole_state
from autopar.runtime.state.sharded_tensor import WAYS_TO_SAVE, ShardedTensor

_ACTIVITY = "in the state_dict() of a module with sharded weights"
_WAY_OUT = f"For names and shapes, use state_dict(keep_vars=True), which copies nothing. {WAYS_TO_SAVE}"


def watch_state_dicts(model: nn.Module) -> None:
    """The hooks are on the modules that hold the weights, so every route to them is covered."""
    for module in model.modules():
        if any(isinstance(parameter, ShardedTensor) for parameter in module.parameters(recurse=False)):
            module.register_state_dict_post_hook(_add_host_copies)


def _add_host_copies(module: nn.Module, entries: dict[str, Any], prefix: str, metadata: Any) -> None:
    # With `keep_vars` the entries are the parameters themselves, which are of a subclass.
    tensors = [value for value in entries.values() if type(value) is ShardedTensor]
    new = [tensor for tensor in tensors if tensor.host_copy is None]
    if not new or not wants_whole_state(world := new[-1].shard.placement.world):
        return
    copies = {tensor.shard: tensor.host_copy for tensor in tensors if tensor.host_copy}
    if not copies:
        meet(world, _ACTIVITY, _WAY_OUT)
    # Earlier copies count again, so that all of them take at most half of what was free.
    check_room(world, _ACTIVITY, sum(tensor.nbytes for tensor in tensors), _WAY_OUT)
    for tensor in new:
        if tensor.shard not in copies:
            copies[tensor.shard] = (tensor.shard.version, tensor.whole().cpu())
        tensor.host_copy = copies[tensor.shard]
