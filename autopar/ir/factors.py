"""Which dimensions of an op's tensors go together, as in an einsum: `mm` is `ik,kj->ij`.

Positions along a factor are computed apart from each other, unless the results lack it or it is listed in `across`.
None marks a dimension that the op treats as space or time, which can be neither split nor the samples'.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import TensorType, facts, is_tensor, output_types, shape, tensor_types

Factors: TypeAlias = Sequence[Hashable | None]

ROWS = "rows"
"""The factor of rows that were selected or sorted: each is of one sample, but which one depends on the data."""


@dataclass(frozen=True)
class Rule:
    inputs: Sequence[tuple[Any, Factors]]
    """An argument that is not a node is passed over. A tensor that is not listed must be whole."""
    outputs: Sequence[Factors | None]
    """None for a result that is the same however the op is cut, or that only backward reads."""
    across: Collection[Hashable] = ()
    """Factors that the results keep, although each position reads the others."""
    selected: Collection[Hashable] = ()
    """Factors that become `ROWS`, or come from it."""
    summed: Collection[Hashable] = ()
    """Factors over which the op adds. Split, they leave a partial sum."""
    addend: Any = None
    """An argument that is added to that sum, so only one rank may add it."""
    combined: Collection[Hashable] = ()
    """Factors over which the op's split form talks to the other ranks, so that its result is right."""
    regrouped: Collection[Hashable] = ()
    """Factors whose size differs between the tensors, as along a concatenation."""
    is_guess: bool = False


def dims_of(node: Any) -> list[Any]:
    return list(range(len(shape(node))))


def _result_dims(node: fx.Node) -> list[Any]:
    return list(range(len(tensor_types(facts(node).value)[0].shape)))


def _result_count(node: fx.Node) -> int:
    return len(output_types(node))


def dim_of(node: fx.Node, of: Any) -> int:
    return ops.argument(node, "dim", 0) % max(1, len(shape(of)))


def with_factor(factors: Factors, dim: int, factor: Any) -> list[Any]:
    return [factor if position == dim else each for position, each in enumerate(factors)]


def broadcast(argument: Any, factors: Factors) -> tuple[Any, Factors]:
    sizes = shape(argument) if is_tensor(argument) else ()
    aligned = factors[len(factors) - len(sizes) :]
    return argument, [None if size == 1 else each for size, each in zip(sizes, aligned, strict=True)]


def aligned(node: fx.Node, across: Collection[int] = ()) -> Rule:
    factors = _result_dims(node)
    return Rule([broadcast(each, factors) for each in node.all_input_nodes], [factors] * _result_count(node), across)


def first_aligned(node: fx.Node) -> Rule:
    return Rule([(node.args[0], dims_of(node.args[0]))], [dims_of(node.args[0])])


def from_nothing(node: fx.Node) -> Rule:
    return Rule([], [dims_of(node)])


def with_scratch(node: fx.Node) -> Rule:
    """Elementwise, with a buffer that is empty on a GPU."""
    sizes = output_types(node)[0].shape
    factors = range(len(sizes))
    inputs = [(each, factors) for each in node.all_input_nodes if shape(each) == sizes]
    return Rule(inputs, [factors if each.shape == sizes else None for each in output_types(node)])


def along(node: fx.Node) -> Rule:
    return aligned(node, [dim_of(node, node.args[0])])


def log_softmax(node: fx.Node) -> Rule:
    rule = along(node)
    return replace(rule, combined=rule.across)


def reordering(node: fx.Node) -> Rule:
    return aligned(node, [each % max(1, len(shape(node))) for each in ops.argument(node, "dims") or dims_of(node)])


def joining(node: fx.Node) -> Rule:
    """`cat`, `split` and `repeat` may handle whole runs of the samples, as for two views of each."""
    factors = _result_dims(node)
    inputs: list[Any] = [(each, factors[len(factors) - len(shape(each)) :]) for each in node.all_input_nodes]
    if ops.name_of(node) == "repeat":
        repeated = [dim for dim, times in enumerate(ops.literal(node, 1)) if times != 1]
        return Rule([broadcast(node.args[0], factors)], [factors], regrouped=repeated)
    return Rule(inputs, [factors] * _result_count(node), regrouped=[ops.argument(node, "dim", 0) % len(factors)])


def padding(node: fx.Node) -> Rule:
    widths = list(ops.literal(node, 1))
    factors = [None if any(widths[2 * (len(shape(node)) - 1 - dim) :][:2]) else dim for dim in dims_of(node)]
    return Rule([(node.args[0], factors)], [factors])


def triangle(node: fx.Node) -> Rule:
    return aligned(node, dims_of(node)[-2:])


