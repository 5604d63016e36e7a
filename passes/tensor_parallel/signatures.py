"""Each op's dimensions as einsum-like factors: `mm` is `ik,kj->ij`.

Splitting a factor splits every dimension that carries it. A result that lacks a summed factor is a partial sum.
A dimension whose factor is None cannot be split. Ops that regroup dimensions are in `rules`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import fx

from autopar.cost_models.compute import is_attention
from autopar.ir import ops
from autopar.ir.facts import TensorType, facts

Factors: TypeAlias = Sequence[Hashable | None]

NLL_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
NLL_LOSS_BACKWARDS = ("nll_loss_backward", "nll_loss2d_backward")


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[tuple[Any, Factors]]
    """Each argument with its factors. One that is not a node is passed over, and one not listed stays whole."""
    outputs: Sequence[Factors | None]
    """None for a result that is the same however the op is split."""
    summed: Sequence[Hashable] = ()
    addend: Any = None
    """An argument that is added to the sum, so only one rank may add it."""
    combined: Sequence[Hashable] = ()
    """Factors over which the op's local form talks to the other ranks, so that its result is whole."""


def shape(node: Any) -> tuple[Any, ...]:
    return facts(node).value.shape


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and isinstance(facts(argument).value, TensorType)


def _dims(node: Any) -> list[Any]:
    return list(range(len(shape(node))))


def _dim(node: fx.Node, of: Any, name: str = "dim") -> int:
    return ops.argument(node, name) % max(1, len(shape(of)))


def _without(factors: Factors, *blocked: int) -> list[Any]:
    return [None if dim in blocked else factor for dim, factor in enumerate(factors)]


def _broadcast(argument: Any, factors: Factors) -> tuple[Any, Factors]:
    sizes = shape(argument) if is_tensor(argument) else ()
    return argument, [
        None if size == 1 else each for size, each in zip(sizes, factors[len(factors) - len(sizes) :], strict=True)
    ]


def output_types(node: fx.Node) -> tuple[Any, ...]:
    value = facts(node).value
    return value if isinstance(value, tuple) else (value,)


def _aligned(node: fx.Node, *blocked: int) -> Signature:
    """All tensors share their dimensions, up to broadcasting."""
    factors = _without(range(len(output_types(node)[0].shape)), *blocked)
    return Signature([_broadcast(each, factors) for each in node.all_input_nodes], [factors] * len(output_types(node)))


def _along(node: fx.Node) -> Signature:
    """Works along `dim`, and on each position of the other dimensions apart."""
    return _aligned(node, ops.argument(node, "dim", 0) % max(1, len(output_types(node)[0].shape)))


def _with_scratch(node: fx.Node) -> Signature:
    """Elementwise, with a buffer that is empty on a GPU."""
    sizes = output_types(node)[0].shape
    factors = range(len(sizes))
    return Signature(
        [(each, factors) for each in node.all_input_nodes if shape(each) == sizes],
        [factors if each.shape == sizes else None for each in output_types(node)],
    )


def _reordering(node: fx.Node) -> Signature:
    """Moves elements along `dims`, which `roll` may leave out to mean all."""
    return _aligned(node, *(each % max(1, len(shape(node))) for each in ops.argument(node, "dims") or _dims(node)))


def _repeat(node: fx.Node) -> Signature:
    return _aligned(node, *(dim for dim, times in enumerate(ops.literal(node, 1)) if times != 1))


def _cat(node: fx.Node) -> Signature:
    factors = _without(_dims(node), _dim(node, node))
    return Signature([(each, factors) for each in node.all_input_nodes], [factors])


def _permutation(order: Callable[[fx.Node], Sequence[int]]) -> Callable[[fx.Node], Signature]:
    return lambda node: Signature([(node.args[0], _dims(node))], [[each % len(shape(node)) for each in order(node)]])


def _swapped(node: fx.Node) -> list[int]:
    order = _dims(node)
    left, right = (ops.literal(node, 1), ops.literal(node, 2)) if node.args[1:] else (0, -1)
    order[left], order[right] = order[right], order[left]
    return order


def _drops_dim(node: fx.Node) -> Signature:
    factors, dim = _dims(node.args[0]), _dim(node, node.args[0])
    return Signature(
        [(node.args[0], _without(factors, dim))], [factors[:dim] + factors[dim + 1 :]] * len(output_types(node))
    )


