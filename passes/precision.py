"""Let a trace made under autocast read low-precision working copies of the weight matrices.

Before:  w: float32;  y = mm(x, t(to(w, bfloat16)))
After:   w: bfloat16; y = mm(x, t(w))

The runtime casts each matrix from its fp32 master when that changes, and it is the copy that travels. Vectors, such
as norm weights, stay fp32. Gradients are widened before they are summed.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import TensorType, facts
from autopar.ir.program import Builder, Program
from autopar.passes.context import Context
from autopar.strategy import compute_dtype

aten = torch.ops.aten


def precision(program: Program, context: Context) -> Program:
    low = compute_dtype(context.strategy)
    if low is None:
        return program
    parameters = tuple(
        replace(each, working_dtype=low) if len(each.shape) > 1 and each.dtype is torch.float32 else each
        for each in program.parameters
    )
    narrow = {node for index, node in program.placeholders("parameter").items() if parameters[index].working_dtype}
    builder = Builder()
    widened: dict[tuple[fx.Node, str], fx.Node] = {}

    def retyped(value: Any) -> Any:
        return replace(value, dtype=low) if isinstance(value, TensorType) else tuple(map(retyped, value))

    def as_traced(source: fx.Node, phase: Any) -> fx.Node:
        """What autocast left in fp32 gets the working copy widened, anew in backward so that it is not kept."""
        if source in narrow and (source, phase) not in widened:
            known = replace(facts(source), origin=None, phase=phase)
            args = (builder.copies[source],)
            widened[source, phase] = builder.call(
                aten._to_copy.default, args, known, {"dtype": torch.float32}, f"{source.name}_wide"
            )
        return widened[source, phase] if source in narrow else builder.copies[source]

    for node in program.nodes:
        known = facts(node)
        reads_narrow = bool(node.args) and isinstance(node.args[0], fx.Node) and node.args[0] in narrow
        if node in narrow or (reads_narrow and ops.is_view(node)):
            narrow.add(node)
            builder.copy(node, value=retyped(known.value))
        elif reads_narrow and node.target is aten._to_copy.default and known.value.dtype is low:
            builder.copies[node] = builder.copies[ops.operand(node)]
        elif reads_narrow and node.target is aten.embedding.default:
            rows = builder.clone(node, name=f"{node.name}_narrow", value=retyped(known.value))
            builder.copies[node] = builder.call(
                aten._to_copy.default, (rows,), known, {"dtype": torch.float32}, node.name
            )
        else:
            builder.copy(node, partial(as_traced, phase=known.phase))
    count = sum(each.working_dtype is not None for each in parameters)
    context.record(
        "working copies", f"{count} matrices in {str(low).removeprefix('torch.')}, with fp32 masters and gradient sums"
    )
    return replace(program, graph=builder.finish(), parameters=parameters)
