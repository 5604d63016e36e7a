"""How other training software runs a traced model, so that its published measurements can test the estimator.

This is private. The default profile is what `compile` emits, and `plan` never uses another.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import torch
from torch import fx

from autopar.cost_models.compute import work
from autopar.cost_models.optimizers import OptimizerCost
from autopar.cost_models.prediction import CostModel
from autopar.ir import ops
from autopar.ir.program import Program
from autopar.ir.sharding import Schedule
from autopar.planner.stages import Cutter


@dataclass(frozen=True)
class ExecutionProfile:
    fuses_pointwise: bool = False
    """Whether a pointwise op runs inside the memory-bound kernels that read it. It changes time only."""
    gradient_dtype: torch.dtype | None = None
    """That in which gradients are kept and summed."""
    optimizer_bytes: int | None = None
    """Per parameter of a 16-bit model: master weights and state, updated by a fused kernel."""
    flat_gradients: bool = False
    """Whether all gradients lie in one lasting buffer, which is reduced in place once backward has ended."""
    recomputed: Callable[[Program], Collection[str]] | None = None
    """Names the nodes of forward that run again, in place of the recompute pass."""
    cutter: Cutter | None = None
    """Cuts the pipeline's stages, in place of the balance by time."""
    scatters_messages: bool = False
    """Whether tensor-parallel ranks each send a part of what they all have, and gather it on the other side."""
    blocking_messages: bool = False
    """Whether a stage stands still while its messages travel."""

    def optimizer(self, named: OptimizerCost) -> OptimizerCost:
        return named if self.optimizer_bytes is None else OptimizerCost(self.optimizer_bytes // 2, temporaries=0)

    def retyped(self, schedule: Schedule) -> Schedule:
        if self.gradient_dtype is None:
            return schedule
        return replace(
            schedule, gradients=tuple(replace(each, dtype=self.gradient_dtype) for each in schedule.gradients)
        )


EMITTED = ExecutionProfile()


class FusingCosts(CostModel):
    def node_seconds(self, node: fx.Node) -> float:
        return 0.0 if _is_absorbed(node) else super().node_seconds(node)


def _is_absorbed(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or ops.name_of(node) == "_to_copy"
    return is_pointwise and all(each.target not in ops.STARTS and work(each).flops == 0 for each in _readers(node))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if ops.is_view(user) else (user,)
