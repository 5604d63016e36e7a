"""The micro-batches of one `train_step`, each with its weight in the batch's loss."""

import inspect
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx

from autopar.capture.call import Call, split_example
from autopar.capture.nesting import Leaf, Leaves, Nesting, flatten, unflatten
from autopar.capture.traced import Trace
from autopar.capture.value_guards import Choices
from autopar.compiler.engine import Engine
from autopar.errors import AutoparError
from autopar.samples.axes import Axis
from autopar.samples.batch_loss import BatchLoss
from autopar.samples.cut import (
    BatchCut,
    cut_arguments,
    cut_tensor,
    find_cut,
    has_one_sample,
    loss_result,
    piece_ranges,
    tensors_in,
)
from autopar.samples.reading import Obstacle
from autopar.samples.values import Values
from autopar.samples.weighting import InexactError, Match, Weight
from autopar.torch_private import pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_REMEMBERED_CUTS = 64
NO_LOSS = "Put the labels in the batch, or pass loss_fn(output, micro_batch) that returns the mean loss."


@dataclass
class Piece:
    batch: Any
    """As `loss_fn` gets it."""
    arguments: Arguments
    weight: Weight = 1.0
    """Its share of the samples, until `find` has seen its trace."""
    find: Callable[[Call], tuple[Trace, Weight]] | None = None
    """Its trace and its weight, unless it is the whole batch."""

    @property
    def choose(self) -> Callable[[Call], Trace] | None:
        return self._choose if self.find else None

    def _choose(self, call: Call) -> Trace:
        assert self.find
        trace, self.weight = self.find(call)
        return trace

    def weighted(self, loss: torch.Tensor) -> torch.Tensor:
        """A piece without labels has a mean of NaN, and adds nothing."""
        if isinstance(self.weight, torch.Tensor):
            return loss.masked_fill(self.weight == 0, 0.0) * self.weight.to(loss.dtype)
        return loss * self.weight if self.weight else loss.nan_to_num() * 0.0


@dataclass(frozen=True)
class _Known:
    """What has been worked out for one trace of a whole batch."""

    cut: BatchCut
    matches: dict[fx.Graph, Match] = field(default_factory=dict)


class Cutter:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._known: dict[Hashable, _Known] = {}
        self._counting_dim = 0
        self._has_warned = False

    def pieces(self, batch: Any, has_loss_fn: bool) -> list[Piece]:
        engine, count = self.engine, self.engine.resolution.strategy.micro_batches
        is_batch = isinstance(batch, torch.Tensor | tuple | list) or hasattr(batch, "keys")
        if not is_batch or not next((len(each) for each in tensors_in(batch) if each.ndim), 0):
            raise AutoparError(
                "train_step needs a batch with at least one sample: a tensor, a tuple of arguments or a dict."
            )
        arguments = accepted_arguments(engine.model.forward, batch) if has_loss_fn else split_example(batch)
        if count == 1 or has_one_sample(arguments):
            return [Piece(batch, arguments)]
        if isinstance(found := engine.graph_for(*arguments), str):
            return self._without_graph(batch, arguments, count if has_loss_fn else 1)
        call, trace = found[0], found[1] or engine.traces.make(found[0])
        known = self._analysed(call, trace, has_loss_fn)
        cut, tensors = known.cut, tensors_in(arguments)
        is_one_sequence = tensors[cut.counter[0]].shape[1:2] == (1,)
        if is_one_sequence and (cut.reading.conflicts or (self._counting_dim == 1 and not cut.is_exact)):
            return [Piece(batch, arguments)]
        values, samples = self._values(call, trace), cut.samples(call)
        _refuse_wrong_cut(cut, values, samples)
        self._counting_dim = cut.counter[1]
        self._warn_once(cut)
        loss = None if has_loss_fn else BatchLoss(cut.reading, values, known.matches)
        axes = {id(each): cut.axes.get(index) for index, each in enumerate(tensors)}
        return [
            Piece(
                _cut_batch(batch, axes, cut.counter[1], samples, each) if has_loss_fn else None,
                cut_arguments(arguments, cut.axes, samples, each),
                len(each) / samples,
                partial(self._find, trace.value_guards.choices, loss, len(each) / samples),
            )
            for each in piece_ranges(samples, count)
        ]

    def _without_graph(self, batch: Any, arguments: Arguments, count: int) -> list[Piece]:
        """Nothing shows where the samples are, so the batch is cut only if all signs point to dimension 0."""
        samples, *others = {len(each) for each in tensors_in(batch) if each.ndim}
        is_sequence_first = any(getattr(each, "batch_first", True) is False for each in self.engine.model.modules())
        lists = pytree.tree_leaves(arguments, lambda each: isinstance(each, list))
        if count == 1 or others or is_sequence_first or any(isinstance(each, list) for each in lists):
            return [Piece(batch, arguments)]
        axes = {index: Axis(0) for index, each in enumerate(tensors_in(arguments)) if each.ndim}
        return [
            Piece(
                _cut_batch(batch, {}, 0, samples, each),
                cut_arguments(arguments, axes, samples, each),
                len(each) / samples,
            )
            for each in piece_ranges(samples, count)
        ]

    def _values(self, call: Call, trace: Trace) -> Values:
        return Values(trace.program, trace.variables(call), trace.constants, self.engine.world.device)

    def _find(self, choices: Choices, loss: BatchLoss | None, share: float, call: Call) -> tuple[Trace, Weight]:
        trace = self.engine.traces.of(call, choices)
        if loss is None:
            return trace, share
        weighted = loss.weigh(share, self._values(call, trace))
        if weighted.program is not trace.program:
            trace = replace(trace, program=weighted.program, constants=[*trace.constants, *weighted.inputs])
        return trace, weighted.weight

    def _analysed(self, call: Call, trace: Trace, has_loss_fn: bool) -> _Known:
        """A cut holds for all calls of a trace in which the same sizes are equal, unless a sample has several rows."""
        shapes = call.shapes
        sizes = [size for shape in shapes for size in shape]
        keys = [(trace.program.graph, has_loss_fn, each) for each in (tuple(map(sizes.index, sizes)), shapes)]
        for key in keys:
            if key in self._known:
                return self._known[key]
        loss = None if has_loss_fn else loss_result(trace)
        if loss is None and not has_loss_fn:
            raise AutoparError(f"The model's output holds no single scalar loss. {NO_LOSS}")
        if len(self._known) >= _REMEMBERED_CUTS:
            self._known.clear()
        known = _Known(find_cut(trace, call, loss))
        is_general = not known.cut.reading.conflicts and all(each.run == 1 for each in known.cut.axes.values())
        self._known[keys[0] if is_general else keys[1]] = known
        return known

    def _warn_once(self, cut: BatchCut) -> None:
        if cut.reading.interactions and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"With micro_batches={self.engine.resolution.strategy.micro_batches}, {cut.reading.interactions[0]}. "
                "It sees one micro-batch at a time, so training differs from that on the whole batch.",
                stacklevel=6,
            )


