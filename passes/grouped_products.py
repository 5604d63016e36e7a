"""Give the products of a mixture of experts one form, whatever kernel the model chose, and make them obey `precision`.

Before:  y = grouped_mm_fallback(x, w, o);  dx, dw = grouped_mm_fallback_backward(x, w, o, dy)
After:   y = grouped_product(x, w, o);      dx = grouped_product(dy, t(w), o);  dw = grouped_product(t(x), dy, o)

Autocast leaves these products alone, so the casts are written here.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts, shape
from autopar.ir.program import Builder, Program
from autopar.kernels.experts import GROUPED_PRODUCT
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.strategy import compute_dtype

aten = torch.ops.aten
_BACKWARD = "grouped_mm_fallback_backward"


def _is_product(node: fx.Node) -> bool:
    if ops.name_of(node) not in ("_grouped_mm", "grouped_mm_fallback"):
        return False
    is_plain = ops.argument(node, "bias") is None and ops.argument(node, "offs") is not None
    return (
        is_plain and len(shape(node.args[0])) == 2 and facts(node).value.dtype == facts(ops.operand(node)).value.dtype
    )


@compiler_pass(after="capture", is_local=True)
def grouped_products(program: Program, context: Context) -> Program:
    if not any(map(_is_product, program.nodes)):
        return program
    writer = _Writer(compute_dtype(context.strategy))
    for node in program.nodes:
        writer.write(node)
    return replace(program, graph=writer.builder.finish())


class _Writer:
    def __init__(self, low: torch.dtype | None) -> None:
        self.builder, self._low = Builder(), low
        self._narrowed: dict[fx.Node, fx.Node] = {}

    def write(self, node: fx.Node) -> None:
        if _is_product(node):
            left, right = (self._narrow(ops.operand(node, side), node) for side in (0, 1))
            self._product(node, left, right, ops.argument(node, "offs"))
        elif node.target is operator.getitem and ops.name_of(source := ops.operand(node)) == _BACKWARD:
            rows, weight, gradient = (self._narrow(ops.operand(source, position), node) for position in (0, 1, 3))
            pair = (self._turned(rows, node), gradient) if ops.literal(node) else (gradient, self._turned(weight, node))
            self._product(node, *pair, ops.operand(source, 2))
        elif ops.name_of(node) != _BACKWARD:
            self.builder.copy(node)

    def _call(self, target: Any, args: Any, like: fx.Node, user: fx.Node, kwargs: Any = None, **type_: Any) -> fx.Node:
        known = replace(facts(like), value=replace(facts(like).value, **type_), origin=None, draw=None)
        known = replace(known, phase=facts(user).phase, module=facts(user).module, source=facts(user).source)
        return self.builder.call(target, args, known, kwargs)

    def _turned(self, matrix: fx.Node, user: fx.Node) -> fx.Node:
        *rest, rows, columns = shape(matrix)
        return self._call(aten.transpose.int, (matrix, -2, -1), matrix, user, shape=(*rest, columns, rows))

    def _narrow(self, node: fx.Node, user: fx.Node) -> fx.Node:
        """A transposed tensor shares the cast of the original."""
        if self._low is None or facts(node).value.dtype is not torch.float32:
            return self.builder.copies[node]
        if ops.name_of(node) == "transpose" and node.args[1:] in ((-2, -1), (-1, -2)):
            return self._turned(self._narrow(ops.operand(node), user), user)
        if node not in self._narrowed:
            args, dtype = (self.builder.copies[node],), {"dtype": self._low}
            self._narrowed[node] = self._call(aten._to_copy.default, args, node, user, dtype, **dtype)
        return self._narrowed[node]

    def _product(self, node: fx.Node, left: fx.Node, right: fx.Node, offsets: fx.Node) -> None:
        args, wide = (left, right, self.builder.copies[offsets]), facts(node).value.dtype
        result = self._call(GROUPED_PRODUCT, args, node, node, dtype=facts(left).value.dtype)
        if facts(result).value.dtype is not wide:
            result = self._call(aten._to_copy.default, (result,), node, node, {"dtype": wide})
        self.builder.copies[node] = result
