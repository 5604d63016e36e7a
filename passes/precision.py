"""Let a trace made under autocast read low-precision working copies of the weight matrices.

Before:  w: float32;  y = mm(x, t(to(w, bfloat16)))
After:   w: bfloat16; y = mm(x, t(w))

The runtime casts each matrix from its fp32 master when that changes, and it is the copy that travels. Vectors, such
as norm weights, stay fp32, and so does a matrix that the model reads in fp32, such as an embedding table. Where that
shows only after the copies were settled, the graph reads the master. Gradients are widened before they are summed.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from autopar.errors import CaptureError
from autopar.ir import ops
from autopar.ir.facts import Phase, TensorType, facts
from autopar.ir.program import Builder, Program
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.strategy import compute_dtype

aten = torch.ops.aten


@compiler_pass(after="grouped_products", is_local=True)
def precision(program: Program, context: Context) -> Program:
    low = compute_dtype(context.strategy)
    if low is None:
        return program
    wide_reads = _wide_reads(program, low)
    if partition := context.settled.partition:
        copied = {index for index, (segment, _) in partition.places.items() if segment.working_dtype}
    else:
        copied = {
            index
            for index, each in enumerate(program.parameters)
            if each.shape[1:] and each.dtype is torch.float32 and not each.is_read_wide and index not in wide_reads
        }
    late = {program.parameters[index].name: wide_reads[index] for index in sorted(copied.intersection(wide_reads))}
    for name, readers in late.items():
        if any(each.target is ops.write_back for each in readers):
            raise CaptureError(
                f"The model changes {name} in its forward, which has a 16-bit copy. "
                "Pass example_inputs to compile, so that it gets none."
            )
    parameters = tuple(
        replace(each, working_dtype=low, is_read_wide=index in wide_reads) if index in copied else each
        for index, each in enumerate(program.parameters)
    )
    weights = program.placeholders("parameter")
    narrow = {node for index, node in weights.items() if index in copied and index not in wide_reads}
    builder = Builder()

    def retyped(value: Any) -> Any:
        return replace(value, dtype=low) if isinstance(value, TensorType) else tuple(map(retyped, value))

    for node in program.nodes:
        reads_narrow = bool(node.args) and isinstance(node.args[0], fx.Node) and node.args[0] in narrow
        if node in narrow or (reads_narrow and ops.is_view(node)):
            narrow.add(node)
            builder.copy(node, value=retyped(facts(node).value))
        elif reads_narrow and _is_cast(node, low):
            builder.copies[node] = builder.copies[ops.operand(node)]
        elif not program.is_traced and not narrow.isdisjoint(node.all_input_nodes):
            builder.copy(node, partial(_widened, builder, narrow, facts(node).phase))
        else:
            builder.copy(node)
    dtype = str(low).removeprefix("torch.")
    context.record("working copies", f"{len(copied)} matrices in {dtype}, with fp32 masters and gradient sums")
    if late:
        context.record("read from the master", f"{', '.join(late)}; with example_inputs these would need no copy")
    return replace(program, graph=builder.finish(), parameters=parameters)


def _widened(builder: Builder, narrow: set[fx.Node], phase: Phase, source: fx.Node) -> fx.Node:
    """The stand-in program has no casts, so it reads working copies as fp32."""
    if source not in narrow:
        return builder.copies[source]
    known = replace(facts(source), origin=None, phase=phase)
    return builder.call(aten._to_copy.default, (builder.copies[source],), known, {"dtype": torch.float32})


def _is_cast(node: fx.Node, low: torch.dtype) -> bool:
    return node.target is aten._to_copy.default and facts(node).value.dtype is low


def _wide_reads(program: Program, low: torch.dtype) -> dict[int, list[fx.Node]]:
    """Per parameter, the ops that use it other than by casting it to `low`."""
    owners = {node: index for index, node in program.placeholders("parameter").items()} if program.is_traced else {}
    reads: dict[int, list[fx.Node]] = {}
    for node in program.nodes:
        if not (_is_cast(node, low) or ops.is_view(node)):
            for base in owners.keys() & map(ops.view_base, node.all_input_nodes):
                reads.setdefault(owners[base], []).append(node)
    return reads
