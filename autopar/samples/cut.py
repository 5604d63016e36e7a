"""Find where the arguments of a traced call have their samples, and cut them into micro-batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import fx, nn

from autopar.capture.call import Call
from autopar.capture.nesting import Container, Leaves, Nesting, flatten, leaves_in, unflatten
from autopar.capture.traced import Trace
from autopar.ir import ops
from autopar.ir.facts import TensorType, facts
from autopar.ir.op_table import is_attention
from autopar.samples.axes import Axes, Axis
from autopar.samples.reading import Forward, Obstacle, Reading, read
from autopar.samples.values import Values


@dataclass(frozen=True)
class BatchCut:
    counter: tuple[int, int]
    """The argument and the dimension that count the samples."""
    axes: Mapping[int, Axis]
    """By position among the call's tensors. The others go whole to each piece."""
    reading: Reading

    @property
    def is_exact(self) -> bool:
        return not self.reading.conflicts and not self.reading.interactions

    def samples(self, call: Call) -> int:
        return call.tensors[self.counter[0]].shape[self.counter[1]]


def own_loss(output: Any) -> torch.Tensor | None:
    """The output's `loss`, or its only scalar."""
    candidates: list[Any]
    if isinstance(output, Mapping):
        candidates = [output.get("loss")]
    elif hasattr(output, "loss"):
        candidates = [output.loss]
    else:
        candidates = list(output) if isinstance(output, tuple | list) else [output]
    scalars = [each for each in candidates if isinstance(each, torch.Tensor) and each.ndim == 0]
    return scalars[0] if len(scalars) == 1 else None


def loss_result(trace: Trace) -> int | None:
    """Which of the trace's results `own_loss` picks."""
    values = {ops.literal(each): each.args[0] for each in trace.program.calls(ops.result)}
    types = [facts(node).value if isinstance(node := values[i], fx.Node) else None for i in range(len(values))]
    results = [torch.empty([1] * len(each.shape)) if isinstance(each, TensorType) else 0 for each in types]
    loss = own_loss(trace.output(results))
    return next((index for index, each in enumerate(results) if each is loss), None)


def find_cut(trace: Trace, call: Call, loss: int | None) -> BatchCut:
    """The best of the plausible cuts. `loss` is the result to train on; without it, any may count.

    Dimension 0 of the first tensor is taken to count the samples, unless another choice is exact and this one is not.
    """
    search = _Search(trace, call, loss)
    first = search.cut(next(search.counters(), (0, 0)))
    if first.is_exact:
        return first
    best = first
    for counter in search.counters():
        if counter == first.counter:
            continue
        other = search.cut(counter)
        cuts_first = first.counter[0] in other.axes
        if other.is_exact and other.reading.reaches_results and (cuts_first or first.reading.conflicts):
            if loss is not None or counter[1] == 0 or _mixes_a_sequence(first.reading, call):
                return other
            # A `loss_fn` may shift or pool along a dimension that the model treats position by position.
            doubt = (*first.reading.conflicts, *first.reading.interactions)[0]
            return replace(first, reading=replace(first.reading, conflicts=[doubt]))
        if best.reading.conflicts and not other.reading.conflicts and cuts_first and counter[1] == 0:
            best = other
    return best


def _mixes_a_sequence(reading: Reading, call: Call) -> bool:
    """Whether what works along the dimension that was tried is attention, a convolution or a recurrent layer."""
    nodes = [each.node for each in (*reading.conflicts, *reading.interactions)]
    is_recurrent = any(isinstance(each, nn.RNNBase) and not each.batch_first for each in call.model.modules())
    return is_recurrent or any(
        is_attention(each) or ops.name_of(each) in ("bmm", "baddbmm", "convolution") for each in nodes
    )


