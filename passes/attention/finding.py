"""Find attention in forward, be it one fused op or two products around a softmax."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts, is_tensor, shape
from autopar.ir.op_table import is_attention
from autopar.ir.program import Program

_COPIES = {"view", "_unsafe_view", "reshape", "expand", "clone", "_to_copy"}
_ON_SCORES = _COPIES | {"mul", "div", "tanh"}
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
    """What is added to the scores."""
    inner: frozenset[fx.Node]
    fused: fx.Node | None = None


def bias_of(fused: fx.Node) -> fx.Node | None:
    return ops.argument(fused, "attn_mask") or ops.argument(fused, "attn_bias")


def is_backward(fused: fx.Node) -> bool:
    return ops.name_of(fused).endswith("backward")


def forward_users(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.users if facts(each).phase == "forward"]


def learned_nodes(program: Program) -> set[fx.Node]:
    """All but those that follow from the inputs alone, and could as well be computed first."""
    learned = {*program.placeholders("parameter").values(), *program.placeholders("tangent").values()}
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
    inner, biases, scores = [softmax], [], ops.operand(softmax)
    while ops.name_of(scores) != "bmm":
        inner.append(scores)
        operands = scores.all_input_nodes
        if ops.name_of(scores) == "add" and len(operands) == 2 and not scores.kwargs:
            biases.append(operands[1])
        elif ops.name_of(scores) == "sub" and len(operands) == 2 and _is_largest_of(operands[1], operands[0]):
            inner += [operands[1], ops.operand(operands[1])]  # The largest score of each row.
        elif ops.name_of(scores) == "cat" and ops.argument(scores, "dim") in (-1, 3) and shape(operands[-1])[3] == 1:
            pass  # A sink.
        elif ops.name_of(scores) not in _ON_SCORES or any(shape(each) for each in operands[1:]):
            return None
        scores = operands[0]
    weights = softmax
    while ops.name_of(weights) != "bmm":
        users = [each for each in forward_users(weights) if each.target is not ops.result and forward_users(each)]
        if len(users) != 1 or ops.name_of(users[0]) not in {*_ON_WEIGHTS, "bmm"}:
            return None
        inner.append(weights := users[0])
    inner.append(scores)
    ends = [
        _with_heads(ops.operand(product, side), inner) for product, side in ((scores, 0), (scores, 1), (weights, 1))
    ]
    output = next(iter(forward_users(weights)), weights)
    query, key, value = ends
    if query is None or key is None or value is None or not ops.is_reshape(output) or len(shape(output)) != 4:
        return None
    readers = {user for each in inner for user in forward_users(each) if user.target is not ops.result}
    is_closed = all(each is output or not each.users or not forward_users(each) for each in readers.difference(inner))
    is_alike = shape(query)[:3] == shape(softmax)[:3] == shape(output)[:3] and shape(key)[3] == shape(value)[2]
    if not is_closed or not is_alike or shape(key)[0] != shape(query)[0] or shape(value)[0] != shape(query)[0]:
        return None
    return Attention(query, key, value, output, 3, tuple(biases), frozenset(inner))


def _is_largest_of(node: fx.Node, scores: fx.Node) -> bool:
    return ops.name_of(node) == "getitem" and ops.name_of(top := ops.operand(node)) == "max" and top.args[0] is scores


def _with_heads(operand: fx.Node, inner: list[fx.Node]) -> fx.Node | None:
    """The tensor whose samples and heads a product has merged."""
    if not ops.is_reshape(operand):
        return None
    inner.append(operand)
    source = ops.operand(operand)
    return source if len(shape(source)) == 4 and shape(source)[2:] == shape(operand)[1:] else None
