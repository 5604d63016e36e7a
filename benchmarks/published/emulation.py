"""How other training software runs a traced model, so that its published measurements can test the cost model.

It neither chunks the loss nor overlaps tensor-parallel collectives.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import fx

from autopar.cost_models.compute import work
from autopar.cost_models.costs import CostModel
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
    launch_seconds: tuple[float, float] = (0.0, 0.0)
    """The host's time per kernel and per tensor-parallel collective."""


def beside_host(device_seconds: float, host_seconds: float) -> float:
    """A soft maximum: kernels are uneven, so the device starves now and then before the host is the slower one."""
    return float((device_seconds**4 + host_seconds**4) ** 0.25)


class Emulator(Estimator[Workload]):
    def __init__(self, source: Estimator[Workload], software: ExecutionProfile) -> None:
        super().__init__(source.workload, source.cluster, source.memo)
        self._software = software

    def resolution(self, strategy: Strategy) -> Resolution:
        own = {"recompute": self._recompute, "offload": self._retype_gradients}
        kept = (each for each in PASSES if each.name not in ("chunked_loss", "overlap"))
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
            OptimizerCost(software.optimizer_bytes // 2, temporaries=0) if software.optimizer_bytes else ours.optimizer
        )
        kind = _FusingCosts if software.fuses_pointwise else CostModel
        costs = kind(ours.cluster, optimizer, ours.hints, ours.accumulating, ours.timetable)
        programs = {id(program): program for own in stages for program in own}
        priced = {key: _Stage(_Memory(program, costs, software), software) for key, program in programs.items()}
        return predict([[priced[id(program)] for program in own] for own in stages])


class _Memory(Profile):
    def __init__(self, program: Program, costs: CostModel, software: ExecutionProfile) -> None:
        super().__init__(program, costs)
        held = dict(Profile(program, costs).by_kind)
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
        kernels = {position: each for position, each in enumerate(self.compute_seconds) if each}
        calls = {position: seconds for position, (axis, seconds) in self.transfers.items() if axis == "tp"}
        per_kernel, per_call = software.launch_seconds
        device = self.total(kernels) + self.total(calls)
        host = self.total(dict.fromkeys(kernels, per_kernel)) + self.total(dict.fromkeys(calls, per_call))
        stretch = beside_host(device, host) / device if device else 1.0
        self.compute_seconds *= stretch
        self.transfers.update({position: ("tp", seconds * stretch) for position, seconds in calls.items()})

    def events(self, phase: Phase, defers: bool = False) -> Iterator[Event]:
        software, nodes = self._software, self.profile.unrolling.nodes
        yield from super().events(phase, defers or software.flat_gradients)
        if phase == "finish" and software.flat_gradients:
            late = {each: self.transfers[each][1] for each in self.calls if is_deferrable(self.program, nodes[each])}
            yield from (Start("reductions", "dp", self.total(late)), Wait("reductions"))
        if software.blocking_messages and (seconds := self._sending_seconds(phase)):
            yield from (Start("message", "pp", seconds), Wait("message"))

    def _sending_seconds(self, phase: Phase) -> float:
        program, costs = self.program, self.costs
        sent = (ops.operand(node) for node in program.calls(ops.send) if facts(node).phase == phase)
        if not (nbytes := costs.sizes(sum(map(output_bytes, sent)))):
            return 0.0
        if not self._software.scatters_messages:
            return costs.message_seconds(program, nbytes)
        gathering = costs.collective_seconds(Collective("all_gather", "tp", nbytes), program)
        return costs.message_seconds(program, nbytes // program.mesh.size("tp")) + gathering

    @property
    def message_seconds(self) -> float:
        return 0.0 if self._software.blocking_messages else super().message_seconds


class _FusingCosts(CostModel):
    def node_seconds(self, node: fx.Node) -> float:
        return 0.0 if _is_absorbed(node) else super().node_seconds(node)


def _is_absorbed(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or ops.name_of(node) == "_to_copy"
    return is_pointwise and all(each.target not in ops.STARTS and work(each).flops == 0 for each in _readers(node))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if ops.is_view(user) else (user,)
