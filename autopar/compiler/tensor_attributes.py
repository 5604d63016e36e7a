"""Tensors that a model holds beside its parameters and buffers, such as a random projection or a list of masks."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from autopar.capture.user_code import is_users
from autopar.runtime.comm.world import World
from autopar.runtime.optimizer.hooks import is_compiled


def tensor_attributes(model: nn.Module) -> dict[str, torch.Tensor]:
    """By path, in an order that does not depend on the process."""
    modules = dict(model.named_modules())
    own = {id(each) for each in (*modules.values(), *model.parameters(), *model.buffers())}
    found, seen = {}, set(own)
    pending = deque(
        (f"{path}.{name}".lstrip("."), value)
        for path, module in modules.items()
        for name, value in vars(module).items()
    )
    while pending:
        path, value = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, torch.Tensor):
            pending.extend((path + step, each) for step, each in _contents(value, model))
        elif _is_plain(value):
            found[path] = value
    return dict(sorted(found.items()))


def _is_plain(tensor: torch.Tensor) -> bool:
    """A meta tensor gets its values with the weights, and a trace takes no sparse or nested one."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    return is_dense and type(tensor.data) is torch.Tensor and not is_compiled(tensor)


def _contents(value: Any, model: nn.Module) -> Iterable[tuple[str, Any]]:
    if isinstance(value, Dataset | DataLoader | type) or (isinstance(value, nn.Module) and "_engine" in vars(value)):
        return ()
    if isinstance(value, dict):
        # A key that is no string may differ between processes, as a hook's number or a device does.
        return (
            (f"[{key!r}]" if isinstance(key, str) else f"[<{position}>]", each)
            for position, (key, each) in enumerate(value.items())
        )
    if isinstance(value, list | tuple | deque):
        return ((f"[{position}]", each) for position, each in enumerate(value))
    if isinstance(value, nn.Module | SimpleNamespace) or dataclasses.is_dataclass(value) or is_users(type(value)):
        attributes: Mapping[str, Any] = getattr(value, "__dict__", {})
        # An object that holds the model, such as a trainer, is no part of it, and its data are this rank's own.
        if not any(each is model for each in attributes.values()):
            return ((f".{name}", each) for name, each in attributes.items())
    return ()


def copy_from_first_rank(tensor: torch.Tensor, world: World) -> None:
    """In place, so that views of it and the user's other references follow."""
    if world.size == 1:
        return
    target = tensor.detach()
    first = target.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    world.broadcast(first)
    # An equal tensor is not written to, since it may be a read-only map of a file.
    if world.rank and not torch.equal(first, target):
        # An expanded dimension has one element in memory.
        stored = tuple(slice(None) if stride else slice(1) for stride in target.stride())
        with torch.inference_mode(target.is_inference()):
            target[stored].copy_(first[stored])
