"""What the cost model says of the steps that were measured, and of other strategies for them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autopar.cost_models.model_state import model_state
from autopar.cost_models.prediction import Prediction
from autopar.errors import AutoparError
from autopar.ir.program import Program
from autopar.planner.estimator import Estimator, product_dtype
from autopar.planner.model_flops import flops_by_module
from autopar.planner.resolution import Resolution
from autopar.planner.workload import GivenTrace


@dataclass(frozen=True)
class Expectation:
    resolution: Resolution
    """With the optimizer and the number of calls to a step that were seen."""
    program: Program
    """The trace of the latest call, with its sizes and its values."""
    has_optimizer: bool

    @cached_property
    def prediction(self) -> Prediction:
        return self.resolution.predict(self.resolution.stages(self.program))

    @property
    def seconds(self) -> dict[str, float]:
        """By the parts that are measured. A wait for another stage, or for a slow rank, is seen as communication."""
        parts = self.prediction.parts
        return {
            "compute": parts["compute"] + parts["offload"],
            "communication": parts["communication"] + parts["bubble"] + parts["slow ranks"],
            "optimizer": parts["optimizer"] * self.has_optimizer,
            "host": parts["host"],
        }

    @property
    def memory_bytes(self) -> dict[str, int]:
        """Each kind's largest on any rank."""
        found: list[tuple[int, int, int, int]] = []
        for stage in {self.prediction.heaviest, *self.prediction.stages}:
            profile, costs, mesh = stage.profile, stage.costs, self.resolution.mesh
            saved = costs.sizes(profile.saved_bytes(profile.lifetimes(costs.accumulating).storages)) * profile.in_flight
            for rank in self.resolution.suspects(0):
                state = model_state(stage.program, costs.optimizer, mesh.index("shard", rank))
                optimizer_bytes = (state.optimizer_bytes + state.counter_bytes) * self.has_optimizer
                found.append((state.weight_bytes, state.gradient_bytes, optimizer_bytes, saved))
        kinds = ("weights", "gradients", "optimizer", "saved activations")
        return dict(zip(kinds, map(max, zip(*found, strict=True)), strict=True))

    @cached_property
    def ideal_seconds(self) -> float:
        """Of a step at an MFU of 100%."""
        strategy, cluster, mesh = self.resolution.strategy, self.resolution.cluster, self.resolution.mesh
        flops = sum(flops_by_module(self.program).values()) * strategy.micro_batches * mesh.size("batch")
        return flops / mesh.world_size / cluster.device.peak_flops(product_dtype(strategy, self.program))

    def savings(self) -> Iterator[tuple[dict[str, Any], float]]:
        """Changes to the strategy that fit, each with the share of the step that it is predicted to save."""
        estimator, now = Estimator(GivenTrace(self.program), self.resolution.cluster), self.resolution.strategy
        for change in self._changes():
            try:
                found = estimator.estimate(replace(now, **change), now.micro_batches)
            except AutoparError:
                continue
            if found.fits:
                yield change, 1 - found.step_seconds / self.prediction.step_seconds

    def _changes(self) -> Iterator[dict[str, Any]]:
        strategy, mesh = self.resolution.strategy, self.resolution.mesh
        if mesh.size("dp") > 1:
            yield from ({"zero": each} for each in (1, 2) if each != strategy.zero)
        per_node = self.resolution.cluster.devices_per_node // strategy.tp
        if (
            strategy.zero
            and 1 < per_node < mesh.size("shard")
            and mesh.size("shard") % per_node == 0 == per_node % strategy.ep
        ):
            yield {"shard_size": per_node}
        if strategy.recompute in ("selective", "full"):
            yield {"recompute": "auto"}
        if strategy.offload:
            yield {"offload": None}
        if strategy.tp > 1:
            yield {"sequence_parallel": not strategy.sequence_parallel}
        if strategy.pp > 1 and strategy.schedule != "zero_bubble":
            yield {"schedule": "zero_bubble", "virtual_stages": None}
        if not strategy.skip_padding:
            yield {"skip_padding": True}
        if strategy.optimizer == "adamw":
            yield {"optimizer": "adamw-fused"}