def restriding(node: fx.Node) -> Rule:
    """Pooling to one pixel ends by giving its result the strides of `channels_last`."""
    sizes, strides = shape(node), ops.literal(node, 2)
    is_pixel = sizes == shape(node.args[0]) and set(sizes[2:]) == {1} and list(strides[:2]) == [sizes[1], 1]
    return aligned(node) if is_pixel else guess(node)


def transposition(node: fx.Node) -> Rule:
    order = dims_of(node)
    if ops.name_of(node) == "permute":
        order = [each % len(order) for each in ops.literal(node, 1)]
    elif order:
        left, right = (ops.literal(node, 1), ops.literal(node, 2)) if node.args[1:] else (0, -1)
        order[left], order[right] = order[right], order[left]
    return Rule([(node.args[0], dims_of(node))], [order])


def drops_dim(node: fx.Node) -> Rule:
    factors, dim = dims_of(node.args[0]), dim_of(node, node.args[0])
    kept = factors[:dim] + factors[dim + 1 :]
    return Rule([(node.args[0], with_factor(factors, dim, None))], [kept] * _result_count(node))


def adds_dim(node: fx.Node) -> Rule:
    dim = dim_of(node, node)
    factors = with_factor(dims_of(node), dim, None)
    lower = factors[:dim] + factors[dim + 1 :]
    inputs = [(each, factors if len(shape(each)) == len(factors) else lower) for each in node.all_input_nodes]
    return Rule(inputs, [factors])


def unfold(node: fx.Node) -> Rule:
    dim = ops.literal(node, 1) % max(1, len(shape(node.args[0])))
    factors = with_factor(dims_of(node.args[0]), dim, None)
    return Rule([(node.args[0], factors)], [[*factors, None]])


def reduction(node: fx.Node) -> Rule:
    if len(node.all_input_nodes) > 1:
        return aligned(node)  # `max` and `min` of two tensors.
    factors, given = dims_of(node.args[0]), ops.argument(node, "dim")
    reduced = [each % max(1, len(factors)) for each in ([given] if isinstance(given, int) else given or factors)]
    kept = [None if each in reduced else each for each in factors]
    if not ops.argument(node, "keepdim"):
        kept = [each for each in kept if each is not None]
    return Rule(
        [(node.args[0], factors)],
        [kept] * _result_count(node),
        summed=reduced if ops.name_of(node) in ("sum", "mean") else (),
        combined=reduced if ops.name_of(node) == "logsumexp" and len(reduced) == 1 else (),
    )


def product(node: fx.Node) -> Rule:
    *addend, left, right = node.args
    batch = "b" * (len(shape(left)) - 2)
    rows, columns = "i" * (len(shape(left)) > 1), "j" * (len(shape(right)) > 1)
    result = batch + rows + columns
    inputs: list[Any] = [(left, batch + rows + "k"), (right, batch + "k" + columns)]
    inputs += [broadcast(each, result) for each in addend]
    return Rule(inputs, [result], summed="k", addend=addend[0] if addend else None)


def distances(node: fx.Node) -> Rule:
    batch = dims_of(node)[:-2]
    inputs = [broadcast(node.args[0], [*batch, "i", None]), broadcast(node.args[1], [*batch, "j", None])]
    return Rule(inputs, [[*batch, "i", "j"]])


def leading(count: Callable[[fx.Node], int], operands: int = 1) -> Callable[[fx.Node], Rule]:
    """Keeps the first `count` dimensions of the first operands apart, and works on the others."""

    def rule(node: fx.Node) -> Rule:
        def factors(sizes: Sequence[Any]) -> Factors:
            return [dim if dim < count(node) else None for dim in range(len(sizes))]

        results = output_types(node)
        rank = len(results[0].shape)
        outputs = [factors(each.shape) if each and len(each.shape) == rank else None for each in results]
        return Rule([(each, factors(shape(each))) for each in node.args[:operands]], outputs)

    return rule


def all_but(trailing: int) -> Callable[[fx.Node], Rule]:
    return leading(lambda node: len(shape(node.args[0])) - trailing)


def attention(node: fx.Node) -> Rule:
    """Samples and heads are independent. Keys and values may have fewer heads, as long as a split divides them too."""

    def factors(value: Any) -> Factors | None:
        if not isinstance(value, TensorType) or len(value.shape) < 3:
            return None
        return [
            None if size == 1 else factor for size, factor in zip(value.shape, ("b", "h", None, None), strict=False)
        ]

    masks = [ops.argument(node, name) for name in ("attn_mask", "attn_bias")]
    inputs = [(each, factors(facts(each).value) or ()) for each in node.all_input_nodes if each not in masks]
    inputs += [broadcast(each, ["b", "h", None, None]) for each in masks]
    return Rule(inputs, [factors(each) for each in output_types(node)])


