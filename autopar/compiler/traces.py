"""The traces of one model: find one that is right for a call, make it, or decide to go without."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autopar.capture.call import Call
from autopar.capture.premises import Premises
from autopar.capture.trace import trace
from autopar.capture.traced import Trace, Untraceable
from autopar.capture.value_guards import Choices, run_together
from autopar.compiler.common_graph import with_common_graph
from autopar.errors import CaptureError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Parameter, Program
from autopar.runtime.comm.world import World
from autopar.runtime.execute.ending import drift_refusal
from autopar.samples.cut import cut_arguments, find_cut, has_one_sample, loss_result, piece_ranges
from autopar.samples.example import Example
from autopar.strategy import Strategy, compute_dtype, graph_needed_by

MOST_TRACES = 32
_MOST_UNREPEATED = 8
"""How many traces may have served a single call before more of them seem useless."""


@dataclass(eq=False)
class Entry:
    """A line in the history of the traces."""

    mode: tuple[bool, bool]
    """Whether gradients were on, and whether the model was in training."""
    cause: str
    refusal: str = ""
    """Why it failed, if it did."""
    calls: int = 1

    def __str__(self) -> str:
        kind = f"{'train' if self.mode[1] else 'eval'} mode, {'with' if self.mode[0] else 'without'} gradients"
        return f"{kind}: {self.cause}" + (f". No graph: {self.refusal}" if self.refusal else "")


@dataclass(eq=False)
class _Kept:
    trace: Trace
    entry: Entry


class Traces:
    """No other rank takes part here, and no budget applies.

    With `choices`, a call is a piece of a batch, and takes the branches that the whole batch takes.
    """

    def __init__(self, strategy: Strategy, world: World, as_built: Sequence[Parameter] = ()) -> None:
        self._strategy, self._world, self._as_built = strategy, world, as_built
        self._kept: list[_Kept] = []
        """The most recently used first."""
        self._refused: list[tuple[Premises, Entry]] = []
        self._given_up: dict[tuple[bool, bool], str] = {}
        self.history: list[Entry] = []

    def of(self, call: Call, choices: Choices | None = None) -> Trace:
        return self.find(call, choices) or self.make(call, choices)

    def find(self, call: Call, choices: Choices | None = None) -> Trace | None:
        shapes, fitting = call.shapes, []
        for kept in self._kept:
            traced = kept.trace
            is_near = traced.premises.key == call.key and choices in (None, traced.value_guards.choices)
            if is_near and traced.accepts(shapes) and not isinstance(objects := traced.premises.objects(call), str):
                fitting.append((kept, traced.bound(objects, call)))
        guards = [each.value_guards if choices is None else each.value_guards.of_pieces for _, each in fitting]
        verdicts = run_together(
            [guard.run(each.inputs(call)) for (_, each), guard in zip(fitting, guards, strict=True)]
        )
        right = [each for each, numbers in zip(fitting, verdicts, strict=True) if numbers is not None]
        if not right:
            return None
        # One without guards is right for any values, and so cannot have taken a shortcut for these.
        kept, traced = min(right, key=lambda each: not each[1].value_guards.everything.steps)
        kept.entry.calls += 1
        self._put_first(kept)
        return traced

    def worthwhile(self, call: Call) -> Trace:
        """Like `make`, but it also refuses what has failed before, and a model that would be traced without end."""
        for premises, entry in self._refused:
            if not isinstance(premises.objects(call), str):
                entry.calls += 1
                raise CaptureError(entry.refusal)
        alike = [each for each in self.history if each.mode == _mode(call)]
        if len(alike) >= MOST_TRACES or sum(each.calls == 1 for each in alike) >= _MOST_UNREPEATED:
            endless = f"The model would be traced without end. Lately, {alike[-1].cause}."
            self._given_up.setdefault(_mode(call), alike[-1].refusal or endless)
        if reason := self._given_up.get(_mode(call)):
            raise CaptureError(reason)
        return self.make(call)

    def make(self, call: Call, choices: Choices | None = None) -> Trace:
        varying = {
            (tensor, dim)
            for earlier in self._kept
            if earlier.trace.premises.key == call.key
            for tensor, sizes in enumerate(earlier.trace.sizes)
            for dim, size in enumerate(sizes)
            if size != call.tensors[tensor].shape[dim]
        }
        world, strategy, entry = self._world, self._strategy, Entry(_mode(call), self._cause(call))
        try:
            traced = trace(call, world.device, varying, compute_dtype(strategy), self._as_built, choices)
            _refuse_weight_updates(traced, world.size)
        except Untraceable as error:
            if need := graph_needed_by(strategy):
                raise CaptureError(f"{error} {need}") from error.__cause__
            entry.refusal = str(error)
            self._refused.append((error.premises, entry))
            self.history.append(entry)
            raise
        if strategy.tp * strategy.cp * strategy.pp > 1:
            traced = replace(traced, program=with_common_graph(traced.program, world))
        example = Example(traced, call, world.device)
        return self.keep(replace(traced, program=replace(traced.program, example=example)), entry)

    def forget_refusal(self, reason: str) -> None:
        """The call has failed in eager too, so the fault was its own and says nothing about later ones."""
        if self._refused and (entry := self._refused[-1][1]).refusal == reason and entry.calls == 1:
            self.history.remove(self._refused.pop()[1])

    def keep(self, traced: Trace, entry: Entry) -> Trace:
        self.history.append(entry)
        self._put_first(_Kept(replace(traced, known=()), entry))
        return traced

    def _put_first(self, kept: _Kept) -> None:
        # Twice as many as are compiled, since `train_step` also looks at the traces of whole batches.
        self._kept = [kept, *(each for each in self._kept if each is not kept)][: 2 * MOST_TRACES]

    def _cause(self, call: Call) -> str:
        """Why the nearest trace does not serve."""
        if not self._kept:
            return "no earlier trace exists"
        alike = (each for each in self._kept if each.trace.premises.key == call.key and each.entry.mode == _mode(call))
        nearest = next(alike, self._kept[0]).trace
        if isinstance(change := nearest.premises.objects(call), str):
            return change
        if not nearest.accepts(call.shapes):
            return f"the inputs' sizes are {', '.join(str(list(each)) for each in call.shapes)}"
        return "the inputs' values take another branch"


def _mode(call: Call) -> tuple[bool, bool]:
    return torch.is_grad_enabled(), call.model.training


def trace_first_piece(arguments: Any, count: int, describe: Callable[..., Call], traces: Traces) -> tuple[Trace, Any]:
    """The trace and the arguments of the largest of `count` micro-batches.

    A batch that cannot be cut is for `train_step` to refuse.
    """
    call = describe(*arguments)
    whole = traces.make(call)
    if count == 1 or has_one_sample(arguments) or (cut := find_cut(whole, call, loss_result(whole))).reading.conflicts:
        return whole, arguments
    samples = cut.samples(call)
    arguments = cut_arguments(arguments, cut.axes, samples, piece_ranges(samples, count)[0])
    piece = describe(*arguments)
    return at_sizes(traces.of(piece, whole.value_guards.choices), piece), arguments


def at_sizes(traced: Trace, call: Call) -> Trace:
    """The same trace, priced at the sizes of another call that it accepts."""
    symbols = tuple(replace(each, hint=call.tensors[each.tensor].shape[each.dim]) for each in traced.program.symbols)
    return replace(traced, program=replace(traced.program, symbols=symbols))


def _refuse_weight_updates(traced: Trace, world_size: int) -> None:
    program: Program = traced.program
    for node in program.calls(ops.write_back) if world_size > 1 else ():
        origin = facts(ops.operand(node)).origin
        if origin and origin.kind == "parameter":
            name, source = program.parameters[origin.index].name, f" ({facts(node).source})"
            if facts(ops.operand(node, 1)).layout("dp") != "replicated":
                raise drift_refusal(name, source)
            refusal = Untraceable(f"The model changes {name} in its forward{source}, which a graph cannot do.")
            refusal.premises = traced.premises
            raise refusal
