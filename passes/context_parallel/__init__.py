"""Split the sequence over the ranks of a `cp` group, through the whole model.

Before:  x = embedding(ids);            y = attention(q, k, v);                           loss = mean(nll(y))
After:   x = embedding(ids[:, mine]);   y = attention(q, all_gather(k), all_gather(v));   loss = all_reduce(sum) / count
or                                      y = resplit(attention(resplit(q), resplit(k), resplit(v)))    by heads

Inputs stay whole, so labels are shifted and positions counted as in one process. A rank has one run of positions from
the front and one from the back, which balances causal attention. An op that mixes positions gets them all.
"""

from dataclasses import replace

from autopar.ir import ops
from autopar.ir.program import Program
from autopar.passes.attention.finding import find_attentions
from autopar.passes.context import Context
from autopar.passes.context_parallel.losses import with_summed_losses
from autopar.passes.context_parallel.methods import BY_HEADS, choose_method, pick_method
from autopar.passes.context_parallel.sequence import lay_out
from autopar.passes.context_parallel.writing import SequenceGraph
from autopar.passes.declaration import compiler_pass
from autopar.passes.spmd.draws import refuse_own_generators
from autopar.passes.tensor_parallel.key_heads import repeat_key_heads


def _form(program: Program, context: Context) -> str:
    return pick_method(program, context) if program.mesh.size("cp") > 1 else ""


@compiler_pass(after="tensor_parallel", is_local=True, form=_form)
def context_parallel(program: Program, context: Context) -> Program:
    ranks = program.mesh.size("cp")
    if ranks == 1 or not program.is_traced:
        return program
    refuse_own_generators(program, "cp")
    if not program.trains and not any(find_attentions(program)):
        context.record("sequence", "whole, since this call shows no attention")  # Torch's encoder fuses whole layers.
        return program
    by_heads = choose_method(program, context) == BY_HEADS
    program = with_summed_losses(repeat_key_heads(program, ranks) if by_heads else program)
    program = replace(program, graph=SequenceGraph(program, lay_out(program, by_heads, context.costs)).build())
    starts = [node for node in program.nodes if node.target in ops.STARTS and ops.axis_of(node) == "cp"]
    kinds = [ops.name_of(each).removeprefix("start_") for each in starts]
    context.record("collectives", ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds)))
    return program
