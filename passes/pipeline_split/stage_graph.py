"""Write one stage's graph: its own nodes, the floating ones that they need, and its messages."""

from dataclasses import replace

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Phase, facts
from autopar.ir.program import Builder
from autopar.passes.pipeline_split.assignment import Assignment


def stage_graph(assignment: Assignment, stage: int) -> fx.Graph:
    program, flow, stages = assignment.program, assignment.flow, assignment.stages
    wanted = {node for node, each in stages.items() if each == stage}
    pending = [source for reader, source in assignment.reads if reader == stage]
    while pending:
        if (node := pending.pop()) in flow.floating and node not in wanted:
            wanted.add(node)
            pending += node.all_input_nodes

    builder = Builder()
    phase: Phase
    for phase, step in (("forward", 1), ("backward", -1)):  # type: ignore[assignment]
        nodes = program.phase(phase)
        routes = {node: assignment.routes[node] for node in nodes if node in assignment.routes}
        for node in (each for each in nodes if each.op == "placeholder"):
            if node in wanted:
                builder.copy(node)
            elif phase == "backward":
                # Only the last stage is given tangents, but each has a backward for the results that have one.
                builder.clone(node, value=None)
        for node in (each for each in routes if stage - step in routes[each]):
            known = replace(facts(node), origin=None, draw=None)
            builder.copies[node] = builder.call(ops.receive, (node.name,), known, {"axis": "pp"}, node.name)
        for node in nodes:
            if node in wanted and node.op != "placeholder":
                builder.copy(node)
            elif terms := assignment.terms.get(node, {}).get(stage):
                _write_gradient(builder, node, terms)
        for node in (each for each in routes if stage in routes[each]):
            known = replace(facts(node), value=None, origin=None, draw=None)
            builder.call(ops.send, (builder.copies[node], node.name), known, {"axis": "pp"})
    return builder.finish()


def _write_gradient(builder: Builder, sink: fx.Node, terms: list[fx.Node]) -> None:
    total = builder.copies[terms[0]]
    for term in map(builder.copies.__getitem__, terms[1:]):
        known = replace(facts(term), feeds=facts(total).feeds | facts(term).feeds, origin=None, draw=None)
        total = builder.call(torch.ops.aten.add.Tensor, (total, term), known, name=f"{sink.name}_sum")
    builder.clone(sink, lambda _: total, feeds=facts(total).feeds)
