"""What one forward and backward computed on this rank, and the tangents that every such run starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch

Outlet: TypeAlias = tuple[Literal["result", "update", "input gradient", "gradient"], int]
"""A value that leaves the graph, with the index of its result, tensor or parameter."""


@dataclass
class Observed:
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    """By the name of their node."""
    outlets: dict[Outlet, Any] = field(default_factory=dict)

    def add(self, outlet: Outlet, value: Any) -> None:
        """Several pipeline stages may each have a term of a gradient."""
        self.outlets[outlet] = self.outlets[outlet] + value if outlet in self.outlets else value


def tangents(results: Mapping[int, torch.Tensor], dp_rank: int) -> dict[int, torch.Tensor]:
    """Of equal norm, so that logits do not drown a loss. They differ by data-parallel rank, as data would."""
    made = {}
    for index, result in results.items():
        generator = torch.Generator().manual_seed(index * 2**16 + dp_rank)
        noise = torch.randn(result.shape, generator=generator, dtype=torch.float64)
        direction = noise / noise.norm() if result.numel() > 1 else torch.ones_like(noise)
        made[index] = (direction * (1 + dp_rank)).to(result.dtype)
    return made
