"""The FLOPs that a model needs, as MFU counts them: nothing recomputed, and nothing for keys that a mask hides."""

from torch import fx

from autopar.cost_models.sizes import Sizes
from autopar.ir import op_table, ops
from autopar.ir.facts import facts, is_tensor, shape
from autopar.ir.program import Program
from autopar.ir.specialise import specialise
from autopar.ir.work import attention_flops
from autopar.passes.attention.blocks import formula_of, is_square
from autopar.passes.attention.finding import bias_of, learned_nodes


def flops_by_module(trace: Program) -> dict[str, float]:
    """Of the products of one forward and backward, before any pass."""
    program, sizes = specialise(trace, trace.expected_results), Sizes(trace.hints)
    unfused = _unfused_shares(program, sizes)
    flops: dict[str, float] = {}
    for node in filter(op_table.is_heavy, program.nodes):
        module = facts(node).module
        if op_table.is_attention(node):
            own = sizes(attention_flops(node, redoes_scores=False)) * _visible_share(program, bias_of(node), sizes)
        else:
            own = sizes(op_table.flops(node)) * (unfused.get(module, 1.0) if ops.name_of(node) == "bmm" else 1.0)
        flops[module] = flops.get(module, 0.0) + own
    return flops


def _visible_share(program: Program, bias: fx.Node | None, sizes: Sizes) -> float:
    if bias is None or program.example is None or not is_square(bias):
        return 1.0
    formula = formula_of(bias)
    found = program.example.visible_keys(formula.text, formula.leaves, shape(bias)[-2:])
    return min(1.0, found[0] / sizes(shape(bias)[-1])) if found else 1.0


def _unfused_shares(program: Program, sizes: Sizes) -> dict[str, float]:
    """Per module that adds a mask to its own scores."""
    learned, shares = learned_nodes(program), {}
    for node in program.phase("forward"):
        if ops.name_of(node) == "add" and is_tensor(bias := node.args[1]) and len(shape(bias)) == 4:
            assert isinstance(bias, fx.Node)
            if bias not in learned and node in learned:
                shares[facts(node).module] = _visible_share(program, bias, sizes)
    return shares
