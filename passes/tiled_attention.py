"""Never make an attention mask whole, and skip the keys that it hides from a whole block of queries.

Before:  m = and(le(keys, queries), eq(document(queries), document(keys)));  y = attention(q, k, v, where(m, 0, -inf))
After:   b = mask_blocks(formula, operands);                                 y = tiled_attention(q, k, v, b, ...)

The blocks are found when the graph runs, so one program serves any pattern: padding, packed documents, a window.
"""

import operator
from dataclasses import replace

from torch import fx

from autopar.cost_models import compute
from autopar.cost_models.costs import CostModel
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.listing import format_seconds
from autopar.ir.op_table import is_attention
from autopar.ir.program import Builder, Program
from autopar.ir.work import tile_rows
from autopar.passes.attention.blocks import BlockWriter, Formula, attention_sizes, can_run_in_blocks, formula_of
from autopar.passes.attention.finding import bias_of
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass

_LAUNCHES = 30
"""About how many ops one call of a kernel brings with it, and the search of one tile of the mask."""
_PASSES_OVER_MASK = 12


def _form(program: Program, context: Context) -> tuple[bool, ...]:
    return tuple(operator.gt(*_seconds(nodes, context.costs)) for nodes in _by_mask(program).values())


@compiler_pass(after="sequence_parallel", is_local=True, form=_form)
def tiled_attention(program: Program, context: Context) -> Program:
    chosen: dict[fx.Node, Formula] = {}
    for formula, nodes in _by_mask(program).items():
        whole, in_blocks = _seconds(nodes, context.costs)
        if whole > in_blocks:
            chosen |= dict.fromkeys(nodes, formula)
            weighed = f"with the whole mask {format_seconds(whole)}, in blocks {format_seconds(in_blocks)}"
            context.record("attention in blocks", f"{len(nodes)} ops", weighed)
    if not chosen:
        return program
    builder = Builder()
    writer, copies = BlockWriter(builder), builder.copies
    for node in program.nodes:
        if formula := chosen.get(node):  # type: ignore[assignment]
            copies[node] = writer.write(
                node, copies.__getitem__, formula.text, [copies[each] for each in formula.leaves]
            )
        elif node.target is not operator.getitem or node.args[0] not in chosen:
            builder.copy(node)
        elif result := writer.result(node, copies[ops.operand(node)]):
            copies[node] = result
    return replace(program, graph=builder.finish())


def _by_mask(program: Program) -> dict[Formula, list[fx.Node]]:
    """A backward goes with the op that made its log-sum-exp, whose form it must have."""
    found: dict[Formula, list[fx.Node]] = {}
    for node in filter(is_attention, program.nodes):
        if can_run_in_blocks(node) and not ops.argument(node, "is_causal") and (bias := bias_of(node)):
            found.setdefault(formula_of(bias), []).append(node)
    return {
        formula: nodes
        for formula, nodes in found.items()
        if all(ops.operand(sums) in nodes for each in nodes if (sums := ops.argument(each, "logsumexp")))
    }


def _seconds(nodes: list[fx.Node], costs: CostModel) -> tuple[float, float]:
    """With the whole mask, and in blocks. The pattern is not known yet, and is taken to hide half of the keys."""
    device, is_cpu = costs.cluster.device, ops.name_of(nodes[0]).endswith("for_cpu")
    samples, queries, keys = map(costs.sizes, attention_sizes(nodes[0]))
    tiles = -(-samples * queries // tile_rows(is_cpu))
    calls = len(nodes) * (max(samples, tiles) if is_cpu else 1)
    search = compute.seconds(compute.Work(0, _PASSES_OVER_MASK * samples * queries * keys), device, costs.sizes)
    attending = sum(map(costs.node_seconds, nodes))
    biases = {bias for each in nodes if (bias := bias_of(each)) and facts(bias).phase == "forward"}
    whole = attending + sum(map(costs.node_seconds, biases))
    return whole, attending / 2 + search + (calls + tiles) * _LAUNCHES * device.op_seconds
