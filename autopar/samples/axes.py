"""Follow the samples from an input through a forward, with the flow of data and against it.

Going against it finds the other inputs that have samples, wherever they have them, and shows a wrong guess: that
would reach a weight, or a dimension that an op treats as time.
"""

import math
import operator
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import sympy
from torch import fx

from autopar.ir import op_table, ops
from autopar.ir.factors import ROWS, Factors, Rule
from autopar.ir.facts import TensorType, facts, is_tensor
from autopar.ir.index_factors import counts_groups

Port: TypeAlias = tuple[fx.Node, int]
"""A tensor: a node, and which of its results."""
Relation: TypeAlias = Literal["none", "apart", "reduces", "across", "pairs", "conflict"]
"""What an op does with the samples. `across` keeps their dimension, and `pairs` makes a table of all against all."""

_UNKNOWN_SIZE = 1009
"""Stands for a size that depends on data. A prime, so that no reshape divides it by chance."""


@dataclass(frozen=True)
class Axis:
    """Along `dim`, each sample has `run` positions in a row. After the last sample, the first may come again."""

    dim: int
    run: int = 1
    """0 where the data decides which sample a position is of."""


def port(node: fx.Node) -> Port:
    return (ops.operand(node), ops.literal(node)) if node.target is operator.getitem else (node, 0)


class Wiring:
    """The rules of some nodes at one call's sizes, which all guesses share."""

    def __init__(self, nodes: Sequence[fx.Node], sizes: Mapping[sympy.Symbol, int]) -> None:
        self._symbols = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        self._numbers: dict[Any, int] = {}
        self.rules: dict[fx.Node, Rule] = {}
        self.inputs: dict[fx.Node, list[tuple[Port, Factors]]] = {}
        self.outputs: dict[fx.Node, list[tuple[Port, Factors]]] = {}
        self.neighbours: dict[Port, list[fx.Node]] = defaultdict(list)
        for node in nodes:
            if not hasattr(node.target, "tags") or counts_groups(node):
                continue
            is_reshape = ops.is_reshape(node)
            rule = self.rules[node] = (
                Rule([(node.args[0], ())], [()]) if is_reshape else op_table.entry(node).factors(node)
            )
            self.inputs[node] = [(port(each), factors) for each, factors in rule.inputs if is_tensor(each)]
            self.outputs[node] = [((node, i), each) for i, each in enumerate(rule.outputs) if each is not None]
            for each, _ in self.inputs[node] + self.outputs[node]:
                self.neighbours[each].append(node)

    def number(self, size: Any) -> int:
        if isinstance(size, int):
            return size
        if size not in self._numbers:
            values = {each: self._symbols.get(each, sympy.Integer(_UNKNOWN_SIZE)) for each in size.free_symbols}
            self._numbers[size] = int(size.xreplace(values))
        return self._numbers[size]

    def shape(self, tensor: Port) -> list[int]:
        value = facts(tensor[0]).value
        return list(map(self.number, (value if isinstance(value, TensorType) else value[tensor[1]]).shape))


