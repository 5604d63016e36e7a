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
    reads = [(each, source) for node, each in stages.items() for source in node.all_input_nodes]
    reads += [(each, term) for terms in assignment.terms.values() for each in terms for term in terms[each]]
    # A value that skips stages is relayed by them, so that a rank talks to its neighbours only.
    farthest: dict[fx.Node, int] = {}
    for reader, source in reads:
        for root in flow.roots[source] if source in flow.floating else (source,):
            pick = max if facts(root).phase == "forward" else min
            farthest[root] = pick(reader, farthest.get(root, stages[root]))
    wanted = {node for node, each in stages.items() if each == stage}
    pending = [source for reader, source in reads if reader == stage]
    while pending:
        if (node := pending.pop()) in flow.floating and node not in wanted:
            wanted.add(node)
            pending += node.all_input_nodes

    builder = Builder()
    phase: Phase
    for phase, step in (("forward", 1), ("backward", -1)):  # type: ignore[assignment]
        nodes = program.phase(phase)
        routes = {node: range(stages[node], farthest[node], step) for node in nodes if node in farthest}
        for node in (each for each in nodes if each.op == "placeholder"):
            if node in wanted:
                builder.copy(node)
            elif phase == "backward":
                # Only the last stage is given tangents, but each has a backward for the results that have one.
                builder.clone(node, value=None)
        for node in (each for each in routes if stage - step in routes[each]):
            known = replace(facts(node), origin=None, draw=None)
            builder.copies[node] = builder.call(ops.receive, (node.name,), known, name=node.name)
        for node in nodes:
            if node in wanted and node.op != "placeholder":
                builder.copy(node)
            elif terms := assignment.terms.get(node, {}).get(stage):
                _write_gradient(builder, node, terms)
        for node in (each for each in routes if stage in routes[each]):
            known = replace(facts(node), value=None, origin=None, draw=None)
            builder.call(ops.send, (builder.copies[node], node.name), known)
    return builder.finish()


def _write_gradient(builder: Builder, sink: fx.Node, terms: list[fx.Node]) -> None:
    total = builder.copies[terms[0]]
    for term in map(builder.copies.__getitem__, terms[1:]):
        known = replace(facts(term), feeds=facts(total).feeds | facts(term).feeds, origin=None, draw=None)
        total = builder.call(torch.ops.aten.add.Tensor, (total, term), known, name=f"{sink.name}_sum")
    builder.clone(sink, lambda _: total, feeds=facts(total).feeds)
