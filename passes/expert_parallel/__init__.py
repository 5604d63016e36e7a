"""Split the experts over the ranks of an `ep` group, and send each row to the rank that has its expert.

Before:  h = silu(grouped_product(x, w1, offsets));  y = grouped_product(h, w2, offsets)
After:   r = route(all_gather(offsets));  x = all_to_all(x, r);  ...on this rank's experts...;  all_to_all(y, r)

The rows are sorted by expert already, so the offsets say how many go to each rank. None is dropped.
"""

from dataclasses import replace

from autopar.errors import StrategyError
from autopar.ir import ops
from autopar.ir.facts import shape
from autopar.ir.program import Program
from autopar.kernels.experts import GROUPED_PRODUCT
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.passes.expert_parallel.exchanges import ExpertGraph
from autopar.passes.expert_parallel.order import with_exchanges_hidden
from autopar.passes.expert_parallel.regions import ExpertRules, expert_weights, lay_out


@compiler_pass(after="tiled_attention", settles={"experts": "model"}, is_local=True)
def expert_parallel(program: Program, context: Context) -> Program:
    ranks = program.mesh.size("ep")
    if ranks == 1:
        return program
    rules = ExpertRules(program)
    experts = context.settled.experts or expert_weights(program, rules)
    counts = {shape(ops.operand(each, 2))[0] for each in program.calls(GROUPED_PRODUCT)}
    if not experts:
        raise StrategyError(
            f"ep={ranks} found no experts: the model has no grouped product with a matrix per expert, as transformers' "
            "mixtures have by default. Use ep=1."
        )
    if any(each % ranks for each in counts):
        dp, most = program.mesh.size("batch"), min(counts)
        fitting = (n for n in range(1, most + 1) if dp % n == 0 and not any(each % n for each in counts))
        raise StrategyError(
            f"ep={ranks} does not divide the {' and '.join(map(str, sorted(counts)))} experts. With dp={dp}, use "
            f"ep={', '.join(map(str, fitting))}."
        )
    local = ExpertGraph(program, lay_out(program, rules, experts, context.costs))
    parameters = tuple(
        replace(each, shape=(each.shape[0] // ranks, *each.shape[1:])) if index in experts else each
        for index, each in enumerate(program.parameters)
    )
    graph = with_exchanges_hidden(local.build())
    exchanges = len(graph.find_nodes(op="call_function", target=ops.start_all_to_all))
    context.record("experts", f"{len(experts)} tensors split {ranks} ways, with {exchanges} all-to-alls")
    return replace(program, graph=graph, parameters=parameters, experts=experts)
