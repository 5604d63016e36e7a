"""Turn functional records into a program's graph: sizes become sympy expressions and each node gets its layout."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
import torch
from torch import fx

from autopar.capture.tape import Record, map_arguments
from autopar.ir import ops
from autopar.ir.facts import Facts, Layout, Origin, TensorType, facts
from autopar.ir.program import Builder

aten = torch.ops.aten
_IDENTITIES = (aten.detach.default, aten.alias.default)


def build_graph(
    records: list[Record], names: Mapping[Origin, str], simplify: Callable[[sympy.Expr], sympy.Expr]
) -> fx.Graph:
    builder = Builder()
    nodes: dict[Record, fx.Node] = {}
    draws: dict[int, int] = {}
    # By the generator's state, a number that counts only random ops, so that it is the same with and without grad.
    drawn: dict[int, fx.Node] = {}

    @cache
    def size(expression: sympy.Expr) -> Any:
        simple = simplify(expression)
        return int(simple) if simple.is_Integer else simple

    def convert(value: Any) -> Any:
        if isinstance(value, Record):
            return nodes[value]
        if isinstance(value, TensorType):
            return TensorType(map_arguments(convert, value.shape), value.dtype)
        return size(value.node.expr) if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value

    for record in sorted(records, key=lambda each: (each.facts.phase != "forward", each.target is not None)):
        known = replace(record.facts, value=map_arguments(convert, record.facts.value))
        if known.origin is not None:
            nodes[record] = builder.placeholder(names.get(known.origin, "constant"), known)
        elif record.target in _IDENTITIES and known.feeds <= facts(nodes[record.args[0]]).feeds:
            nodes[record] = nodes[record.args[0]]
        elif record.target is operator.getitem and facts(whole := nodes[record.args[0]]).phase != known.phase:
            # Backward reuses a random op of forward. It keeps the results that it needs, and not their tuple.
            nodes[record] = next(each for each in whole.users if ops.literal(each) == record.args[1])
        else:
            args, kwargs = map_arguments(convert, (record.args, record.kwargs))
            node = nodes[record] = builder.call(record.target, args, known, kwargs)
            inputs = [facts(each) for each in node.all_input_nodes]
            feeds = known.feeds.union(*(each.feeds for each in inputs))
            draw = draws.setdefault(record.draw or 0, len(draws) + 1) if ops.is_random(node) else None
            node.meta["facts"] = known.laid_out("dp", _layout(node, inputs), feeds=feeds, draw=draw)
            if draw and _repeats(node, drawn.setdefault(draw, node)):
                nodes[record] = drawn[draw]
    for sink in builder.graph.find_nodes(op="call_function", target=ops.gradient):
        source = ops.operand(sink)
        source.meta["facts"] = facts(source).laid_out("dp", "partial") if source.op != "placeholder" else facts(source)
    _drop_unused_reads(builder.finish())
    return builder.finish()


def _repeats(node: fx.Node, first: fx.Node) -> bool:
    """Whether a checkpointed block's backward runs a random op exactly as its forward did.

    A reentrant checkpoint's forward has no grad, so its attention kernels leave out what their backward reads.
    """

    def call(each: fx.Node) -> Any:
        return each.target, fx.map_arg((each.args, each.kwargs), lambda source: facts(source).value)

    return (facts(first).phase, facts(node).phase) == ("forward", "backward") and call(node) == call(first)


def _drop_unused_reads(graph: fx.Graph) -> None:
    """A number that only Python looked at need not be read again, which would make the host wait for the device."""
    if not any(ops.reveals_sizes(node.target) for node in graph.nodes):
        return
    used: set[sympy.Basic] = set()
    for node in reversed(graph.nodes):
        defined = {symbol for symbol, _ in ops.defined_sizes(node)}
        if defined and not node.users and used.isdisjoint(defined):
            graph.erase_node(node)
        else:
            fx.node.map_aggregate((node.args, node.kwargs), lambda each: used.update(getattr(each, "free_symbols", ())))


def _layout(node: fx.Node, inputs: list[Facts]) -> Layout:
    return "split" if any(each.layout("dp") != "replicated" for each in inputs) or ops.is_random(node) else "replicated"
