"""On a CPU, never make a boolean attention mask whole, and skip the keys that it hides from a whole tile of queries.

Before:  m = and(le(keys, queries), eq(document(queries), document(keys)));  y = attention(q, k, v, where(m, 0, -inf))
After:   s = key_spans(formula, operands);                                   y = tiled_attention(q, k, v, s, ...)

The formula is the graph of the mask, back to the values that are not yet of its size. It is evaluated a tile at a time,
so one program serves any pattern: padding, packed documents, a window.
"""

import math
from dataclasses import replace

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import TensorType, facts, shape
from autopar.ir.listing import format_bytes
from autopar.ir.program import Builder, Program
from autopar.ir.work import TILE_ROWS
from autopar.kernels import attention as kernels
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.torch_private import FloorDiv

aten = torch.ops.aten
_TILED = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: (kernels.FORWARD, 3),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (kernels.BACKWARD, 6),
}
"""Each with the number of arguments that stay."""
_LOGICAL = {"bitwise_and", "bitwise_or", "bitwise_not", "logical_and", "logical_or", "logical_not", "abs"}
_LOGICAL |= {"eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul"}
_FEWEST_TILES = 3
"""With fewer, little can be skipped and the mask is small."""


def _form(program: Program, context: Context) -> tuple[str, ...]:
    return tuple(node.name for node in _attentions(program, context))


@compiler_pass(after="sequence_parallel", is_local=True, form=_form)
def tiled_attention(program: Program, context: Context) -> Program:
    if not (chosen := _attentions(program, context)):
        return program
    builder, made = Builder(), {}
    for node in program.nodes:
        if node not in chosen:
            builder.copy(node)
            continue
        mask, (target, count) = chosen[node], _TILED[node.target]  # type: ignore[index]
        batch, _, queries, _ = shape(ops.argument(node, "query"))
        sizes = (batch, queries, shape(ops.argument(node, "key"))[2])
        if (mask, sizes) not in made:
            leaves: list[fx.Node] = []
            formula, operands = _formula(mask, leaves), [builder.copies[each] for each in leaves]
            tiles = FloorDiv(queries + TILE_ROWS - 1, TILE_ROWS)
            value = TensorType((batch, int(tiles) if tiles.is_Integer else tiles, 3), torch.int64)
            known = replace(facts(mask), value=value, origin=None, phase=facts(node).phase).laid_out("dp", "split")
            spans = builder.call(kernels.SPANS, (formula, operands, list(sizes)), known)
            made[mask, sizes] = (spans, formula, operands)
        kept = (builder.copies[ops.operand(node, position)] for position in range(count))
        builder.copies[node] = builder.call(
            target, (*kept, *made[mask, sizes], ops.argument(node, "scale")), facts(node)
        )
    whole = {ops.argument(node, "attn_mask") for node in chosen}
    saved = format_bytes(sum(context.costs.sizes(facts(each).value.nbytes) for each in whole))
    context.record("attention in tiles", f"{len(chosen)} ops, {TILE_ROWS} queries at a time, for {saved} of masks")
    return replace(program, graph=builder.finish())


def _attentions(program: Program, context: Context) -> dict[fx.Node, fx.Node]:
    """Those to tile, each with its boolean mask."""
    found = {}
    for node in (each for target in _TILED for each in program.calls(target)):
        is_long = context.costs.sizes(shape(ops.argument(node, "query"))[2]) >= _FEWEST_TILES * TILE_ROWS
        is_plain = not ops.argument(node, "dropout_p") and not ops.argument(node, "is_causal")
        if is_long and is_plain and (mask := _boolean(ops.argument(node, "attn_mask"))):
            found[node] = mask
    return found


def _boolean(bias: fx.Node | None) -> fx.Node | None:
    """The mask that torch has turned into this bias of zeros and minus infinities."""
    while bias is not None and ops.name_of(bias) == "expand":
        bias = ops.operand(bias)
    if bias is None or bias.target is not aten.where.self:
        return None
    sides = [ops.operand(bias, position) for position in (1, 2)]
    numbers = [each.args[0] for each in sides if each.target is aten.scalar_tensor.default]
    return ops.operand(bias) if numbers == [0, -math.inf] else None


def _formula(node: fx.Node, leaves: list[fx.Node]) -> str:
    is_square = len(shape(node)) > 1 and 1 not in shape(node)[-2:]
    if is_square and ops.name_of(node) == "expand":
        return _formula(ops.operand(node), leaves)
    is_simple = not node.kwargs and all(isinstance(each, fx.Node) or type(each) is int for each in node.args)
    if is_square and is_simple and ops.name_of(node) in _LOGICAL:
        words = [_formula(each, leaves) if isinstance(each, fx.Node) else str(each) for each in node.args]
        return " ".join((*words, f"{str(node.target).removeprefix('aten.')}/{len(words)}"))
    if node not in leaves:
        leaves.append(node)
    return f"${leaves.index(node)}"
