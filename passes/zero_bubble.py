"""Put the weights' gradients after a pause in a stage's backward, so that the timetable can fill idle time with them.

Before:  dw2 = mm(t(dy), h);  dh = mm(dy, w2);  dw1 = mm(t(dh), x);  dx = mm(dh, w1);  send(dx)
After:   dh = mm(dy, w2);  dx = mm(dh, w1);  send(dx);  pause();  dw2 = mm(t(dy), h);  dw1 = mm(t(dh), x)
"""

from dataclasses import replace

from autopar.cost_models.weight_gradients import postponable
from autopar.ir import ops
from autopar.ir.facts import Facts, facts
from autopar.ir.listing import format_seconds
from autopar.ir.program import Builder, Program
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass


@compiler_pass(after="offload", needs=("schedule",))
def zero_bubble(program: Program, context: Context) -> Program:
    # Where one block stands for several, the cost model counts on their order, and works out the parts itself.
    if context.costs.timetable.kind != "zero_bubble" or not program.is_traced or program.repeats:
        return program
    if not (later := postponable(program)):
        return program
    builder, backward = Builder(), program.phase("backward")
    for node in (*program.phase("forward"), *(each for each in backward if each not in later)):
        builder.copy(node)
    builder.call(ops.pause, (), Facts(None, "backward"))
    for node in program.nodes:
        if node in later or facts(node).phase in ("finish", "update"):
            builder.copy(node)
    put_off, whole = (format_seconds(sum(map(context.costs.node_seconds, each))) for each in (later, backward))
    context.record("put off", f"{put_off} of a backward of {whole}")
    return replace(program, graph=builder.graph)
