"""Write a fused attention op as one that runs on the blocks of its mask."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Facts, Size, TensorType, facts, shape
from autopar.ir.program import Builder
from autopar.kernels import attention as kernels
from autopar.kernels import masks
from autopar.passes.attention.finding import bias_of, is_backward
from autopar.torch_private import FloorDiv

aten = torch.ops.aten
_IN_FORMULAS = {"bitwise_and", "bitwise_or", "bitwise_not", "logical_and", "logical_or", "logical_not", "abs", "neg"}
_IN_FORMULAS |= {"eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "rsub", "mul", "where", "masked_fill"}


@dataclass(frozen=True)
class Formula:
    """The graph of a mask, back to the values that are not yet of its size. `kernels/masks.py` evaluates it."""

    text: str
    leaves: tuple[fx.Node, ...]
    is_boolean: bool

    def only_where(self, condition: str) -> str:
        """The text of a mask that also hides what fails the condition."""
        if self.is_boolean:
            return f"{self.text} {condition} logical_and.default/2"
        return f"{self.text} {condition} logical_not.default/1 -inf masked_fill.Scalar/3"

    def plus(self, other: "Formula") -> "Formula":
        first, second = (each.text + " 0.0 -inf where.Scalar/3" * each.is_boolean for each in (self, other))
        second = re.sub(r"\$(\d+)", lambda number: f"${int(number[1]) + len(self.leaves)}", second)
        return Formula(f"{first} {second} add.Tensor/2", self.leaves + other.leaves, False)


def is_square(node: fx.Node) -> bool:
    return len(shape(node)) > 1 and 1 not in shape(node)[-2:]


def _unaligned(bias: fx.Node) -> fx.Node:
    """Without what torch does to a mask before the kernel: it repeats it, and pads its rows on a GPU."""
    while True:
        is_cut = ops.name_of(bias) == "slice" and ops.name_of(ops.operand(bias)) == "constant_pad_nd"
        if is_cut and ops.argument(bias, "start") in (0, None):
            padded = ops.operand(bias)
            if shape(padded.args[0]) == shape(bias) and not any(ops.literal(padded, 1)[::2]):
                bias = ops.operand(padded)
                continue
        if ops.name_of(bias) != "expand":
            return bias
        bias = ops.operand(bias)


def formula_of(bias: fx.Node) -> Formula:
    """Of the boolean mask, where torch has turned one into zeros and minus infinities."""
    mask, leaves = _unaligned(bias), list[fx.Node]()
    if mask.target is aten.where.self:
        sides = [ops.operand(mask, position) for position in (1, 2)]
        if [each.args[0] for each in sides if each.target is aten.scalar_tensor.default] == [0, -math.inf]:
            mask = ops.operand(mask)

    def words(node: Any) -> str:
        if not isinstance(node, fx.Node):
            return repr(node)
        if is_square(node) and ops.name_of(node) == "expand":
            return words(node.args[0])
        if is_square(node) and ops.name_of(node) == "_to_copy" and set(node.kwargs) == {"dtype"}:
            return f"{words(node.args[0])} {node.kwargs['dtype']} to.dtype/2"
        is_simple = not node.kwargs and all(
            isinstance(each, fx.Node) or type(each) in (int, float) for each in node.args
        )
        if is_square(node) and is_simple and ops.name_of(node) in _IN_FORMULAS:
            return " ".join((*map(words, node.args), f"{str(node.target).removeprefix('aten.')}/{len(node.args)}"))
        if node not in leaves:
            leaves.append(node)
        return f"${leaves.index(node)}"

    return Formula(words(mask), tuple(leaves), facts(mask).value.dtype is torch.bool)


def can_run_in_blocks(fused: fx.Node) -> bool:
    """Without dropout, and with no gradient for the bias. It gives the same answer for an op and for its backward."""
    if ops.argument(fused, "dropout_p") or ops.name_of(fused).startswith("tiled"):
        return False
    bias = bias_of(fused)
    return bias is None or not any(any(ops.argument(each, "grad_input_mask", ())[3:]) for each in _attending(bias))


def _attending(bias: fx.Node) -> list[fx.Node]:
    return [each for each in bias.users if hasattr(each.target, "overloadpacket")]


def attention_sizes(fused: fx.Node) -> tuple[Size, Size, Size]:
    """The samples, the queries and the keys."""
    samples, _, queries, _ = shape(ops.argument(fused, "query"))
    return samples, queries, shape(ops.argument(fused, "key"))[2]


class BlockWriter:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._tables: dict[Any, fx.Node] = {}

    def _table(self, text: str, operands: Sequence[fx.Node], sizes: Sequence[Size], known: Facts) -> fx.Node:
        if (key := (text, *operands, *sizes)) not in self._tables:
            rows: Any = sizes[0] * (FloorDiv(sympy.sympify(sizes[1]), sympy.Integer(masks.FEWEST_ROWS // 4)) + 2)
            value = TensorType((int(rows) if rows.is_Integer else rows, len(masks.Block._fields)), torch.int64)
            module = max((facts(each).module for each in operands), key=len)
            known = Facts(value, known.phase, module, known.source, {"dp": "split"})
            self._tables[key] = self._builder.call(masks.BLOCKS, (text, list(operands), list(sizes)), known)
        return self._tables[key]

    def write(
        self,
        fused: fx.Node,
        lookup: Callable[[fx.Node], fx.Node],
        text: str,
        operands: Sequence[fx.Node],
        reach: Size | None = None,
    ) -> fx.Node:
        """`lookup` gives the new tensors, whose sizes may differ from those that `fused` had."""
        inputs = [lookup(ops.argument(fused, name)) for name in ("query", "key", "value")]
        query, key, value = (facts(each).value for each in inputs)
        if is_backward(fused):
            saved = (lookup(ops.argument(fused, name)) for name in ("out", "logsumexp"))
            target, inputs = kernels.BACKWARD, [lookup(ops.operand(fused)), *inputs, *saved]
            results: tuple[TensorType, ...] = (query, key, value)
        else:
            sums = TensorType(query.shape[:3], torch.promote_types(query.dtype, torch.float32))
            target, results = kernels.FORWARD, (replace(query, shape=(*sums.shape, value.shape[3])), sums)
        table = self._table(text, operands, (query.shape[0], query.shape[2], key.shape[2]), facts(fused))
        args = (*inputs, table, text, list(operands), ops.argument(fused, "scale"), reach or key.shape[2])
        return self._builder.call(target, args, replace(facts(fused), value=results))

    def result(self, item: fx.Node, written: fx.Node) -> fx.Node | None:
        """One result of an op that `write` has written. None for those that only the stock kernels have."""
        results, index = facts(written).value, ops.literal(item)
        if index >= len(results):
            return None
        known = replace(facts(item), value=results[index])
        return self._builder.call(operator.getitem, (written, index), known, name=item.name)
