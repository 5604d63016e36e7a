"""A small model of repeated blocks that traces quickly, and the strategies to run it under."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.support.reference import whole
from tests.support.zoo import FEATURES, Workload

WIDTH = 48

STRATEGIES: dict[str, dict[str, Any]] = {
    **{f"zero{zero}": {"zero": zero} for zero in range(4)},
    **{f"zero{zero} even": {"zero": zero, "partition": "even"} for zero in (1, 2, 3)},
    "mixed stages": {"zero": 0, "overrides": {"blocks.1": {"zero": 3}}},
    "tp": {"zero": 0, "tp": 2, "sequence_parallel": False},
    "sequence": {"zero": 0, "tp": 2, "sequence_parallel": True},
}
"""Each fits two ranks."""


class Block(nn.Module):
    def __init__(self, dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(FEATURES) if batch_norm else nn.LayerNorm(FEATURES)
        self.up, self.down = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, FEATURES)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x.mT).mT if isinstance(self.norm, nn.BatchNorm1d) else self.norm(x)
        return x + self.dropout(self.down(self.dropout(self.up(normed).tanh())))


class Stack(nn.Module):
    """With `reentrant` true or false, it checkpoints each block itself."""

    def __init__(self, dropout: float = 0.0, batch_norm: bool = False, reentrant: bool | None = None) -> None:
        super().__init__()
        self.reentrant = reentrant
        self.gain = nn.Parameter(torch.ones(FEATURES))
        self.blocks = nn.ModuleList(Block(dropout, batch_norm) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def compiled(workload: Workload, strategy: dict[str, Any], **options: Any) -> autopar.ParallelModule:
    """Traced at the first call, unless the strategy needs example inputs."""
    example = workload.batch() if strategy.get("tp", 1) > 1 else None
    return autopar.compile(workload.model(**options), strategy, example_inputs=example)


def gradients(model: nn.Module) -> dict[str, Tensor]:
    return {name: whole(each.grad) for name, each in model.named_parameters() if each.grad is not None}


def repeated_ops(model: autopar.ParallelModule, name: str) -> int:
    """How often the latest backward ran an ATen op that only forward has a use for."""
    return sum(str(node.target).startswith(f"aten.{name}.") for node in model.graphs["backward"].graph.nodes)
