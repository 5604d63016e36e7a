"""From a call of the model to an executable: find or make a trace for it, and a program that fits its sizes."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.capture.call import Call, describe_call, on_device
from autopar.capture.state.places import Write
from autopar.capture.state.watcher import Watcher
from autopar.capture.traced import Trace
from autopar.compiler.agreement import Agreement, Fitted
from autopar.compiler.fallback import Fallback
from autopar.compiler.traces import MOST_TRACES, Traces, at_sizes
from autopar.errors import AutoparError, CaptureError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.passes.order import Outcome
from autopar.planner.skeleton import skeleton
from autopar.report.explanation import Explanation
from autopar.report.pages import write_dumps
from autopar.runtime.eager.direct import serve_direct_calls
from autopar.runtime.execute.executable import Executable
from autopar.runtime.execute.session import Session
from autopar.runtime.heap import collector_paused
from autopar.strategy import Strategy, compute_dtype, graph_needed_by
from autopar.torch_private import gradient_hooks, has_gradient_hooks, is_being_traced

_REMEMBERED_SIZES = 4096


@dataclass(frozen=True, eq=False)
class _Compiled:
    trace: Trace
    variants: list[list[tuple[Fitted, Executable]]]
    """From the least recomputation to the most, each with this rank's stages. Other sizes may add one."""
    chosen: dict[Any, list[Executable]] = field(default_factory=dict)

    @property
    def outcomes(self) -> list[list[Outcome]]:
        return [fitted.outcomes for fitted, _ in self.variants[0]]


