"""How other training software runs a traced model, so that its published measurements can test the cost model.

It says what that software runs and keeps. The prices are those of `plan`.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import fx

from autopar.cost_models.compute import Work, seconds, work
from autopar.cost_models.costs import CostModel
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.optimizers import OptimizerCost
from autopar.cost_models.prediction import Prediction, StageCost, predict
from autopar.cost_models.profile import Profile
from autopar.cost_models.timeline import Event, Start, Wait
from autopar.ir import ops
from autopar.ir.collectives import Collective
from autopar.ir.facts import Phase, facts
from autopar.ir.program import Program
from autopar.ir.specialise import is_deferrable
from autopar.ir.work import output_bytes
from autopar.passes.context import Context
from autopar.passes.order import PASSES
from autopar.passes.overlap import with_room
from autopar.passes.recompute.rewrite import recomputing
from autopar.planner.estimator import Estimator
from autopar.planner.folding import Folding
from autopar.planner.resolution import Resolution
from autopar.planner.workload import Workload
from autopar.strategy import Strategy, timetable

_OF_GRADIENT_BUCKETS = (ops.open_bucket, ops.adopt_gradient, ops.start_reduce, ops.start_replica_sum)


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
    has_megatron_kernels: bool = False
    """Whether dropout is fused with the residual's sum, and attention reads its heads where they lie."""
    overlaps: bool = False
    """Whether the tensor-parallel collectives of backward run beside the products that make the weights' gradients."""
    accumulation_bytes: int = 0
    """Per weight and micro-batch, the traffic of adding its gradient to the buffer, beyond a 16-bit write."""
    adds_separately: bool = False
    """Whether kernels of their own have that traffic, and not the products."""


