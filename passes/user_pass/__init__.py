"""Run a user's function on the program, as an ordinary `torch.fx.GraphModule`.

The function gets a copy, so one that fails leaves nothing half edited. What it returns is read back node by node:
afterwards every node has facts again, and the same results, gradients and updates leave the graph with the same types.
"""

import traceback
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.errors import AutoparError
from autopar.ir import ops
from autopar.ir.program import Builder, Program
from autopar.passes.context import Context
from autopar.passes.user_pass.definition import FactsView, Pass
from autopar.passes.user_pass.read_back import IllFormed, ReadBack


def run_user_pass(user: Pass, program: Program, context: Context) -> Program:
    given = _graph_module(program)
    try:
        returned = user.run(given, FactsView(given.graph))
    except Exception as error:
        own = traceback.extract_tb(error.__traceback__)[1:]
        where = f" at {own[0].filename}:{own[0].lineno}" if own else ""
        raise AutoparError(f"The pass {user.name} failed{where}: {type(error).__name__}: {error}") from error
    if returned is not None and not isinstance(returned, fx.GraphModule):
        raise AutoparError(
            f"The pass {user.name} returned a {type(returned).__name__}. Return a GraphModule, or None after editing "
            "the given one in place."
        )
    reader = ReadBack(program, given if returned is None else returned)
    try:
        graph = reader.build()
    except IllFormed as error:
        raise AutoparError(f"The pass {user.name} left an ill-formed graph: {error}") from error
    before, after = ([node.name for node in each.nodes] for each in (program.graph, graph))
    added, removed, changed = len({*after} - {*before}), len({*before} - {*after}), len(reader.changed & {*after})
    context.record("nodes", f"{added} added, {removed} removed, {changed} changed")
    return replace(program, graph=graph) if changed or before != after else program


def _graph_module(program: Program) -> fx.GraphModule:
    builder = Builder()
    generators: dict[str, Any] = {}

    def attribute(value: Any) -> Any:
        if not isinstance(value, torch.Generator):
            return value
        generators[name := f"generator_{len(generators)}"] = value
        with builder.graph.inserting_before(copy):
            return builder.graph.get_attr(name)

    for node in program.nodes:
        copy = builder.copy(node)
        # FX writes arguments out as source code, which a generator has none of.
        copy.args, copy.kwargs = fx.node.map_aggregate((copy.args, copy.kwargs), attribute)  # type: ignore[misc]
    # Returning the effects keeps `eliminate_dead_code` from taking them.
    kept = (copy for node, copy in builder.copies.items() if not node.users and ops.has_effect(node))
    builder.graph.output(tuple(kept))
    return fx.GraphModule(generators, builder.graph, class_name="Program")