class Engine:
    def __init__(self, model: nn.Module, agreement: Agreement, session: Session, dump_dir: Path | None) -> None:
        self.model, self.session, self._agreement, self._dump_dir = model, session, agreement, dump_dir
        self.resolution, self.world, self.weights = agreement.resolution, agreement.world, session.gradients.weights
        self.fallback = Fallback(agreement, session)
        self.undo: list[Callable[[], None]] | None = None
        """If it is a list, each call adds what takes back its writes to Python's state."""
        self.observer: Callable[[Any, tuple[Trace, Call] | None], None] | None = None
        """While the model is being profiled, it gets each call's inputs, and its trace unless it runs eagerly."""
        self.compilations = 0
        self._compiled: list[_Compiled] = []
        """The most recently used first."""
        self.traces = Traces(self.resolution.strategy, self.world, self.weights.described)
        self._choose: Callable[[Call], Trace] | None = None
        described, place = self.weights.described, (self.world.rank, self.resolution.settled)
        self.explanation = self._explained(self.resolution.run_passes(skeleton(described), *place))
        everything = skeleton(tuple(replace(each, trainable=True) for each in described))
        session.latest = session.complete = Executable(
            self.resolution.run_passes(everything, *place)[-1].program, session
        )
        if any(each.working_dtype for each in self.weights.partition.segments):
            self.world.roll_call("about to exchange its working copies")
        session.refresh_working_copies()
        session.graphs.clear()
        if self.world.mesh.runs_eagerly:
            serve_direct_calls(model, self.weights, self.fallback.run)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_being_traced():
            raise CaptureError("The model calls another compiled model.")
        if isinstance(found := self.graph_for(args, kwargs), str):
            return self._eagerly(found, *on_device((args, kwargs), self.world.device))
        call, traced, (executable,) = self.stages_for(*found)
        output, writes = traced.outcome(executable(traced.inputs(call)))
        self.write(writes)
        return output

    def write(self, writes: list[Write]) -> None:
        for each in writes:
            if self.undo is not None:
                self.undo.append(partial(each.place.put, each.place.get()))
            each.apply()

    def _eagerly(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_parameters()
        if self.observer:
            self.observer((args, kwargs), None)
        low, forward = compute_dtype(self.resolution.strategy), partial(self.model, *args, **kwargs)
        if self.undo is not None:
            watcher = Watcher(refuses=False)
            watcher.journal.meet(self.model.modules())
            self.undo.append(watcher.journal.undo)
            forward = partial(watcher.run, forward)
        try:
            with torch.autocast(self.world.device.type, low, cache_enabled=False) if low else nullcontext():
                output = self.fallback.run(forward)
        except Exception as error:
            if isinstance(error, AutoparError):
                error.add_note(f"The call ran eagerly. {reason}")
            else:
                self.traces.forget_refusal(reason)
            raise
        self.fallback.note(reason)
        return output

    def graph_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Trace | None] | str:
        """The call with its trace, or else why it runs eagerly. A trace that is still to be made may be refused."""
        strategy = self.resolution.strategy
        if strategy.capture == "eager":
            return "The strategy has capture='eager'."
        need = graph_needed_by(strategy)
        try:
            self._refuse_gradient_hooks()
            call = self.describe(args, kwargs)
            traced = self._choose(call) if self._choose else self.traces.find(call)
            if traced is None:
                self._check_parameters()
                traced = None if need else self._worthwhile(call)
            if traced:
                traced.refuse_unsafe_edits(call)
            return call, traced
        except CaptureError as error:
            if not need:
                return str(error)
            raise error if need in str(error) else CaptureError(f"{error} {need}") from error.__cause__

    def _worthwhile(self, call: Call) -> Trace | None:
        try:
            with collector_paused():
                return self.traces.worthwhile(call)
        except CaptureError:
            raise
        except AutoparError:
            return None  # It is raised again where all ranks hear of it.

    def stages_for(self, call: Call, given: Trace | None) -> tuple[Call, Trace, list[Executable]]:
        accumulating = (
            self.resolution.strategy.micro_batches > 1
            or self.session.defer
            or any(each.grad is not None for each in call.parameters)
        )
        traced, compiled = self.compiled_for(call, accumulating, given)
        if self.world.mesh.size("pp") > 1:
            _refuse_tests_of_changing_state(traced, call)
        stages = self._within_budget(compiled, call, accumulating)
        if self.observer:
            self.observer(call.tensors, (traced, call))
        return call, traced, stages

    @contextmanager
    def choosing(self, choose: Callable[[Call], Trace] | None) -> Iterator[None]:
        """Calls inside run the trace that `choose` gives them."""
        self._choose = choose
        try:
            yield
        finally:
            self._choose = None

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return describe_call(self.model, args, kwargs, self.weights.parameters)

    def _check_parameters(self) -> None:
        if set(map(id, self.model.parameters())) != set(map(id, self.weights.parameters)):
            raise AutoparError("The model's parameters were replaced, added or removed after compile. Do that before.")
        if self.resolution.strategy.precision and torch.is_grad_enabled():
            for described, parameter in zip(self.weights.described, self.weights.parameters, strict=True):
                if described.dtype.itemsize == 2 and parameter.requires_grad:
                    raise AutoparError(
                        f"{described.name} was frozen at compile, so it stayed in 16 bits and has no fp32 master to "
                        "train. Convert it to float32 before compile."
                    )

    def _refuse_gradient_hooks(self) -> None:
        if torch.is_grad_enabled() and has_gradient_hooks(self.weights.parameters):
            name = next(name for name, each in self.model.named_parameters() if gradient_hooks(each))
            raise CaptureError(f"{name} has a gradient hook, and a graph sends gradients straight into buckets.")

    def compiled_for(self, call: Call, accumulating: bool, given: Trace | None) -> tuple[Trace, _Compiled]:
        for position, compiled in enumerate(self._compiled):
            if given and compiled.trace.program.graph is given.program.graph:
                self._compiled.insert(0, self._compiled.pop(position))
                return given, compiled

        @cache
        def traced() -> Trace:
            made = at_sizes(given, call) if given else self.traces.make(call)
            made.refuse_unsafe_edits(call)
            return made

        with collector_paused():
            fitted = self._agreement.fit(lambda: traced().program, *call_kind(call), accumulating)
            return traced(), self.add(traced(), fitted)

    def _within_budget(self, compiled: _Compiled, call: Call, accumulating: bool) -> list[Executable]:
        key = (call.shapes, accumulating)
        if key not in compiled.chosen:
            program = at_sizes(compiled.trace, call).program
            budget = self._agreement.budget_bytes if self._agreement.is_limited(program) else math.inf
            form = self.resolution.form(program)
            fitting = (
                stages
                for stages in compiled.variants
                if stages[0][0].form == form
                and all(fitted.profile.peak_at(program.hints, accumulating) <= budget for fitted, _ in stages)
            )
            if (variant := next(fitting, None)) is None:
                variant = self._variant(self._agreement.fit(lambda: program, *call_kind(call), accumulating))
                compiled.variants.append(variant)
            if len(compiled.chosen) >= _REMEMBERED_SIZES:
                compiled.chosen.clear()
            compiled.chosen[key] = [executable for _, executable in variant]
        return compiled.chosen[key]

    def _variant(self, stages: list[Fitted]) -> list[tuple[Fitted, Executable]]:
        self.compilations += 1
        return [(each, Executable(each.program, self.session)) for each in stages]

    def add(self, traced: Trace, stages: list[Fitted]) -> _Compiled:
        compiled, fitted = _Compiled(replace(traced, known=()), [self._variant(stages)]), stages[0]
        self._compiled.insert(0, compiled)
        if len(self._compiled) > MOST_TRACES:
            self._compiled.pop()
            warnings.warn(
                f"autopar has traced this model more than {MOST_TRACES} times. model.explain() says what keeps "
                "changing; keep that in a tensor or a buffer instead.",
                stacklevel=1,
            )
        shown = self.explanation.outcomes[0].program
        if not shown.is_traced or (traced.program.trains and not shown.trains):
            self.explanation = self._explained(fitted.outcomes)
            if self._dump_dir and self.world.rank == 0:
                write_dumps(self._dump_dir, self.explanation)
        return compiled

    @property
    def strategy(self) -> Strategy:
        program, strategy = self.explanation.outcomes[-1].program, self.resolution.strategy
        assert program.schedule
        if strategy.bucket_mb == "auto":
            strategy = replace(strategy, bucket_mb=program.schedule.bucket_bytes / 2**20)
        # A choice made tensor by tensor has no other name than "auto" with its budget.
        is_none = strategy.recompute == "auto" and not program.recomputed
        return replace(strategy, recompute="none") if is_none else strategy

    def _explained(self, outcomes: list[Outcome]) -> Explanation:
        return Explanation(type(self.model).__name__, self.resolution, outcomes)


def call_kind(call: Call) -> tuple[bool, tuple[bool, ...]]:
    """What the collectives between data-parallel ranks depend on."""
    return torch.is_grad_enabled(), tuple(parameter.requires_grad for parameter in call.parameters)


def _refuse_tests_of_changing_state(traced: Trace, call: Call) -> None:
    """A pipeline picks the traces of all its micro-batches before the first one runs."""
    tested = set(traced.value_guards.everything.inputs)
    for node in traced.program.calls(ops.write_back):
        origin = facts(ops.operand(node)).origin
        if origin and origin.kind == "tensor" and origin.index >= len(call.tensors) and origin.index in tested:
            raise CaptureError(
                f"The model branches on {ops.operand(node).name} and changes it ({facts(node).source}), which a "
                "pipeline would learn too late. Select with torch.where, or use pp=1."
            )