def _refuse_wrong_cut(cut: BatchCut, values: Values, samples: int) -> None:
    if cut.reading.conflicts:
        name = values.program.placeholders("tensor")[cut.counter[0]].name
        raise AutoparError(
            f"train_step cannot cut this batch. If dimension 0 of {name} counts its {samples} samples, then "
            f"{cut.reading.conflicts[0]}, and no other dimension serves. Pass what differs between the samples in "
            "tensors with one row each, or use micro_batches=1."
        )
    for mask, _ in cut.reading.even_masks:
        counts = values(mask).reshape(samples, -1).sum(1)
        if (counts != counts[0]).any():
            raise InexactError(Obstacle(mask, "marks more places for rows of another input in some samples"))


def _cut_batch(batch: Any, axes: dict[int, Axis | None], dim: int, samples: int, piece: range) -> Any:
    """`axes` has the model's arguments, by id. What only `loss_fn` reads is cut wherever its length says so."""
    leaves = Leaves()

    def axis(tensor: torch.Tensor) -> Axis | None:
        fitting = (Axis(each) for each in (dim, 0) if tensor.shape[each : each + 1] == (samples,))
        return axes.get(id(tensor), next(fitting, None))

    def list_of_samples(value: Any) -> Nesting | None:
        is_list = isinstance(value, list) or type(value) is tuple or (isinstance(value, np.ndarray) and value.ndim)
        if value is batch or not is_list or len(value) != samples:
            return None
        are_views = bool(tensors := tensors_in(value)) and all(map(axis, tensors))
        return None if are_views else Leaf(leaves.add(value))

    nesting = flatten(batch, leaves, list_of_samples)
    parts = [
        cut_tensor(each, axis(each), samples, piece)
        if isinstance(each, torch.Tensor)
        else each[piece.start : piece.stop]
        for each in leaves.values
    ]
    return unflatten(nesting, parts)


def accepted_arguments(forward: Callable[..., Any], batch: Any) -> Arguments:
    """The arguments for which `forward` has a parameter. The rest, such as labels, are for `loss_fn` alone."""
    args, kwargs = split_example(batch)
    parameters = inspect.signature(forward).parameters
    kinds = [each.kind for each in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        args = args[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    return args, kwargs