class _Search:
    def __init__(self, trace: Trace, call: Call, loss: int | None) -> None:
        program, self._call, self._has_loss = trace.program, call, loss is not None
        returned, values = set(leaves_in(trace.returned)), Values(program, trace.variables(call), trace.constants)
        results = [loss] if loss is not None else sorted(returned & set(program.placeholders("tangent")))
        self._forward = Forward(program, results, trace.stored, values.sizes)
        self._shapes = call.shapes
        self._nodes = [program.placeholders("tensor")[index] for index in range(len(call.tensors))]

    def counters(self) -> Iterator[tuple[int, int]]:
        needed = set(self._forward.nodes)
        order = sorted(range(len(self._nodes)), key=lambda index: self._nodes[index] not in needed)
        for dim in (0, 1):
            yield from ((index, dim) for index in order if self._shapes[index][dim : dim + 1] > (1,))

    def cut(self, counter: tuple[int, int]) -> BatchCut:
        """Any other argument of the same length is cut too, unless the graph shows that it is shared."""
        index, dim = counter
        samples = self._shapes[index][dim]
        axes = Axes(self._forward.wiring, samples).with_samples_in({self._nodes[index]: Axis(dim)})
        reading = read(self._forward, axes, self._has_loss)
        for node, shape in zip(self._nodes, self._shapes, strict=True):
            for other in dict.fromkeys((dim, 0)):
                if axes.of(node) or shape[other : other + 1] != (samples,):
                    continue
                more = axes.with_samples_in({node: Axis(other)})
                found = read(self._forward, more, self._has_loss) if node.users else reading
                # What a `loss_fn` makes of a table of samples against samples is unknown, so there both sides are cut.
                was_exact = self._has_loss and not reading.conflicts and not reading.interactions
                if len(found.conflicts) <= len(reading.conflicts) and not (was_exact and found.interactions):
                    axes, reading = more, found
        found_axes = {position: axis for position, node in enumerate(self._nodes) if (axis := axes.of(node))}
        cut = BatchCut(counter, found_axes, reading)
        return cut if cut.is_exact and self._has_loss else self._without_lists_of_samples(cut)

    def _without_lists_of_samples(self, cut: BatchCut) -> BatchCut:
        """A list whose tensors are each one sample must not be taken for several views of the batch."""
        uncut = {shape[0] for index, shape in enumerate(self._shapes) if shape and index not in cut.axes}
        for entries in _lists_in(self._call.arguments):
            are_cut = [index in cut.axes for index in entries]
            if cut.counter[0] in entries and (not all(are_cut) or len(entries) in uncut):
                obstacle = Obstacle(self._nodes[entries[0]], "seems to be one sample in a list of them")
                return replace(cut, reading=replace(cut.reading, conflicts=[obstacle]))
        return cut


def _lists_in(nesting: Nesting) -> Iterator[list[int]]:
    """Of each list of several tensors, or of several containers, the first tensor of each entry."""
    if not isinstance(nesting, Container):
        return
    firsts = [index for child in nesting.children if (index := next(leaves_in(child), None)) is not None]
    if nesting.tree is not None and nesting.tree.type is list and len(firsts) > 1:
        yield firsts
    for child in nesting.children:
        yield from _lists_in(child)


def piece_ranges(samples: int, count: int) -> list[range]:
    """The samples of each micro-batch that has any. As with `tensor_split`, the first ones get what is left over."""
    count = min(count, samples)
    starts = [index * (samples // count) + min(index, samples % count) for index in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]


def cut_tensor(tensor: torch.Tensor, axis: Axis | None, samples: int, piece: range) -> torch.Tensor:
    if axis is None:
        return tensor
    if tensor.shape[axis.dim] == samples * axis.run:
        return tensor.narrow(axis.dim, piece.start * axis.run, len(piece) * axis.run)
    runs = tensor.unflatten(axis.dim, (-1, samples, axis.run))
    return runs.narrow(axis.dim + 1, piece.start, len(piece)).flatten(axis.dim, axis.dim + 2)


def cut_arguments(arguments: Any, axes: Mapping[int, Axis], samples: int, piece: range) -> Any:
    leaves = Leaves()
    nesting = flatten(arguments, leaves, lambda value: None)
    return unflatten(nesting, [cut_tensor(each, axes.get(i), samples, piece) for i, each in enumerate(leaves.values)])


def tensors_in(value: Any) -> Sequence[torch.Tensor]:
    leaves = Leaves()
    flatten(value, leaves, lambda each: None)
    return leaves.values


def has_one_sample(arguments: Any) -> bool:
    return next((len(each) for each in tensors_in(arguments) if each.ndim), 1) <= 1
