"""How an op runs once one of its tensors is split, or is a partial sum."""

import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from torch import fx

from autopar.ir import op_table, ops
from autopar.ir.factors import Rule
from autopar.ir.facts import Layout, facts, is_tensor, output_types, shape
from autopar.ir.program import Program
from autopar.ir.split import Split, quotient

Port: TypeAlias = fx.Node | int
"""One of a node's inputs, or the index of one of its results."""
CUTS = {"split", "split_with_sizes", "unsafe_split"}
REGROUPS = {*CUTS, "cat", "slice", "slice_backward"}


@dataclass(frozen=True)
class Sharding:
    """Propagation with which an op computes its share locally. Inputs that are not listed must be replicated."""

    inputs: Mapping[fx.Node, Layout]
    outputs: tuple[Layout, ...]


class Rules:
    by_index = frozenset({"embedding", "embedding_dense_backward", *ops.NLL_LOSSES, *ops.NLL_LOSS_BACKWARDS})
    """Ops that look rows up by number, so a rank's rows must be one run."""

    def __init__(self, program: Program) -> None:
        self._rules: dict[fx.Node, Rule | None] = {}
        self._tilings: dict[tuple[Any, ...], tuple[int, ...]] = {}
        """By (size, start, stop) of a slice: the parts into which it and its siblings cut that dimension."""
        siblings = defaultdict(list)
        for node in program.nodes:
            if ops.name_of(node) == "slice" and (bounds := slice_bounds(node)):
                siblings[node.args[0], ops.argument(node, "dim") % len(shape(node))].append(bounds)
        for group in siblings.values():
            edges = sorted({0, *(edge for bounds in group for edge in bounds)})
            self._tilings |= dict.fromkeys(group, tuple(stop - start for start, stop in pairwise(edges)))

    def knows(self, node: fx.Node) -> bool:
        return ops.is_reshape(node) or node.target is operator.getitem or self._rule(node) is not None

    def _rule(self, node: fx.Node) -> Rule | None:
        if node not in self._rules:
            self._rules[node] = op_table.split_rule(node)
        return self._rules[node]

    def sharding(self, node: fx.Node, port: Port, split: Split) -> Sharding | None:
        """How `node` runs with the tensor at `port` split so, if it can."""
        name = ops.name_of(node)
        if name in ops.RESHAPES:
            return _reshape(node, port, split)
        if name in REGROUPS and split.dim == ops.argument(node, "dim") % len(output_types(node)[0].shape):
            return self._regroup(node, port, split)
        known = self._rule(node)
        if known is None or (name in self.by_index and (split.outer != 1 or split.parts)):
            return None
        return _by_factor(node, known, port, split)

    def _regroup(self, node: fx.Node, port: Port, split: Split) -> Sharding | None:
        """Cutting or joining along the split dimension works if each piece is made of parts that have all the units."""
        name, dim = ops.name_of(node), split.dim
        pieces: Sequence[tuple[Port | None, Any]]  # With their sizes. None is one that a slice leaves out.
        whole: Port
        if name in CUTS:
            whole, pieces = ops.operand(node), list(enumerate(each.shape[dim] for each in output_types(node)))
        elif name == "cat":
            whole, pieces = 0, [(each, shape(each)[dim]) for each in ops.literal(node, 0)]
        elif bounds := slice_bounds(node):
            whole, sliced = (ops.operand(node), 0) if name == "slice" else (0, ops.operand(node))
            tiles = _parts(split, bounds[0]) if port == whole else self._tilings.get(bounds, ())
            spans = list(pairwise(accumulate(tiles, initial=0)))
            if bounds[1:] not in spans:
                return None
            pieces = [(sliced if (start, stop) == bounds[1:] else None, stop - start) for start, stop in spans]
        else:
            return None
        if not all(isinstance(each, int) for each in (split.outer, split.units, *(size for _, size in pieces))):
            return None
        if port == whole:
            parts = _parts(split, sum(size for _, size in pieces))
        else:
            parts = tuple(part for key, size in pieces for part in (_parts(split, size) if key == port else (size,)))
        edges, cuts = list(accumulate(parts, initial=0)), list(accumulate((size for _, size in pieces), initial=0))
        if any(part == 0 or part % split.units for part in parts) or not set(cuts) <= set(edges):
            return None
        layouts = {whole: _of_parts(split, parts)}
        for (key, size), (start, stop) in zip(pieces, pairwise(cuts), strict=True):
            own = _of_parts(split, parts[edges.index(start) : edges.index(stop)])
            if size == 0 or (key is not None and layouts.setdefault(key, own) != own):
                return None
        inputs: dict[fx.Node, Layout] = {key: value for key, value in layouts.items() if isinstance(key, fx.Node)}
        return Sharding(inputs, tuple(layouts[index] for index in range(len(output_types(node)))))