class Axes:
    """One guess at where the samples are."""

    def __init__(self, wiring: Wiring, samples: int, found: Mapping[Port, Axis] | None = None) -> None:
        self.wiring, self.samples, self._found = wiring, samples, dict(found or {})

    def of(self, node: fx.Node) -> Axis | None:
        return self._found.get(port(node))

    def with_samples_in(self, seeds: Mapping[fx.Node, Axis]) -> "Axes":
        more = Axes(self.wiring, self.samples, self._found | {port(node): axis for node, axis in seeds.items()})
        pending = deque(map(port, seeds))
        while pending:
            for node in self.wiring.neighbours.get(pending.popleft(), ()):
                for tensor, axis in more._implied(node):
                    if tensor not in more._found:
                        more._found[tensor] = axis
                        pending.append(tensor)
        return more

    def _implied(self, node: fx.Node) -> list[tuple[Port, Axis]]:
        tensors = self._inputs(node) + self.wiring.outputs[node]
        if ops.is_reshape(node):
            (left, _), (right, _) = tensors
            moved = ((target, self._reshaped(source, target)) for source, target in ((left, right), (right, left)))
            return [(target, axis) for target, axis in moved if axis]
        runs = {factor: run for factor, run in self._active(tensors) if factor is not None}
        if not runs.keys().isdisjoint(self.wiring.rules[node].selected):
            runs[ROWS] = 0
        return [
            (tensor, Axis(list(factors).index(factor), run))
            for factor, run in runs.items()
            for tensor, factors in tensors
            if factor in list(factors)
        ]

    def _inputs(self, node: fx.Node) -> list[tuple[Port, Factors]]:
        """What `repeat` gives to each sample in full has no samples itself."""
        if ops.name_of(node) == "repeat" and (axis := self.of(node)) and not self.of(ops.operand(node)):
            sizes = self.wiring.shape(port(node))
            if axis.run % (sizes[axis.dim] // self.wiring.number(ops.literal(node, 1)[axis.dim])) == 0:
                return []
        return self.wiring.inputs[node]

    def _active(self, tensors: Collection[tuple[Port, Factors]]) -> list[tuple[Hashable | None, int]]:
        axes = ((self._found.get(tensor), factors) for tensor, factors in tensors)
        return [(factors[axis.dim], axis.run) for axis, factors in axes if axis]

    def _reshaped(self, source: Port, target: Port) -> Axis | None:
        """None also where the reshape spreads the samples over several dimensions."""
        if (axis := self._found.get(source)) is None:
            return None
        before, after = self.wiring.shape(source), self.wiring.shape(target)
        stride = math.prod(before[axis.dim + 1 :]) * (axis.run or 1)
        extent = stride * (self.samples if axis.run else before[axis.dim])
        for dim, size in enumerate(after):
            step = math.prod(after[dim + 1 :])
            if step and extent and stride % step == 0 and (step * size) % extent == 0:
                return Axis(dim, stride // step if axis.run else 0)
        return None

    def relation(self, node: fx.Node) -> Relation:
        if (rule := self.wiring.rules.get(node)) is None:
            return "none"
        inputs, outputs = self._inputs(node), self.wiring.outputs[node]
        if ops.is_reshape(node):
            (source, _), (target, _) = *inputs, *outputs
            if source not in self._found and target not in self._found:
                return "none"
            return "apart" if target in self._found and self._reshaped(source, target) == self.of(node) else "conflict"
        active = set(self._active(inputs + outputs))
        factors = {factor for factor, _ in active}
        if not factors:
            return "none"
        if rule.is_guess:
            return "across" if any(tensor in self._found for tensor, _ in outputs) else "reduces"
        if not factors.isdisjoint(rule.selected):
            factors.discard(ROWS)
            active.discard((ROWS, 0))
        if None in factors or len(active) > len(factors) or not self._keeps_runs_whole(node):
            return "conflict"
        if len(factors) > 1:
            # Samples that meet along two dimensions of one operand are really something else, such as time.
            return "conflict" if any(len(factors.intersection(own)) > 1 for _, own in inputs) else "pairs"
        (factor,) = factors
        if any(factor in list(own) and tensor not in self._found for tensor, own in inputs + outputs):
            return "conflict"
        if factor in rule.across:
            return "across"
        return "apart" if any(tensor in self._found for tensor, _ in outputs) else "reduces"

    def strays_into(self, node: fx.Node) -> bool:
        """Whether samples reach the op through an argument for which its rule has no place."""
        if node not in self.wiring.rules:
            return False
        listed = {tensor for tensor, _ in self.wiring.inputs[node]}
        return any(port(each) in self._found and port(each) not in listed for each in node.all_input_nodes)

    def _keeps_runs_whole(self, node: fx.Node) -> bool:
        """A slice or a concatenation along the samples must handle all of them at a time."""
        name = ops.name_of(node)
        for tensor, _ in self.wiring.inputs[node] + self.wiring.outputs[node]:
            if (axis := self._found.get(tensor)) is None:
                continue
            sizes, period = self.wiring.shape(tensor), self.samples * axis.run
            if period and sizes[axis.dim] % period:
                return False
            if ("slice" in name or "split" in name) and ops.argument(node, "dim") % len(sizes) == axis.dim:
                start = self.wiring.number(ops.argument(node, "start") or 0)
                if not period or start % period or ops.argument(node, "step", 1) != 1:
                    return False
        return True
