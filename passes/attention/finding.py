"""Find attention in forward, be it one fused op or two products around a softmax."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts, is_tensor, shape
from autopar.ir.op_table import is_attention
from autopar.ir.program import Program
from autopar.kernels.masks import NEGLIGIBLE

_COPIES = {"view", "_unsafe_view", "reshape", "expand", "clone", "_to_copy"}
_PRODUCTS = ("bmm", "baddbmm")
_ON_WEIGHTS = _COPIES | {"native_dropout", "getitem", "mul", "slice"}


@dataclass(frozen=True)
class Attention:
    query: fx.Node
    key: fx.Node
    value: fx.Node
    output: fx.Node
    """Like the others, it has samples first and then heads."""
    key_positions: int
    """The dimension of the key that counts them. In the other tensors it is 2."""
    biases: tuple[fx.Node, ...]
    """What is added to the scores, and the ops that overwrite some."""
    inner: frozenset[fx.Node]
    fused: fx.Node | None = None
    softened: frozenset[fx.Node] = frozenset()
    """The biases that are scaled or capped before the softmax, and so may hide nothing."""


def bias_of(fused: fx.Node) -> fx.Node | None:
    return ops.argument(fused, "attn_mask") or ops.argument(fused, "attn_bias")


def is_backward(fused: fx.Node) -> bool:
    return ops.name_of(fused).endswith("backward")


def forward_users(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.users if facts(each).phase == "forward"]


def learned_nodes(program: Program) -> set[fx.Node]:
    """All but those that follow from the inputs alone, and could as well be computed first."""
    learned = {*program.placeholders("parameter").values(), *program.placeholders("tangent").values()}
    learned.update(program.placeholders("tensor")[ops.literal(each)] for each in program.calls(ops.input_gradient))
    for node in program.nodes:
        sizes: list[object] = list(shape(node)) if is_tensor(node) else []
        fx.node.map_aggregate((node.args, node.kwargs), sizes.append)
        is_late = ops.has_effect(node) or facts(node).draw is not None or any(map(ops.depends_on_data, sizes))
        if is_late or not learned.isdisjoint(node.all_input_nodes):
            learned.add(node)
    return learned


def find_attentions(program: Program) -> Iterator[Attention]:
    for node in program.phase("forward"):
        if node.op != "placeholder" and is_attention(node) and not is_backward(node):
            query, key, value = (ops.argument(node, name) for name in ("query", "key", "value"))
            biases = tuple(filter(None, [bias_of(node)]))
            for output in (each for each in node.users if ops.literal(each) == 0):
                yield Attention(query, key, value, output, 2, biases, frozenset({node}), node)
        elif ops.name_of(node) in ("_softmax", "_safe_softmax") and (found := _around(node)):
            yield found


def _around(softmax: fx.Node) -> Attention | None:
    if len(shape(softmax)) != 4 or ops.literal(softmax, 1) not in (-1, 3):
        return None
    inner, biases, softened, scores = [softmax], [], set[fx.Node](), ops.operand(softmax)
    is_softened = False
    while ops.name_of(scores) not in _PRODUCTS:
        inner.append(scores)
        name, operands = ops.name_of(scores), scores.all_input_nodes
        source, bias = operands[0] if operands else None, None
        if name == "add" and len(operands) == 2 and not scores.kwargs:
            source, bias = sorted(operands, key=lambda each: not _comes_from_product(each))
        elif name in ("masked_fill", "where") and len(scores.args) == 3:
            source, bias = next(filter(_comes_from_product, operands), None), scores
            is_softened |= hidden_by(scores) is None
        elif name == "sub" and len(operands) == 2 and _is_largest_of(operands[1], operands[0]):
            inner += [operands[1], ops.operand(operands[1])]
        elif name in ("mul", "div", "tanh") and not any(shape(each) for each in operands[1:]):
            is_softened = True
        elif name not in _COPIES and not _adds_a_sink(scores):
            return None
        if source is None:
            return None
        biases += [bias] if bias else []
        softened.update([bias] if bias and is_softened else [])
        scores = source
    weights = softmax
    while ops.name_of(weights) != "bmm":
        users = [each for each in forward_users(weights) if each.target is not ops.result and forward_users(each)]
        if len(users) != 1 or ops.name_of(users[0]) not in {*_ON_WEIGHTS, "bmm"}:
            return None
        inner.append(weights := users[0])
    inner.append(scores)
    ends = [_with_heads(ops.operand(op, side), inner) for op, side in ((scores, -2), (scores, -1), (weights, 1))]
    output = next(iter(forward_users(weights)), weights)
    query, key, value = ends
    if query is None or key is None or value is None or not ops.is_reshape(output) or len(shape(output)) != 4:
        return None
    readers = {user for each in inner for user in forward_users(each) if user.target is not ops.result}
    is_closed = all(each is output or not each.users or not forward_users(each) for each in readers.difference(inner))
    key_positions = 2 if ops.name_of(ops.operand(scores, -1)) == "transpose" else 3
    is_alike = shape(query)[:3] == shape(softmax)[:3] == shape(output)[:3] and shape(key)[0] == shape(value)[0]
    if not is_closed or not is_alike or shape(key)[0] != shape(query)[0]:
        return None
    found = (query, key, value, output, key_positions, tuple(biases), frozenset(inner))
    return Attention(*found, softened=frozenset(softened))


def hidden_by(op: fx.Node) -> tuple[fx.Node, bool, float] | None:
    """If the op overwrites scores with a very low constant: its flags, the value of those that do, and the constant."""
    if ops.name_of(op) not in ("masked_fill", "where") or len(op.args) != 3:
        return None
    options = [(1, True, 2)] if ops.name_of(op) == "masked_fill" else [(0, False, 2), (0, True, 1)]
    for flags, hides, position in options:
        fill = op.args[position]
        if isinstance(fill, fx.Node) and ops.name_of(fill) in ("scalar_tensor", "full"):
            fill = fill.args[-1]
        if isinstance(fill, int | float) and fill <= -NEGLIGIBLE:
            return ops.operand(op, flags), hides, fill
    return None


def _comes_from_product(node: fx.Node, depth: int = 12) -> bool:
    if ops.name_of(node) in _PRODUCTS:
        return True
    sources = (
        each for each in node.all_input_nodes if is_tensor(each) and facts(each).value.numel == facts(node).value.numel
    )
    return depth > 0 and is_tensor(node) and any(_comes_from_product(each, depth - 1) for each in sources)


def _adds_a_sink(node: fx.Node) -> bool:
    return (
        ops.name_of(node) == "cat" and ops.argument(node, "dim") in (-1, 3) and shape(node.all_input_nodes[-1])[3] == 1
    )


def _is_largest_of(node: fx.Node, scores: fx.Node) -> bool:
    return ops.name_of(node) == "getitem" and ops.name_of(top := ops.operand(node)) == "max" and top.args[0] is scores


def _with_heads(operand: fx.Node, inner: list[fx.Node]) -> fx.Node | None:
    """The tensor whose samples and heads a product has merged."""
    if ops.name_of(operand) == "transpose" and {each % 3 for each in operand.args[1:]} == {1, 2}:  # type: ignore[operator]
        inner.append(operand)
        operand = ops.operand(operand)
    if not ops.is_reshape(operand):
        return None
    inner.append(operand)
    source = ops.operand(operand)
    return source if len(shape(source)) == 4 and shape(source)[2:] == shape(operand)[1:] else None