def _parts(split: Split, size: int) -> tuple[int, ...]:
    return split.parts or ((size // split.outer,) * split.outer if isinstance(split.outer, int) else ())


def _of_parts(like: Split, parts: tuple[int, ...]) -> Split:
    return like._replace(outer=len(parts), parts=()) if len(set(parts)) == 1 else like._replace(outer=1, parts=parts)


def slice_bounds(node: fx.Node) -> tuple[int, int, int] | None:
    """The size, start and stop of a `slice` or its backward, where they are plain numbers and the step is 1."""
    sizes = shape(node.args[0] if ops.name_of(node) == "slice" else node)
    size, start, stop, step = (
        sizes[ops.argument(node, "dim")],
        *(ops.argument(node, each) for each in ("start", "end", "step")),
    )
    if step != 1 or not all(isinstance(each, int | None) for each in (size, start, stop)):
        return None
    return (size, *slice(start, stop).indices(size)[:2])


def _by_factor(node: fx.Node, known: Rule, port: Port, split: Split) -> Sharding | None:
    listed = (
        known.outputs[port : port + 1] if isinstance(port, int) else [own for each, own in known.inputs if each is port]
    )
    if not listed or not listed[0] or (factor := listed[0][split.dim]) is None:
        return None
    if factor in list(known.regrouped) or (factor in list(known.across) and factor not in list(known.combined)):
        return None

    def placed(factors: Any, sizes: tuple[Any, ...]) -> Split | None:
        dim = list(factors).index(factor)
        return split._replace(dim=dim) if quotient(sizes[dim], split.outer * split.units) is not None else None

    inputs: dict[fx.Node, Any] = {}
    for source, factors in known.inputs:
        if isinstance(source, fx.Node):
            layout = placed(factors, shape(source)) if factor in list(factors) else "replicated"
            if layout is None or inputs.setdefault(source, layout) != layout:
                return None
    outputs: list[Any] = []
    for own, value in zip(known.outputs, output_types(node), strict=True):
        if own is None:
            outputs.append("replicated")
        elif factor in list(own):
            outputs.append(placed(own, value.shape))
        elif factor in list(known.combined):
            outputs.append("replicated")
        else:
            outputs.append("partial" if factor in list(known.summed) else None)
    if "partial" in outputs and known.addend is not None:
        inputs[known.addend] = "partial"
    return None if None in outputs else Sharding(inputs, tuple(outputs))


def _reshape(node: fx.Node, port: Port, split: Split) -> Sharding | None:
    source = ops.operand(node)
    if facts(source).value.dtype != facts(node).value.dtype:
        return None
    if isinstance(port, int):
        before = regrouped(split, shape(node), shape(source))
        return Sharding({source: before}, (split,)) if before else None
    after = regrouped(split, shape(source), shape(node))
    return Sharding({source: split}, (after,)) if after else None


@cache
def regrouped(split: Split, old: tuple[Any, ...], new: tuple[Any, ...]) -> Split | None:
    """A reshape keeps the number of blocks that come before the units. Cached, since every layer asks the same."""
    blocks = math.prod(old[: split.dim]) * split.outer
    for dim, size in enumerate(new):
        outer = quotient(blocks, math.prod(new[:dim]))
        extent = None if outer is None else quotient(size, outer)
        if extent is not None and extent != 1:
            fits = extent == sum(split.parts) if split.parts else quotient(extent, split.units) is not None
            return split._replace(dim=dim, outer=outer) if fits else None
    return None


def keeps_partial(node: fx.Node, partial: Sequence[fx.Node]) -> bool:
    """Whether the op, run on each rank's terms of the `partial` inputs, gives the terms of its result."""
    name, linear_in = ops.name_of(node), op_table.entry(node).linear_in
    if not is_tensor(node) or not facts(node).value.dtype.is_floating_point or node.kwargs.get("rounding_mode"):
        return False
    operands = ops.literal(node, 0) if name in ("cat", "stack") else node.args[:2]
    flags = [isinstance(each, fx.Node) and each in partial for each in operands]
    if linear_in == "all":
        # In a chain of additions a replicated term can be added on one rank, so that the terms after it still merge.
        in_chain = name == "add" and [ops.name_of(user) for user in node.users] == ["add"]
        return all(flags) or (in_chain and all(is_tensor(each) for each in operands))
    if linear_in == "either":
        return sum(flags) == 1
    before, after = facts(partial[0]).value.dtype, facts(node).value.dtype
    is_exact = before == after or (name != "view" and before.itemsize < after.itemsize)
    return linear_in == "first" and flags[0] and not any(flags[1:]) and is_exact


def needs_total(node: fx.Node, partial: fx.Node) -> bool:
    """Whether the op cannot take this input as a partial sum, whatever its other inputs are."""
    is_sum = op_table.entry(node).linear_in == "all"
    return not is_sum and not reads_shape_only(node) and not keeps_partial(node, [partial])


def reads_shape_only(node: fx.Node) -> bool:
    return ops.is_fill(node) and not ops.is_random(node)
