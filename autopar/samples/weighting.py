"""How much of the batch's loss each term of a piece's loss is.

The batch and a piece may have different traces, such as for a piece of one sample. Their ops are matched by where
the model's code has them.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import sympy
import torch
from torch import fx

from autopar.errors import AutoparError
from autopar.ir import ops
from autopar.ir.facts import facts, tensor_types
from autopar.ir.program import Program
from autopar.samples.reading import Obstacle, Reading, averaged_size, counts_labels, is_mean
from autopar.samples.values import Values, size_definitions

Weight = float | torch.Tensor
_ARITHMETIC = ("full", "full_like", "new_full", "scalar_tensor", "fill", "masked_fill")


class InexactError(AutoparError):
    """The pieces' losses cannot be made to add up to the batch's."""

    def __init__(self, cause: Obstacle | str) -> None:
        super().__init__(
            f"train_step cannot weight micro-batches so that they equal the whole batch: {cause}. Use micro_batches=1, "
            "or pass a loss_fn, which is averaged over the pieces by their samples."
        )
        self.cause = cause


def divisor(term: fx.Node, values: Values) -> Weight:
    """What a term divides its sum by, up to a factor that is the same for any batch."""
    if not counts_labels(term):
        return values(averaged_size(term)) if is_mean(term) else 1
    labels, class_weights = values(term.args[1]), values(ops.argument(term, "weight"))
    counted = labels != values(ops.argument(term, "ignore_index"))
    if class_weights is None:
        return counted.sum(dtype=torch.float64)
    return (class_weights[labels * counted] * counted).sum(dtype=torch.float64)


class Match:
    """The ops of a piece's trace that stand for those of the batch's."""

    def __init__(self, reading: Reading, batch: Values, piece: Values) -> None:
        self.reading = reading
        self.rescaled: dict[tuple[fx.Node, ...], Program] = {}
        """The piece's program, by the terms that have been given factors."""
        own, others = _by_place(batch.program), _by_place(piece.program)
        self.twins = {
            node: twin
            for place, nodes in own.items()
            if len(others.get(place, ())) == len(nodes)
            for node, twin in zip(nodes, others[place], strict=True)
        }
        for node in (*reading.terms, *reading.totals, *reading.scalings):
            is_total = node in reading.totals
            if node not in self.twins or (is_total and facts(node).value != facts(self.twins[node]).value):
                raise InexactError(Obstacle(node, "is part of the batch's loss, but a piece takes another path"))
        _require_same_path(batch.program, piece.program)
        self._may_differ = [
            node
            for node in (*reading.size_free, *reading.scalings)
            if node in self.twins and _may_differ(_numbers(node, batch), _numbers(self.twins[node], piece))
        ]

    def scales(self, batch: Values, piece: Values) -> dict[fx.Node, float]:
        """Per term, what makes up for numbers such as `len(x)`, which the piece has its own of."""
        ratios: dict[fx.Node, float] = {}
        for node in self._may_differ:
            ours, theirs = list(map(batch, _numbers(node, batch))), list(map(piece, _numbers(self.twins[node], piece)))
            if ours == theirs:
                continue
            if node in self.reading.size_free or node not in self.reading.scalings:
                raise InexactError(Obstacle(node, "computes with the size of the batch"))
            if not theirs[0] or not ours[0]:
                raise InexactError(Obstacle(node, "scales by a Python number, not a tensor, that is 0 for a piece"))
            ratios[node] = theirs[0] / ours[0] if ops.name_of(node) == "div" else ours[0] / theirs[0]
        scales = {}
        for term, ways in self.reading.terms.items():
            first, *others = (math.prod(ratios.get(node, 1.0) for node in way) for way in ways)
            if not all(math.isclose(first, each) for each in others):
                raise InexactError(Obstacle(term, "enters the loss both with and without the size of the batch"))
            scales[term] = first
        return scales


def trained_values(program: Program) -> set[fx.Node]:
    """The values of forward that may have a gradient."""
    with_gradient = {ops.literal(each) for each in program.calls(ops.input_gradient)}
    found = {node for index, node in program.placeholders("parameter").items() if program.parameters[index].trainable}
    found |= {node for index, node in program.placeholders("tensor").items() if index in with_gradient}
    for node in program.phase("forward"):
        is_float = any(
            each.dtype.is_floating_point or each.dtype.is_complex for each in tensor_types(facts(node).value)
        )
        if is_float and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _require_same_path(batch: Program, piece: Program) -> None:
    """Against a test such as `len(x) >= 4`. A piece may rightly skip what a mask selects nothing for."""
    if batch.graph is piece.graph or size_definitions(batch):
        return
    ours, theirs = _steps(batch), _steps(piece)
    for step, node in (ours | theirs).items():
        if step not in ours or step not in theirs:
            raise InexactError(Obstacle(node, "runs for only some sizes of a batch"))


def _steps(program: Program) -> dict[Hashable, fx.Node]:
    """The lines and the activations that gradients pass through. Torch's choice of views and products goes by size."""
    trained, steps = trained_values(program), dict[Hashable, fx.Node]()
    for node in program.phase("forward"):
        name = ops.name_of(node)
        if node in trained and node.op != "placeholder" and not ops.is_view(node) and name not in ("clone", "getitem"):
            is_activation = torch.Tag.pointwise in getattr(node.target, "tags", ()) and name not in ("add", "mul")
            steps[facts(node).module, facts(node).source, is_activation and name] = node
    return steps


def _by_place(program: Program) -> dict[Hashable, list[fx.Node]]:
    places: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in program.phase("forward"):
        if node.op != "placeholder":
            places[facts(node).module, facts(node).source, node.target].append(node)
    return places


def _numbers(node: fx.Node, values: Values) -> list[Any]:
    """The Python numbers that an op computes with, also those that the model has wrapped in a tensor."""
    if ops.name_of(node) == "clone":
        constant = values.constant(ops.operand(node))
        return [] if constant is None or constant.numel() != 1 else [constant.item()]
    if ops.name_of(node) not in _ARITHMETIC and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return []
    return [each for each in node.args if isinstance(each, int | float | sympy.Expr)]


def _may_differ(ours: list[Any], theirs: list[Any]) -> bool:
    return repr(ours) != repr(theirs) or any(isinstance(each, sympy.Expr) for each in ours)
