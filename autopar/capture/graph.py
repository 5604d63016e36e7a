"""Turn functional records into a program's graph: sizes become sympy expressions and each node gets its layout."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
import torch
from torch import fx

from autopar.capture.recorder import Record, map_arguments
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
    draws: dict[int, Record] = {}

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
        elif record.draw is not None and known.phase == "backward" and record.draw in draws:
            nodes[record] = nodes[draws[record.draw]]
        elif record.target in _IDENTITIES and known.feeds <= facts(nodes[record.args[0]]).feeds:
            nodes[record] = nodes[record.args[0]]
        else:
            args, kwargs = map_arguments(convert, (record.args, record.kwargs))
            node = nodes[record] = builder.call(record.target, args, known, kwargs)
            inputs = [facts(each) for each in node.all_input_nodes]
            feeds = known.feeds.union(*(each.feeds for each in inputs))
            draw = len(nodes) if ops.is_random(node) else None
            node.meta["facts"] = replace(known, feeds=feeds, dp=_layout(node, inputs), draw=draw)
            if record.draw is not None:
                draws[record.draw] = record
    for sink in builder.graph.find_nodes(op="call_function", target=ops.gradient):
        source = ops.operand(sink)
        source.meta["facts"] = replace(facts(source), dp="partial") if source.op != "placeholder" else facts(source)
    return builder.finish()


def _layout(node: fx.Node, inputs: list[Facts]) -> Layout:
    return "split" if any(each.dp != "replicated" for each in inputs) or ops.is_random(node) else "replicated"