class Emulator(Estimator[Workload]):
    def __init__(self, source: Estimator[Workload], software: ExecutionProfile) -> None:
        super().__init__(source.workload, source.cluster, source.memo)
        self._software = software

    def resolution(self, strategy: Strategy) -> Resolution:
        own = {"recompute": self._recompute, "offload": self._retype_gradients, "overlap": with_room}
        left_out = ("chunked_loss",) if self._software.overlaps else ("chunked_loss", "overlap")
        kept = (each for each in PASSES if each.name not in left_out)
        return replace(
            super().resolution(strategy), order=[replace(each, run=own.get(each.name, each.run)) for each in kept]
        )

    def _recompute(self, program: Program, context: Context) -> Program:
        named = self._software.recomputed
        return recomputing(program, frozenset(named(program))) if named else program

    def _retype_gradients(self, program: Program, context: Context) -> Program:
        """Takes the place of offload, which no published run uses."""
        if (dtype := self._software.gradient_dtype) is None:
            return program
        assert program.schedule
        for node in program.nodes:
            start = ops.operand(node) if node.target is ops.wait else node
            if start.target in _OF_GRADIENT_BUCKETS and (value := facts(node).value):
                node.meta["facts"] = replace(facts(node), value=replace(value, dtype=dtype))
        gradients = tuple(replace(each, dtype=dtype) for each in program.schedule.gradients)
        return replace(program, schedule=replace(program.schedule, gradients=gradients))

    def owners(self, folding: Folding, resolution: Resolution, program: Program) -> list[int]:
        if self._software.cutter is None:
            return super().owners(folding, resolution, program)
        return self._software.cutter(
            [bool(each.block) for each in folding.units], timetable(resolution.strategy).stages
        )

    def predict(self, resolution: Resolution, stages: Sequence[Sequence[Program]]) -> Prediction:
        software, ours = self._software, resolution.costs(stages[0][0])
        optimizer = (
            OptimizerCost(software.optimizer_bytes // 2, temporaries=0, rereads=1)
            if software.optimizer_bytes
            else ours.optimizer
        )
        costs = _Costs(software, ours.cluster, optimizer, ours.hints, ours.accumulating, ours.timetable)
        programs = {id(program): program for own in stages for program in own}
        priced = {key: _Stage(_Memory(program, costs, software), software) for key, program in programs.items()}
        return predict([[priced[id(program)] for program in own] for own in stages])


def repriced(prediction: Prediction, cluster: Cluster) -> Prediction:
    """An `Emulator`'s prediction with other constants. What the passes decided stays."""
    costs = prediction.heaviest.costs
    assert isinstance(costs, _Costs)
    costs = _Costs(costs.software, cluster, costs.optimizer, costs.hints, costs.accumulating, costs.timetable)
    stages = {}
    for stage in set(prediction.stages):
        profile = copy(stage.profile)
        profile.costs = costs
        stages[stage] = _Stage(profile, costs.software)
    return predict([[stages[each]] for each in prediction.stages])


def with_fused_pointwise(prediction: Prediction) -> Prediction:
    """Any prediction, if each pointwise op ran inside the memory-bound kernels that read it."""
    ours = prediction.heaviest.costs
    arguments = (ours.cluster, ours.optimizer, ours.hints, ours.accumulating, ours.timetable)
    costs = _Costs(ExecutionProfile(fuses_pointwise=True), *arguments)
    stages = {each: StageCost(Profile(each.program, costs)) for each in set(prediction.stages)}
    return predict([[stages[each]] for each in prediction.stages])


class _Memory(Profile):
    def __init__(self, program: Program, costs: CostModel, software: ExecutionProfile) -> None:
        super().__init__(program, costs)
        held = dict(self.by_kind)
        if software.flat_gradients:
            own = (each for index, each in enumerate(program.parameters) if program.holds(index))
            nbytes = sum(each.numel * (software.gradient_dtype or each.dtype).itemsize for each in own)
            held["gradients"] = np.full_like(held["gradients"], nbytes * software.gradient_copies)
        if software.widens_gradients:
            held["optimizer"][-1] += 2 * self.state.gradient_bytes
        self.by_kind, self.live_bytes = held, sum(held.values())


class _Stage(StageCost):
    def __init__(self, profile: Profile, software: ExecutionProfile) -> None:
        super().__init__(profile)
        self._software = software

    def events(self, phase: Phase, defers: bool = False) -> Iterator[Event]:
        software, nodes = self._software, self.profile.unrolling.nodes
        yield from super().events(phase, defers or software.flat_gradients)
        if phase == "finish" and software.flat_gradients:
            late = {each: self.transfers[each][1] for each in self.calls if is_deferrable(self.program, nodes[each])}
            yield from (Start("reductions", "dp", self.total(late)), Wait("reductions"))
        if software.blocking_messages and (sending := self._sending_seconds(phase)):
            yield from (Start("message", "pp", sending), Wait("message"))

    def _sending_seconds(self, phase: Phase) -> float:
        program, costs = self.program, self.costs
        sent = (ops.operand(node) for node in program.calls(ops.send) if facts(node).phase == phase)
        if not (nbytes := costs.sizes(sum(map(output_bytes, sent)))):
            return 0.0
        if not self._software.scatters_messages:
            return costs.message_seconds(program, nbytes)
        gathering = costs.collective_seconds(Collective("all_gather", "tp", nbytes), program)
        return costs.message_seconds(program, nbytes // program.mesh.size("tp")) + gathering

    @cached_property
    def message_seconds(self) -> float:
        return 0.0 if self._software.blocking_messages else super().message_seconds


class _Costs(CostModel):
    def __init__(self, software: ExecutionProfile, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.software = software

    def node_seconds(self, node: fx.Node) -> float:
        software = self.software
        if (software.fuses_pointwise and _is_absorbed(node)) or (software.has_megatron_kernels and _is_spared(node)):
            return 0.0
        if node.target is not ops.write_product:
            return super().node_seconds(node)
        device, product = self.cluster.device, work(node)
        assert product.product
        adding = software.accumulation_bytes * product.product.rows * product.product.columns
        if software.adds_separately:
            return super().node_seconds(node) + seconds(Work(moved_bytes=adding), device, self.sizes)
        return seconds(replace(product, moved_bytes=product.moved_bytes + adding), device, self.sizes)


def _is_spared(node: fx.Node) -> bool:
    return ops.name_of(node) == ("clone" if facts(node).module.endswith(".core") else "native_dropout")


def _is_absorbed(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or ops.name_of(node) == "_to_copy"
    return is_pointwise and all(each.target not in ops.STARTS and work(each).flops == 0 for each in _readers(node))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if ops.is_view(user) else (user,)
