"""Cut the graph into stages of about equal time, and keep one of them.

Before:   h = block0(embed(x)); loss = head(block1(h)); ...; dh = ...; gradient(...)
Stage 0:  h = block0(embed(x)); send(h); ...; dh = receive(); ...; gradient(block0's)
Stage 1:  h = receive(); loss = head(block1(h)); ...; gradient(block1's); send(dh)

Afterwards a stage reads only its own parameters, and all results leave from the last one.
"""

from dataclasses import replace

from autopar.cost_models.pipeline import message_seconds, pipeline_seconds
from autopar.errors import CaptureError, listed
from autopar.ir import ops
from autopar.ir.blocks import sections_of
from autopar.ir.facts import facts, tensor_types
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.pipeline import Cut
from autopar.ir.program import Builder, Program
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.passes.pipeline_split.assignment import Assignment
from autopar.passes.pipeline_split.cutting import choose_cut, follow_cut
from autopar.passes.pipeline_split.dataflow import Dataflow
from autopar.passes.pipeline_split.stage_graph import stage_graph
from autopar.passes.spmd.gradient_sums import coalesced
from autopar.strategy import timetable


@compiler_pass(after="expert_parallel", settles={"cut": "model"})
def pipeline_split(program: Program, context: Context) -> Program:
    if program.mesh.size("pp") == 1:
        return program
    if not program.is_traced:
        return _of_own_parameters(replace(program, cut=context.settled.cut))
    for node in program.calls(ops.input_gradient):
        raise CaptureError(
            f"{program.placeholders('tensor')[ops.literal(node)].name} requires grad, but in a pipeline only one rank "
            "would get its gradient. Move what computes it into the model, or detach it."
        )
    table, flow = timetable(context.strategy), Dataflow(program)
    cut = context.settled.cut or choose_cut(program, flow, table.stages, context.costs)
    assignment = follow_cut(program, flow, cut)
    if context.settled.cut is None:
        _record(assignment, cut, context)
    sections = enumerate(sections_of(program))
    blocks = {node.name: index for index, each in sections if each.is_block for node in each.nodes}
    return replace(program, graph=coalesced(stage_graph(assignment, program.stage)), cut=cut, blocks=blocks)


def _of_own_parameters(stand_in: Program) -> Program:
    builder = Builder()
    for node in stand_in.nodes:
        if node.target is not ops.gradient or stand_in.holds(ops.literal(node)):
            builder.copy(node)
    return replace(stand_in, graph=builder.finish())


def _sent_bytes(assignment: Assignment, context: Context) -> list[int]:
    """Per stage, in forward."""
    sent = [0] * assignment.count
    for node, route in assignment.routes.items():
        if facts(node).phase == "forward":
            for stage in route:
                sent[stage] += sum(context.costs.sizes(each.nbytes) for each in tensor_types(facts(node).value))
    return sent


def _record(assignment: Assignment, cut: Cut, context: Context) -> None:
    program, table = assignment.program, timetable(context.strategy)
    modules: list[list[str]] = [[] for _ in cut.seconds]
    for node, stage in assignment.stages.items():
        if facts(node).phase == "forward" and assignment.flow.weights(node):
            modules[stage].append(facts(node).module or "(the model)")
    lines = []
    for stage, (names, seconds) in enumerate(zip(modules, cut.seconds, strict=True)):
        nbytes = sum(each.nbytes for each, homes in zip(program.parameters, cut.homes, strict=True) if stage in homes)
        span = " .. ".join(dict.fromkeys((names[0], names[-1]))) if names else "no weights"
        lines.append(f"{stage}: {span}, {format_bytes(nbytes)}, {format_seconds(sum(seconds))}")
    heaviest = max(map(sum, cut.seconds)) * table.stages / (sum(map(sum, cut.seconds)) or 1)
    context.record("stages", f"{table.stages}, the heaviest {heaviest:.2f} x the mean", *lines)
    if shared := [each.name for each, homes in zip(program.parameters, cut.homes, strict=True) if len(homes) > 1]:
        context.record("on several stages", listed(shared))
    forward, backward = zip(*cut.seconds, strict=True)
    messages = [message_seconds(each, program.mesh, context.costs.cluster) for each in _sent_bytes(assignment, context)]
    priced = []
    for kind in dict.fromkeys((table.kind, "gpipe", "1f1b" if table.virtual_stages == 1 else table.kind)):
        other = replace(table, kind=kind)
        total = pipeline_seconds(other, forward, backward, messages)
        idle = 1 - table.micro_batches * (sum(forward) + sum(backward)) / (table.ranks * total)
        priced.append(f"{kind}: {format_seconds(total)}, {idle:.0%} idle, {other.in_flight(0)} forwards in flight")
    context.record("schedule", f"{table.kind} over {table.micro_batches} micro-batch(es)", "; ".join(priced))
