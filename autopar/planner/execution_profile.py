"""How other training software runs a traced model, so that its published measurements can test the estimator.

This is private. The default profile is what `compile` emits, and `plan` never uses another.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import fx

from autopar.cost_models.compute import work
from autopar.cost_models.optimizers import OptimizerCost
from autopar.cost_models.prediction import CostModel
from autopar.ir import ops
from autopar.ir.program import Program
from autopar.ir.sharding import Schedule


@dataclass(frozen=True)
class ExecutionProfile:
    fuses_pointwise: bool = False
    """Whether a pointwise op runs inside the memory-bound kernels that read it. It changes time only."""
    is_ours: bool = True
    """Whether the loss is chunked and tensor-parallel collectives overlap, as in what `compile` emits."""
    gradient_dtype: torch.dtype | None = None
    """That in which gradients are kept and summed."""
    optimizer_bytes: int | None = None
    """Per parameter of a 16-bit model: master weights and state, updated by a fused kernel."""
    flat_gradients: bool = False
    """Whether all gradients lie in one lasting buffer, which is reduced in place once backward has ended."""
    recomputed: Callable[[Program], Collection[str]] | None = None
    """Names the nodes of forward that run again, in place of the recompute pass."""
    cutter: Callable[[Sequence[bool], int], list[int]] | None = None
    """Gives each unit's pipeline stage, from which units are blocks and the number of stages."""
    scatters_messages: bool = False
    """Whether tensor-parallel ranks each send a part of what they all have, and gather it on the other side."""
    blocking_messages: bool = False
    """Whether a stage stands still while its messages travel."""
    gradient_copies: int = 1
    """Of the buffer of `flat_gradients`."""
    widens_gradients: bool = False
    """Whether the optimizer step makes an fp32 copy of 16-bit gradients."""
    launch_seconds: tuple[float, float] = (0.0, 0.0)
    """The host's time per kernel and per tensor-parallel collective."""

    def launched(self, computing: np.ndarray, waiting: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Seconds per position, stretched by the time that the device waits for the host."""
        device = float(computing.sum() + waiting.sum())
        if not device or not any(self.launch_seconds):
            return computing, waiting
        host = self.launch_seconds[0] * np.count_nonzero(computing) + self.launch_seconds[1] * np.count_nonzero(waiting)
        stretch = beside_host(device, float(host)) / device
        return computing * stretch, waiting * stretch

    def optimizer(self, named: OptimizerCost) -> OptimizerCost:
        return named if self.optimizer_bytes is None else OptimizerCost(self.optimizer_bytes // 2, temporaries=0)

    def retyped(self, schedule: Schedule) -> Schedule:
        if self.gradient_dtype is None:
            return schedule
        return replace(
            schedule, gradients=tuple(replace(each, dtype=self.gradient_dtype) for each in schedule.gradients)
        )


EMITTED = ExecutionProfile()


def beside_host(device_seconds: float, host_seconds: float) -> float:
    """A soft maximum: kernels are uneven, so the device starves now and then before the host is the slower one."""
    return float((device_seconds**4 + host_seconds**4) ** 0.25)


class FusingCosts(CostModel):
    def node_seconds(self, node: fx.Node) -> float:
        return 0.0 if _is_absorbed(node) else super().node_seconds(node)


def _is_absorbed(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or ops.name_of(node) == "_to_copy"
    return is_pointwise and all(each.target not in ops.STARTS and work(each).flops == 0 for each in _readers(node))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if ops.is_view(user) else (user,)