def _adds_dim(node: fx.Node) -> Signature:
    factors, dim = _without(_dims(node), _dim(node, node)), _dim(node, node)
    lower = factors[:dim] + factors[dim + 1 :]
    return Signature(
        [(each, factors if len(shape(each)) == len(factors) else lower) for each in node.all_input_nodes], [factors]
    )


def _reduction(node: fx.Node) -> Signature:
    factors = _dims(node.args[0])
    given = ops.argument(node, "dim")
    reduced = [each % max(1, len(factors)) for each in ([given] if isinstance(given, int) else given or factors)]
    kept = (
        _without(factors, *reduced)
        if ops.argument(node, "keepdim")
        else [each for each in factors if each not in reduced]
    )
    if ops.name_of(node) == "logsumexp" and len(reduced) == 1:
        return Signature([(node.args[0], factors)], [kept], combined=reduced)
    adds = ops.name_of(node) in ("sum", "mean")
    return Signature(
        [(node.args[0], factors if adds else _without(factors, *reduced))], [kept] * len(output_types(node)), reduced
    )


def _product(node: fx.Node) -> Signature:
    *addend, left, right = node.args
    batch = "b" * (len(shape(node)) - 2)
    inputs = [(left, batch + "ik"), (right, batch + "kj"), *(_broadcast(each, batch + "ij") for each in addend)]
    return Signature(inputs, [batch + "ij"], "k", addend[0] if addend else None)


def _grouped_product(node: fx.Node) -> Signature:
    """One matrix per expert; the rows are grouped by offsets, so they stay whole."""
    left, right = node.args[:2]
    experts = [None] * (len(shape(right)) - 2)
    if len(shape(node)) == 3 and not experts:
        return Signature([(left, ["i", None]), (right, [None, "j"])], [[None, "i", "j"]])
    if len(shape(node)) == 2 and len(shape(left)) == 2:
        return Signature([(left, [None, "k"]), (right, [None, "k", "j"])], [[None, "j"]], "k")
    return Signature([], [])


def _grouped_product_backward(node: fx.Node) -> Signature:
    rows, experts = [None, "k"], [None, "k", "j"]
    return Signature([(node.args[0], rows), (node.args[1], experts), (node.args[3], [None, "j"])], [rows, experts], "j")


def _attention(node: fx.Node) -> Signature:
    """Heads are independent. Keys and values may have fewer, as long as the split divides them too."""

    def factors(value: Any) -> Factors | None:
        has_heads = isinstance(value, TensorType) and len(value.shape) >= 3 and value.shape[1] != 1
        return [None, "h", None, None][: len(value.shape)] if has_heads else None

    masks = [ops.argument(node, name) for name in ("attn_mask", "attn_bias")]
    inputs = [(each, factors(facts(each).value) or ()) for each in node.all_input_nodes if each not in masks]
    inputs += [_broadcast(each, [None, "h", None, None]) for each in masks]
    return Signature(inputs, [factors(each) for each in output_types(node)])


def _norm(node: fx.Node) -> Signature:
    """Rows are independent; the gradients of weight and bias are sums over them."""
    source = ops.argument(node, "input")
    count = len(shape(source)) - len(ops.argument(node, "normalized_shape"))
    rows = [dim if dim < count else None for dim in _dims(source)]
    inputs = [(each, rows) for each in node.all_input_nodes if len(shape(each)) == len(rows) and count]
    return Signature(
        inputs, [each and (rows if len(each.shape) == len(rows) else ()) for each in output_types(node)], range(count)
    )


def _embedding(node: fx.Node) -> Signature:
    tokens = _dims(node.args[1])
    return Signature([(node.args[0], "vh"), (node.args[1], tokens)], [[*tokens, "h"]], "v")


def _embedding_backward(node: fx.Node) -> Signature:
    return Signature([(node.args[0], [*(None for _ in shape(node.args[1])), "h"])], ["vh"])


def _nll_loss(node: fx.Node) -> Signature:
    scores = ops.argument(node, "self")
    classes = ["v" if dim == 1 % len(shape(scores)) else None for dim in _dims(scores)]
    return Signature([(scores, classes)], [classes] if ops.name_of(node).endswith("backward") else [(), None], "v")


