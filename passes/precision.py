"""Let a trace made under autocast read low-precision working copies of the weight matrices.

Before:  w: float32;  y = mm(x, t(to(w, bfloat16)))
After:   w: bfloat16; y = mm(x, t(w))

The runtime casts each matrix from its fp32 master when that changes, and it is the copy that travels. Vectors, such
as norm weights, stay fp32, and so does a matrix that the example inputs read in fp32. Gradients are widened before
they are summed.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from autopar.errors import CaptureError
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
    wide_reads = _wide_reads(program, low)
    if partition := context.settled.partition:
        copied = {index for index, (segment, _) in partition.places.items() if segment.working_dtype}
    else:
        matrices = (i for i, each in enumerate(program.parameters) if each.shape[1:] and each.dtype is torch.float32)
        copied = {index for index in matrices if index not in wide_reads}
    rounded = {program.parameters[index].name: wide_reads[index] for index in sorted(copied.intersection(wide_reads))}
    for name, readers in rounded.items():
        if any(each.target is ops.write_back for each in readers):
            raise CaptureError(
                f"The model changes {name} in its forward, which reads a 16-bit copy of it. "
                "Pass example_inputs to compile, so that it stays fp32."
            )
    parameters = tuple(
        replace(each, working_dtype=low) if index in copied else each for index, each in enumerate(program.parameters)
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
    dtype = str(low).removeprefix("torch.")
    context.record("working copies", f"{len(copied)} matrices in {dtype}, with fp32 masters and gradient sums")
    if rounded:
        context.record("rounded, though read in fp32", f"{', '.join(rounded)}; example_inputs would keep them fp32")
    return replace(program, graph=builder.finish(), parameters=parameters)


def _wide_reads(program: Program, low: torch.dtype) -> dict[int, list[fx.Node]]:
    """Per parameter, the ops that use it other than by casting it to `low` or looking up its rows."""
    owners = {node: index for index, node in program.placeholders("parameter").items()} if program.is_traced else {}
    reads: dict[int, list[fx.Node]] = {}
    for node in program.nodes:
        is_cast = node.target is aten._to_copy.default and facts(node).value.dtype is low
        if not (is_cast or ops.is_view(node) or node.target is aten.embedding.default):
            for base in owners.keys() & map(ops.view_base, node.all_input_nodes):
                reads.setdefault(owners[base], []).append(node)
    return reads
