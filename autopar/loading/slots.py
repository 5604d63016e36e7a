"""The places where a model keeps tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True, eq=False)
class Slot:
    name: str
    holder: dict[str, Any]
    key: str
    tensor: torch.Tensor
    """What was there when the slot was found. Tied slots have the same one."""


def slots_of(model: nn.Module) -> list[Slot]:
    """Parameters, buffers, and tensors that are plain attributes."""
    return [
        Slot(f"{path}.{key}".lstrip("."), holder, key, value)
        for path, module in model.named_modules()
        for holder in (vars(module)["_parameters"], vars(module)["_buffers"], vars(module))
        for key, value in holder.items()
        if isinstance(value, torch.Tensor)
    ]
