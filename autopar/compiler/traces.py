"""The traces of one model: find one that is right for a call, or make it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from autopar.capture.call import Call
from autopar.capture.trace import Trace, trace
from autopar.capture.value_guards import Choices, run_together
from autopar.compiler.common_graph import with_common_graph
from autopar.errors import CaptureError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Parameter, Program
from autopar.runtime.comm.world import World
from autopar.samples.cut import cut_arguments, find_cut, has_one_sample, loss_result, piece_ranges
from autopar.strategy import Strategy, compute_dtype

MOST_TRACES = 32


class Traces:
    """No other rank takes part here, and no budget applies.

    With `choices`, a call is a piece of a batch, and takes the branches that the whole batch takes.
    """

    def __init__(self, model: nn.Module, strategy: Strategy, world: World, as_built: Sequence[Parameter] = ()) -> None:
        self._model, self._strategy, self._world, self._as_built = model, strategy, world, as_built
        self._kept: list[Trace] = []
        """The most recently used first."""

    def of(self, call: Call, choices: Choices | None = None) -> Trace:
        return self.find(call, choices) or self.make(call, choices)

    def find(self, call: Call, choices: Choices | None = None) -> Trace | None:
        shapes = call.shapes
        fitting = [
            each
            for each in self._kept
            if each.call_key == call.key and choices in (None, each.value_guards.choices) and each.accepts(shapes)
        ]
        guards = [each.value_guards if choices is None else each.value_guards.of_pieces for each in fitting]
        verdicts = run_together(
            [guard.run([*call.tensors, *each.constants]) for each, guard in zip(fitting, guards, strict=True)]
        )
        right = [each for each, numbers in zip(fitting, verdicts, strict=True) if numbers is not None]
        # One without guards is right for any values, and so cannot have taken a shortcut for these.
        return self.keep(min(right, key=lambda each: not each.value_guards.everything.steps)) if right else None

    def make(self, call: Call, choices: Choices | None = None) -> Trace:
        varying = {
            (tensor, dim)
            for earlier in self._kept
            if earlier.call_key == call.key
            for tensor, sizes in enumerate(earlier.sizes)
            for dim, size in enumerate(sizes)
            if size != call.tensors[tensor].shape[dim]
        }
        world, strategy = self._world, self._strategy
        traced = trace(self._model, call, world.device, varying, compute_dtype(strategy), self._as_built, choices)
        _refuse_weight_updates(traced.program, world.size)
        if strategy.tp * strategy.pp > 1:
            traced = replace(traced, program=with_common_graph(traced.program, world))
        return self.keep(traced)

    def keep(self, traced: Trace) -> Trace:
        # Twice as many as are compiled, since `train_step` also looks at the traces of whole batches.
        self._kept = [traced, *(each for each in self._kept if each is not traced)][: 2 * MOST_TRACES]
        return traced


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


def _refuse_weight_updates(program: Program, world_size: int) -> None:
    if world_size > 1:
        for node in program.calls(ops.write_back):
            origin = facts(ops.operand(node)).origin
            if origin and origin.kind == "parameter":
                raise CaptureError(
                    f"The model changes {program.parameters[origin.index].name} in its forward ({facts(node).source}), "
                    "so the ranks' copies would drift apart. Make it a buffer, or change it in the training loop."
                )
