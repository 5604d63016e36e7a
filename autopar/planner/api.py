"""`autopar.plan` and `autopar.estimate`: no weights, no process group and no GPU are needed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from autopar.cost_models.hardware import Cluster
from autopar.errors import StrategyError
from autopar.planner.degrees import with_degrees
from autopar.planner.estimator import Estimate, Estimator
from autopar.planner.plan_file import write_plan
from autopar.planner.resolve import choose_fields
from autopar.planner.search import search
from autopar.planner.workload import Workload
from autopar.strategy import Strategy, as_strategy, check_overrides

_LARGEST_BATCH = 2**24


@dataclass(frozen=True)
class Plan:
    """A strategy with its predicted cost. `compile` takes it as a strategy."""

    strategy: Strategy
    step_seconds: float
    """Of one optimizer step, all micro-batches included."""
    peak_bytes: int
    """Of the heaviest rank."""
    fits: bool
    """Whether the peak is within `memory_budget` and the device's memory, or else within that less the reserve."""
    _estimate: Estimate = field(repr=False, compare=False)

    @property
    def likely_seconds(self) -> tuple[float, float]:
        """Four in five published runs lay in such a range around a prediction that was made without them."""
        return self._estimate.prediction.likely_seconds

    @property
    def is_tight(self) -> bool:
        """Whether it fits the device by less than the predicted peak may be off."""
        return self.fits and self._estimate.is_tight

    @property
    def mfu(self) -> float:
        """The model's FLOPs, without recomputation, over the data sheet's peak."""
        return self._estimate.mfu

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a plan file, whose path `compile` takes as a strategy."""
        write_plan(path, self.strategy, self.step_seconds, self.peak_bytes, self._estimate.cluster)


def as_plan(found: Estimate) -> Plan:
    fits = found.fits and found.peak_bytes <= found.cluster.device.memory_bytes
    return Plan(found.strategy, found.step_seconds, found.peak_bytes, fits, found)


def estimator_for(
    model: nn.Module, example_inputs: Any, cluster: Any, strategy: Strategy, global_batch: Any
) -> Estimator[Workload]:
    if strategy.capture == "eager":
        raise StrategyError("A prediction is made from the graph. Leave out capture='eager'.")
    hardware = Cluster.load(cluster)
    workload = Workload(model, example_inputs, on_gpu=hardware.backend == "nccl")
    check_overrides(strategy, model)
    if global_batch is not None and (type(global_batch) is not int or not 1 <= global_batch <= _LARGEST_BATCH):
        raise StrategyError(
            f"global_batch={global_batch!r} is not valid. Use a whole number from 1 to {_LARGEST_BATCH}."
        )
    return Estimator(workload, hardware)


def plan(
    model: nn.Module,
    example_inputs: Any,
    *,
    cluster: Cluster | str | os.PathLike[str],
    global_batch: int,
    fixed: Mapping[str, Any] | None = None,
) -> list[Plan]:
    """Plans for `global_batch` samples a step: those that fit, fastest first, and then those that do not.

    The model may be on the meta device. `example_inputs` gives every size but the batch. `fixed` pins fields of the
    strategy, and is where `optimizer` and `precision` go.
    """
    if not isinstance(fixed, Mapping | None):
        raise StrategyError(f"fixed is a dict of strategy fields, such as {{'tp': 8}}, not a {type(fixed).__name__}.")
    estimator = estimator_for(model, example_inputs, cluster, as_strategy(fixed or {}), global_batch or 0)
    return [as_plan(each) for each in search(estimator, global_batch, fixed or {}).ranked]


def estimate(
    model: nn.Module,
    strategy: Any,
    example_inputs: Any,
    *,
    cluster: Cluster | str | os.PathLike[str],
    global_batch: int | None = None,
) -> Plan:
    """The cost of one strategy, with its `"auto"` fields at their best.

    Without `global_batch`, `example_inputs` is one data-parallel rank's batch.
    """
    wanted = as_strategy(strategy)
    return as_plan(
        best_estimate(estimator_for(model, example_inputs, cluster, wanted, global_batch), wanted, global_batch)
    )


def best_estimate(estimator: Estimator[Workload], strategy: Strategy, global_batch: int | None) -> Estimate:
    strategy = with_degrees(strategy, estimator.cluster.devices, is_planned=True)
    dp = strategy.dp or 1
    if global_batch and global_batch % dp:
        raise StrategyError(f"global_batch={global_batch} cannot be shared equally by dp={dp}. Use a multiple of dp.")
    replica_batch = global_batch // dp if global_batch else estimator.workload.samples
    return estimator.exactly(choose_fields(estimator, strategy, replica_batch).strategy, replica_batch)
