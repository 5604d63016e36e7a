"""Split weights, and the work that uses them, over the tensor-parallel ranks.

Before:  h = gelu(mm(x, w1)); y = mm(h, w2)
After:   h = gelu(mm(x, w1[:, mine])); y = all_reduce(mm(h, w2[mine, :]))

Only the weights' splits are chosen, once. Everything else, backward included, follows from them by the rules, and an
op without a rule gets its inputs gathered. So every trace is right, and a good choice makes it cheap.
"""

from dataclasses import replace

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Layout
from autopar.ir.program import Program
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.passes.spmd.draws import refuse_own_generators
from autopar.passes.spmd.local_graph import LocalGraph
from autopar.passes.spmd.propagation import propagate, upstream
from autopar.passes.spmd.rules import Rules, Sharding
from autopar.passes.tensor_parallel.classes import choose_splits, gathered_pieces
from autopar.passes.tensor_parallel.key_heads import repeat_key_heads


@compiler_pass(after="skip_padding", settles={"splits": "model"}, is_local=True)
def tensor_parallel(program: Program, context: Context) -> Program:
    if program.mesh.size("tp") == 1:
        return program
    refuse_own_generators(program, "tp")
    program = repeat_key_heads(program, program.mesh.size("tp"))
    splits = context.settled.splits or choose_splits(program, context)
    rules, weights = Rules(program), program.placeholders("parameter")
    given: dict[fx.Node, Sharding] = {
        weights[i]: Sharding({}, (each.split,)) for i, each in splits.items() if not each.stored_only
    }
    for sink in program.calls(ops.gradient):
        if wanted := splits.get(ops.literal(sink)):
            given[sink] = Sharding({ops.operand(sink): wanted.split}, ("replicated",))
            # No input of an embedding's backward is split, so it learns its sharding from the gradient that it makes.
            shardings = {} if wanted.stored_only else upstream(rules, ops.operand(sink), wanted.split)
            given |= {
                node: sharding
                for node, sharding in shardings.items()
                if ops.name_of(node) == "embedding_dense_backward" and sharding.inputs
            }
    early: dict[fx.Node, Layout] = dict.fromkeys(gathered_pieces(program, splits), "replicated")
    local = LocalGraph(program, propagate(program, "tp", rules, context.costs, given, converted=early), "tp")
    local.stored_split = {weights[index]: each.split for index, each in splits.items() if each.stored_only}
    parameters = tuple(
        each.local(splits[index].split if index in splits else None, *local.place)
        for index, each in enumerate(program.parameters)
    )
    return replace(program, graph=local.build(), parameters=parameters, splits=splits)
