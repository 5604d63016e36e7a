"""Choose how attention gets the other ranks' positions."""

import math

from torch import fx

from autopar.cost_models.costs import CostModel
from autopar.ir import ops
from autopar.ir.collectives import Collective
from autopar.ir.facts import facts
from autopar.ir.listing import format_seconds
from autopar.ir.op_table import is_attention
from autopar.ir.program import Program
from autopar.passes.attention.blocks import can_run_in_blocks
from autopar.passes.attention.finding import is_backward
from autopar.passes.context import Context

BY_HEADS, GATHERED = "all-to-all over heads", "gather keys and values"


def splits_by_query(fused: fx.Node) -> bool:
    """A stock kernel aligns a causal mask to the first query, which a rank may not have."""
    return ops.name_of(fused).startswith("tiled") or can_run_in_blocks(fused) or not ops.argument(fused, "is_causal")


def _seconds(program: Program, costs: CostModel) -> dict[str, float]:
    """Of each method's collectives, and of the attention that it cannot divide."""
    ranks, seconds = program.mesh.size("cp"), dict.fromkeys((BY_HEADS, GATHERED), 0.0)

    def each(kind: str, nbytes: int) -> float:
        return costs.collective_seconds(Collective(kind, "cp", costs.sizes(nbytes)), program)  # type: ignore[arg-type]

    for node in filter(is_attention, program.nodes):
        query, key = (facts(ops.argument(node, name)).value for name in ("query", "key"))
        heads, key_heads = query.shape[1], key.shape[1]
        if heads % ranks:
            seconds[BY_HEADS] = math.inf
        repeats = math.lcm(key_heads, ranks) // key_heads
        nbytes = (costs.sizes(query.nbytes) // ranks, costs.sizes(key.nbytes) * repeats // ranks)
        seconds[BY_HEADS] += sum(2 * each("all_to_all", part) for part in nbytes)
        seconds[GATHERED] += 2 * each("all_gather", key.nbytes) + 2 * is_backward(node) * each(
            "reduce_scatter", key.nbytes
        )
        seconds[GATHERED] += 0.0 if splits_by_query(node) else costs.node_seconds(node) * (1 - 1 / ranks)
    return seconds


def pick_method(program: Program, context: Context) -> str:
    seconds = _seconds(program, context.costs)
    return min(seconds, key=seconds.__getitem__)


def choose_method(program: Program, context: Context) -> str:
    method, seconds = pick_method(program, context), _seconds(program, context.costs)
    if any(seconds.values()):
        weighed = (f"{name} {format_seconds(cost)}" for name, cost in seconds.items() if cost < math.inf)
        context.record("attention", method, ", ".join(weighed))
    return method