def _padding(node: fx.Node) -> Signature:
    factors = _without(
        _dims(node), *(dim for dim in _dims(node) if any(ops.literal(node, 1)[2 * (len(shape(node)) - 1 - dim) :][:2]))
    )
    return Signature([(node.args[0], factors)], [factors])


def _index_select(node: fx.Node) -> Signature:
    factors = _without(_dims(node), _dim(node, node))
    return Signature([(each, factors) for each in (node.args[0], ops.argument(node, "source"))], [factors])


def _index(node: fx.Node) -> Signature:
    """Only the dimensions after the last index tensor are sure to keep their place, counted from the end."""
    indices = ops.literal(node, 1)
    used = sum(len(shape(each)) if each and facts(each).value.dtype is torch.bool else 1 for each in indices)
    rest = list(range(len(shape(node.args[0])) - used))

    def factors(of: Any) -> list[Any]:
        return [None] * (len(shape(of)) - len(rest)) + rest

    values = [_broadcast(each, [None] * len(shape(each)) + rest) for each in node.args[2:3]]
    return Signature([(node.args[0], factors(node.args[0])), *values], [factors(node)])


def _each(names: str, rule: Callable[[fx.Node], Signature]) -> dict[str, Callable[[fx.Node], Signature]]:
    return dict.fromkeys(names.split(), rule)


SIGNATURES = {
    **_each("_to_copy alias copy fill expand masked_fill native_dropout native_dropout_backward bernoulli", _aligned),
    **_each("empty_like zeros_like ones_like full_like rand_like randn_like floor_divide", _aligned),
    **_each(
        "gelu gelu_backward silu silu_backward elu elu_backward leaky_relu leaky_relu_backward mish_backward", _aligned
    ),
    **_each("softplus softplus_backward hardtanh hardtanh_backward hardswish hardswish_backward", _aligned),
    **_each("hardsigmoid hardsigmoid_backward softshrink softshrink_backward hardshrink hardshrink_backward", _aligned),
    **_each("mish celu threshold detach", _aligned),
    **_each("_log_softmax _log_softmax_backward_data", _aligned),
    **_each("_softmax _safe_softmax _softmax_backward_data cumsum glu glu_backward", _along),
    **_each("slice slice_backward slice_scatter split split_with_sizes unsafe_split", _along),
    **_each("tril triu", lambda node: _aligned(node, *_dims(node)[-2:])),
    **_each("log_sigmoid_forward log_sigmoid_backward", _with_scratch),
    **_each("flip roll", _reordering),
    "repeat": _repeat,
    "cat": _cat,
    **_each("t transpose", _permutation(_swapped)),
    "permute": _permutation(lambda node: ops.literal(node, 1)),
    **_each("select unbind", _drops_dim),
    **_each("stack select_backward select_scatter", _adds_dim),
    **_each("sum mean amax amin logsumexp linalg_vector_norm var var_mean", _reduction),
    **_each("mm addmm bmm baddbmm", _product),
    **_each("_grouped_mm grouped_mm_fallback", _grouped_product),
    "grouped_mm_fallback_backward": _grouped_product_backward,
    **_each("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward", _norm),
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    **dict.fromkeys((*NLL_LOSSES, *NLL_LOSS_BACKWARDS), _nll_loss),
    "constant_pad_nd": _padding,
    **_each("index_select index_add index_copy", _index_select),
    **_each("index index_put", _index),
}


def signature(node: fx.Node) -> Signature | None:
    if node.op == "placeholder" or not hasattr(node.target, "tags") or ops.defined_sizes(node):
        return None
    if not all(is_tensor(each) for each in node.all_input_nodes):
        return None
    if rule := SIGNATURES.get(ops.name_of(node)):
        return rule(node)
    if is_attention(node):
        return _attention(node)
    return _aligned(node) if is_tensor(node) and _is_pointwise(node) else None


def _is_pointwise(node: fx.Node) -> bool:
    """Overloads that take a number often lack their siblings' tag. `max` and `min` also have overloads that reduce."""
    target: Any = node.target
    if torch.Tag.pointwise in target.tags:
        return True
    siblings = (getattr(target.overloadpacket, name) for name in target.overloadpacket.overloads())
    keeps_shape = any(shape(each) == shape(node) for each in node.all_input_nodes)
    return keeps_shape and any(torch.Tag.pointwise in each.tags for each in siblings)
