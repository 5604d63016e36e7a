"""From a call of the model to an executable: trace it, run the passes, and agree with the other ranks if need be."""

import warnings
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.capture.call import Call, describe_call
from autopar.capture.python_state import PythonState
from autopar.capture.trace import Trace, trace
from autopar.errors import AutoparError, CaptureError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.listing import format_bytes, listing
from autopar.ir.program import Program
from autopar.passes.context import Decision, Settled
from autopar.passes.dumps import write_dumps
from autopar.passes.order import Outcome
from autopar.passes.user_pass.definition import Pass
from autopar.planner.resolve import Resolution
from autopar.planner.skeleton import skeleton
from autopar.runtime.executable import Executable, Session
from autopar.strategy import Strategy
from autopar.torch_private import gradient_hooks

_MOST_TRACES = 32


@dataclass(frozen=True)
class _Compiled:
    trace: Trace
    executable: Executable
    outcomes: list[Outcome]


class Engine:
    def __init__(
        self,
        model: nn.Module,
        resolution: Resolution,
        session: Session,
        dump_dir: Path | None,
        passes: tuple[Pass, ...],
    ) -> None:
        self._passes = passes
        self.model, self.resolution, self.session, self._dump_dir = model, resolution, session, dump_dir
        self.weights, self.world = session.gradients.weights, session.gradients.world
        self._state: PythonState | None = None
        self._compiled: list[_Compiled] = []
        """The most recently used first."""
        self._agreed: dict[Any, tuple[Settled, list[tuple[Decision, ...]]]] = {}
        self._explained = resolution.run_passes(skeleton(self.weights.described), self.world.rank, resolution.settled)
        self._explained_is_trace = False
        session.latest = Executable(self._explained[-1].program, session)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.describe(args, kwargs)
        compiled = self.compiled_for(call)
        return compiled.trace.finish(call.state, compiled.executable([*call.tensors, *compiled.trace.constants]))

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        parameters = self.weights.parameters
        if self._state is None or not self._state.is_current():
            if list(map(id, self.model.parameters())) != list(map(id, parameters)):
                raise AutoparError(
                    "The model's parameters were replaced, added or removed after compile. Do that before."
                )
            self._state = PythonState(self.model)
        if any(map(gradient_hooks, parameters)):
            refuse_parameter_hooks(self.model)
        return describe_call(self._state, parameters, args, kwargs)

    def compiled_for(self, call: Call) -> _Compiled:
        return self._find(call) or self.add(call)

    def _find(self, call: Call) -> _Compiled | None:
        shapes = call.shapes
        for position, compiled in enumerate(self._compiled):
            if compiled.trace.call_key == call.key and compiled.trace.accepts(shapes):
                self._compiled.insert(0, self._compiled.pop(position))
                return compiled
        return None

    def _trace(self, call: Call) -> Trace:
        varying = {
            (tensor, dim)
            for earlier in self._compiled
            if earlier.trace.call_key == call.key
            for tensor, sizes in enumerate(earlier.trace.sizes)
            for dim, size in enumerate(sizes)
            if size != call.tensors[tensor].shape[dim]
        }
        traced = trace(self.model, call, self.world.device, varying)
        refuse_weight_updates(traced.program, self.world.size)
        return traced

    def _run_passes(self, program: Program, settled: Settled) -> list[Outcome]:
        return self.resolution.run_passes(program, self.world.rank, settled, self._passes)

    def add(self, call: Call, traced: Trace | None = None) -> _Compiled:
        """Compile for `call`. The first of its kind fixes the collectives for all ranks; later ones talk to nobody."""
        kind = (torch.is_grad_enabled(), tuple(parameter.requires_grad for parameter in call.parameters))
        communicates = (kind[0] and any(kind[1])) or any(each.stage == 3 for each in self.weights.partition.segments)
        outcomes: list[Outcome] = []

        def compile_alone() -> tuple[Settled, list[tuple[Decision, ...]]]:
            nonlocal traced, outcomes
            traced = traced or self._trace(call)
            outcomes = self._run_passes(traced.program, self._agreed.get(kind, (self.resolution.settled,))[0])
            return replace(self.resolution.settled, schedule=outcomes[-1].program.schedule), [
                each.decisions for each in outcomes
            ]

        if kind in self._agreed or not communicates:
            compile_alone()
        else:
            proposals = self.world.together("compiling its first call of this kind", compile_alone, kind)
            # A trace without a backward has no gradient buckets to offer.
            self._agreed[kind] = next(
                (each for each in proposals if each[0].schedule and each[0].schedule.gradients), proposals[0]
            )
            if self._agreed[kind][0] != proposals[self.world.rank][0]:
                compile_alone()
            if not outcomes[-1].program.trains and kind[0] and not self._agreed[kind][0].schedule.gradients:  # type: ignore[union-attr]
                del self._agreed[kind]
        assert traced
        if kind in self._agreed:
            outcomes = [
                replace(each, decisions=made) for each, made in zip(outcomes, self._agreed[kind][1], strict=True)
            ]
        fingerprint = zlib.crc32(listing(traced.program).encode()) if self.world.mesh.tp > 1 else 0
        compiled = _Compiled(traced, Executable(outcomes[-1].program, self.session, fingerprint), outcomes)
        self._remember(compiled)
        return compiled

    def _remember(self, compiled: _Compiled) -> None:
        self._compiled.insert(0, compiled)
        if len(self._compiled) > _MOST_TRACES:
            self._compiled.pop()
            warnings.warn(
                f"autopar has traced this model more than {_MOST_TRACES} times. A Python number, list or attribute "
                "that forward or a hook reads keeps changing; keep it in a tensor or a buffer instead.",
                stacklevel=1,
            )
        if not self._explained_is_trace or (compiled.trace.program.trains and not self._explained[0].program.trains):
            self._explained, self._explained_is_trace = compiled.outcomes, True
            if self._dump_dir and self.world.rank == 0:
                write_dumps(
                    self._dump_dir, self._headline(), compiled.outcomes, self.resolution.costs(compiled.trace.program)
                )

    @property
    def strategy(self) -> Strategy:
        schedule = self._explained[-1].program.schedule
        assert schedule
        strategy = self.resolution.strategy
        return replace(strategy, bucket_mb=schedule.bucket_bytes / 2**20) if strategy.bucket_mb == "auto" else strategy

    def _headline(self) -> str:
        described, cluster = self.weights.described, self.resolution.cluster
        count, trainable = (
            sum(each.numel for each in described),
            sum(each.numel for each in described if each.trainable),
        )
        return (
            f"{type(self.model).__name__}: {count:,} parameters ({trainable:,} trainable, "
            f"{format_bytes(sum(each.nbytes for each in described))}) on {self.world.size} x {cluster.device.name}\n"
            f"{self.resolution.strategy}"
        )

    def explain(self) -> str:
        program = self._explained[-1].program
        lines = [self._headline()]
        for outcome in self._explained[1:]:
            decisions = "\n".join(map(str, outcome.decisions)).splitlines()
            lines += [f"{outcome.name}:", *(f"  {line}" for line in decisions)] if decisions else []
        sizes = ", ".join(f"{each.symbol}={each.hint}" for each in program.symbols)
        basis = f" at {sizes}" if sizes else "" if self._explained_is_trace else " without activations (not traced yet)"
        prediction = str(self.resolution.costs(program).predict(program)).splitlines()
        return "\n".join((*lines, f"predicted for rank {program.rank}{basis}:", *(f"  {line}" for line in prediction)))


def refuse_parameter_hooks(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if gradient_hooks(parameter):
            raise AutoparError(
                f"{name} has a gradient hook, but gradients go straight into buckets and would bypass it. Remove the "
                "hook and edit .grad after backward(), or hook the activation instead."
            )


def refuse_weight_updates(program: Program, world_size: int) -> None:
    for node in program.calls(ops.write_back) if world_size > 1 else ():
        origin = facts(ops.operand(node)).origin
        if origin and origin.kind == "parameter":
            raise CaptureError(
                f"The model changes {program.parameters[origin.index].name} in its forward ({facts(node).source}), so "
                "the ranks' copies would drift apart. Make it a buffer, or change it in the training loop."
            )