def attention_in_blocks(node: fx.Node) -> Rule:
    """The blocks name their samples, so only the heads can be divided."""
    operands, heads = ops.argument(node, "operands"), [None, "h", None, None]
    tensors = [each for each in node.all_input_nodes if each not in operands and len(shape(each)) > 2]
    inputs = [(each, heads[: len(shape(each))]) for each in tensors] + [broadcast(each, heads) for each in operands]
    return Rule(inputs, [heads[: len(each.shape)] for each in output_types(node)])


def packing(node: fx.Node) -> Rule:
    factors = [None if dim in ops.literal(node, 2) else dim for dim in dims_of(node)]
    return Rule([(node.args[0], factors)], [factors])


def norm(node: fx.Node) -> Rule:
    """Rows are independent; the gradients of weight and bias are sums over them."""
    source = ops.argument(node, "input")
    count = len(shape(source)) - len(ops.argument(node, "normalized_shape"))
    rows = [dim if dim < count else None for dim in dims_of(source)]
    inputs = [(each, rows) for each in node.all_input_nodes if len(shape(each)) == len(rows) and count]
    outputs = [each and (rows if len(each.shape) == len(rows) else ()) for each in output_types(node)]
    return Rule(inputs, outputs, summed=range(count))


def batch_norm(node: fx.Node) -> Rule:
    factors = dims_of(node.args[0])
    per_channel = [(each, [1]) for each in node.all_input_nodes if each is not node.args[0]]
    trains = ops.argument(node, "training", "no_training" not in ops.name_of(node) and "no_update" not in node.name)
    across = [dim for dim in factors if dim != 1] if trains else []
    return Rule([(node.args[0], factors), *per_channel], [factors, *[None] * (_result_count(node) - 1)], across)


def recurrent(node: fx.Node) -> Rule:
    steps: Factors = ["b", None, None] if ops.argument(node, "batch_first") else [None, "b", None]
    if ops.name_of(node) == "mkldnn_rnn_layer":
        steps = [None, "b", None]  # Its caller has put time first, whatever the argument says.
    states = [ops.argument(node, name) for name in ("hx", "cx", "hx_", "cx_")]

    def state(sizes: Sequence[Any]) -> Factors:
        return [None, "b", None][-len(sizes) :]

    inputs = [(node.args[0], steps), *((each, state(shape(each))) for each in states if is_tensor(each))]
    results = facts(node).value
    last_states = [state(each.shape) if each and len(each.shape) > 1 else None for each in results[1:3]]
    return Rule(inputs, [steps, *last_states, *[None] * (len(results) - 3)])


def embedding(node: fx.Node) -> Rule:
    tokens = dims_of(node.args[1])
    return Rule([(node.args[0], "vh"), (node.args[1], tokens)], [[*tokens, "h"]], summed="v")


def embedding_backward(node: fx.Node) -> Rule:
    return Rule([(node.args[0], [*(None for _ in shape(node.args[1])), "h"])], ["vh"])


def class_loss(node: fx.Node) -> Rule:
    scores, rows = node.args[0], dims_of(node.args[1])
    factors = [*rows[:1], "class", *rows[1:]][-len(shape(scores)) :]
    result = rows if ops.argument(node, "reduction") == 0 else []
    outputs = [result, *[None] * (_result_count(node) - 1)]
    return Rule([(scores, factors), (node.args[1], rows)], outputs, summed=["class"])


def class_loss_backward(node: fx.Node) -> Rule:
    scores = ops.argument(node, "self")
    classes = ["class" if dim == 1 % len(shape(scores)) else None for dim in dims_of(scores)]
    return Rule([(scores, classes)], [classes])


def elementwise_loss(node: fx.Node) -> Rule:
    factors = list(range(max(len(shape(each)) for each in node.all_input_nodes)))
    inputs = [broadcast(each, factors) for each in node.all_input_nodes]
    return Rule(inputs, [factors if ops.argument(node, "reduction") == 0 else []])


def guess(node: fx.Node) -> Rule:
    """An op that is not in the table presumably keeps the dimensions whose place and size it keeps."""
    value = facts(node).value
    results = output_types(node)
    first = next((each.shape for each in tensor_types(value)), ())

    def factors(sizes: Sequence[Any]) -> Factors:
        return [dim if first[dim : dim + 1] == (size,) else "other" for dim, size in enumerate(sizes)]

    inputs = [
        (each, factors(shape(each)))
        for each in node.all_input_nodes
        if is_tensor(each) and (each.op != "placeholder" or facts(each).layout("dp") == "split")
    ]
    outputs = [factors(each.shape) if isinstance(each, TensorType) else None for each in results]
    return Rule(inputs, outputs, range(len(first)), is_guess=True)
