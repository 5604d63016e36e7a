"""The best trades of time for memory within one section of forward, by minimum cut.

Backward needs certain values. Each is either kept, which costs its bytes, or computed again from its inputs, which
costs its time and makes those needed in turn. For a given price of a byte, the cheapest choice is a minimum cut.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

import networkx as nx
from torch import fx

from autopar.cost_models.costs import CostModel
from autopar.ir import ops
from autopar.ir.collectives import collective
from autopar.ir.facts import facts, tensor_types
from autopar.ir.program import Program

_MOST_OPTIONS = 24


@dataclass(frozen=True)
class Vertex:
    inputs: tuple[int, ...]
    nbytes: int | None
    """None for what cannot be kept apart from its inputs: a view, or a tuple."""
    nanoseconds: int | None
    """None for what cannot be computed again."""
    is_needed: bool


@dataclass(frozen=True)
class Option:
    recomputed: frozenset[int]
    kept_bytes: int
    nanoseconds: int


class Problem:
    """One section as numbers. Repeated blocks give equal ones, and are solved once."""

    def __init__(
        self, program: Program, nodes: Sequence[fx.Node], costs: CostModel, may_repeat: Callable[[fx.Node], bool]
    ) -> None:
        inside = set(nodes)
        outside = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside)
        self.nodes = [*outside, *nodes]
        index = {node: position for position, node in enumerate(self.nodes)}
        # What later sections read is never computed again, so that each section can be decided alone.
        read_later = (
            node
            for node in nodes
            if any(
                facts(each).phase == "forward" and each not in inside and each.target is not ops.write_back
                for each in node.users
            )
        )
        pinned = set(map(ops.storage_of, read_later))

        def vertex(node: fx.Node) -> Vertex:
            if node not in inside:
                is_free = ops.view_base(node).op == "placeholder"
                return Vertex((), 0 if is_free else _nbytes(ops.storage_of(node), costs), None, False)
            is_needed = any(facts(each).phase == "backward" for each in node.users)
            inputs = tuple(index[each] for each in node.all_input_nodes)
            if ops.storage_of(node) is not node:
                return Vertex(inputs, None, 0, is_needed)
            is_whole = isinstance(facts(node).value, tuple) or node.target in ops.STARTS
            repeats = node not in pinned and may_repeat(node) and _is_repeatable(node)
            nanoseconds = round(1e9 * _seconds(program, node, costs)) if repeats else None
            return Vertex(inputs if repeats else (), None if is_whole else _nbytes(node, costs), nanoseconds, is_needed)

        self.vertices = tuple(map(vertex, self.nodes))

    def named(self, option: Option) -> set[str]:
        return {self.nodes[each].name for each in option.recomputed}

    def everything(self) -> Option:
        """Keep only the section's inputs, and what cannot be computed again."""
        possible: set[int] = set()
        for index, vertex in enumerate(self.vertices):
            if vertex.nanoseconds is not None and all(
                each in possible or self._is_keepable(each) for each in vertex.inputs
            ):
                possible.add(index)
        return _option(self.vertices, possible)

    def _is_keepable(self, index: int) -> bool:
        return self.vertices[index].nbytes is not None

    def leanest(self) -> Option:
        return _cut(self.vertices, 1 + sum(each.nanoseconds or 0 for each in self.vertices), 1)

    def frontier(self) -> tuple[Option, ...]:
        """From keeping everything to the leanest, each step costing more time per byte than the one before."""
        return _frontier(self.vertices, self.leanest())


def _nbytes(node: fx.Node, costs: CostModel) -> int:
    return sum(costs.sizes(each.nbytes) for each in tensor_types(facts(node).value))


def _is_repeatable(node: fx.Node) -> bool:
    if node.target in ops.STARTS and ops.axis_of(node) == "ep":
        return False  # The other ranks have other batches, and may choose otherwise.
    if ops.is_random(node):
        return ops.argument(node, "generator") is None
    # A library's own op may draw random numbers without saying so.
    return not ops.has_effect(node) and getattr(node.target, "namespace", "aten") in ("aten", "prims", "autopar")


def _seconds(program: Program, node: fx.Node, costs: CostModel) -> float:
    if node.target not in ops.STARTS:
        return costs.node_seconds(node)
    is_repeated_anyway = any(
        each.target is node.target and facts(each).phase == "backward" for each in ops.operand(node).users
    )
    return 0.0 if is_repeated_anyway else costs.collective_seconds(collective(program, node, program.rank), program)


def _option(vertices: Sequence[Vertex], allowed: Collection[int]) -> Option:
    """Compute again those of `allowed` that turn out to be needed."""
    needed = {index for index, vertex in enumerate(vertices) if vertex.is_needed}
    for index in reversed(range(len(vertices))):
        if index in needed and index in allowed:
            needed.update(vertices[index].inputs)
    recomputed = frozenset(each for each in needed if each in allowed)
    kept = sum(vertices[each].nbytes or 0 for each in needed - recomputed)
    return Option(recomputed, kept, sum(vertices[each].nanoseconds or 0 for each in recomputed))


@lru_cache(maxsize=512)
def _cut(vertices: tuple[Vertex, ...], per_byte: int, per_nanosecond: int) -> Option:
    """Vertex i is the edge 2i -> 2i+1: cutting it keeps the value, and being past the cut means computing it again."""
    network = nx.DiGraph()
    network.add_nodes_from((source := -1, sink := -2))
    for index, vertex in enumerate(vertices):
        keep = {} if vertex.nbytes is None else {"capacity": vertex.nbytes * per_byte}
        repeat = {} if vertex.nanoseconds is None else {"capacity": vertex.nanoseconds * per_nanosecond}
        network.add_edge(2 * index, 2 * index + 1, **keep)
        network.add_edge(source, 2 * index, **repeat)
        network.add_edges_from((2 * each + 1, 2 * index) for each in vertex.inputs)
        if vertex.is_needed:
            network.add_edge(2 * index + 1, sink)
    _, (_, beyond) = nx.minimum_cut(network, source, sink)
    return _option(vertices, {index for index in range(len(vertices)) if 2 * index in beyond})


@lru_cache(maxsize=64)
def _frontier(vertices: tuple[Vertex, ...], leanest: Option) -> tuple[Option, ...]:
    """Between two options, the price at which they cost the same finds a better one if there is any."""
    options = [
        _option(
            vertices, {index for index, each in enumerate(vertices) if each.nbytes is None and each.nanoseconds == 0}
        )
    ]
    gaps = [(options[0], leanest)] if leanest.kept_bytes < options[0].kept_bytes else []
    options += [leanest] if gaps else []
    while gaps and len(options) < _MOST_OPTIONS:
        rich, lean = gaps.pop(0)
        between = _cut(vertices, lean.nanoseconds - rich.nanoseconds, rich.kept_bytes - lean.kept_bytes)
        if lean.kept_bytes < between.kept_bytes < rich.kept_bytes:
            options.append(between)
            gaps += [(rich, between), (between, lean)]
    return tuple(sorted(options, key=lambda each: -each.kept_bytes))
