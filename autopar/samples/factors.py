"""Which dimensions of an op's tensors go together, as in an einsum: `mm` is `ik,kj->ij`.

Positions along a factor are computed apart from each other, unless the results lack it or it is listed in `across`.
None marks a dimension that the op treats as space or time, and that therefore cannot be the samples'.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import TensorType, facts, tensor_types

Factors: TypeAlias = Sequence[Hashable | None]

ROWS = "rows"
"""The factor of rows that were selected or sorted: each is of one sample, but which one depends on the data."""
RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze"})
NLL_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
FILLS = frozenset({"empty", "empty_strided", "zeros", "ones", "full", "scalar_tensor", "rand", "randn", "randint"})
FILLS |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
FILLS |= {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"}
"""These read no tensor's values, and treat all positions alike."""


@dataclass(frozen=True)
class Rule:
    inputs: Sequence[tuple[Any, Factors]]
    """An argument that is not a node is passed over. A tensor that is not listed must not have samples."""
    outputs: Sequence[Factors | None]
    """None for a result that only backward reads."""
    across: Collection[Hashable] = ()
    """Factors that the results keep, although each position reads the others."""
    selected: Collection[Hashable] = ()
    """Factors that become `ROWS`, or come from it."""
    is_guess: bool = False


def shape(node: Any) -> tuple[Any, ...]:
    return facts(node).value.shape


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and isinstance(facts(argument).value, TensorType)


def _dims(node: Any) -> list[Any]:
    return list(range(len(shape(node))))


def _result_dims(node: fx.Node) -> list[Any]:
    return list(range(len(tensor_types(facts(node).value)[0].shape)))


def _result_count(node: fx.Node) -> int:
    value = facts(node).value
    return len(value) if isinstance(value, tuple) else 1


def _dim(node: fx.Node, of: Any) -> int:
    return ops.argument(node, "dim", 0) % max(1, len(shape(of)))


def _with(factors: Factors, dim: int, factor: Any) -> list[Any]:
    return [factor if position == dim else each for position, each in enumerate(factors)]


def _broadcast(argument: Any, factors: Factors) -> tuple[Any, Factors]:
    sizes = shape(argument) if is_tensor(argument) else ()
    aligned = factors[len(factors) - len(sizes) :]
    return argument, [None if size == 1 else each for size, each in zip(sizes, aligned, strict=True)]


def _aligned(node: fx.Node, across: Collection[int] = ()) -> Rule:
    factors = _result_dims(node)
    return Rule([_broadcast(each, factors) for each in node.all_input_nodes], [factors] * _result_count(node), across)


def _first_aligned(node: fx.Node) -> Rule:
    return Rule([(node.args[0], _dims(node.args[0]))], [_dims(node.args[0])])


def _along(node: fx.Node) -> Rule:
    return _aligned(node, [_dim(node, node.args[0])])


def _reordering(node: fx.Node) -> Rule:
    return _aligned(node, [each % max(1, len(shape(node))) for each in ops.argument(node, "dims") or _dims(node)])


def _joining(node: fx.Node) -> Rule:
    """`cat`, `split` and `repeat` may handle whole runs of the samples, as for two views of each."""
    factors = _result_dims(node)
    inputs: list[Any] = [(each, factors[len(factors) - len(shape(each)) :]) for each in node.all_input_nodes]
    if ops.name_of(node) == "repeat":
        inputs = [_broadcast(node.args[0], factors)]
    return Rule(inputs, [factors] * _result_count(node))


def _padding(node: fx.Node) -> Rule:
    widths = list(ops.literal(node, 1))
    factors = [None if any(widths[2 * (len(shape(node)) - 1 - dim) :][:2]) else dim for dim in _dims(node)]
    return Rule([(node.args[0], factors)], [factors])


def _triangle(node: fx.Node) -> Rule:
    return _aligned(node, _dims(node)[-2:])


def _restriding(node: fx.Node) -> Rule:
    """Pooling to one pixel ends by giving its result the strides of `channels_last`."""
    sizes, strides = shape(node), ops.literal(node, 2)
    is_pixel = sizes == shape(node.args[0]) and set(sizes[2:]) == {1} and list(strides[:2]) == [sizes[1], 1]
    return _aligned(node) if is_pixel else _guess(node)


def _transposition(node: fx.Node) -> Rule:
    order = _dims(node)
    if ops.name_of(node) == "permute":
        order = [each % len(order) for each in ops.literal(node, 1)]
    elif order:
        left, right = (ops.literal(node, 1), ops.literal(node, 2)) if node.args[1:] else (0, -1)
        order[left], order[right] = order[right], order[left]
    return Rule([(node.args[0], _dims(node))], [order])


def _drops_dim(node: fx.Node) -> Rule:
    factors, dim = _dims(node.args[0]), _dim(node, node.args[0])
    kept = factors[:dim] + factors[dim + 1 :]
    return Rule([(node.args[0], _with(factors, dim, None))], [kept] * _result_count(node))


def _adds_dim(node: fx.Node) -> Rule:
    dim = _dim(node, node)
    factors = _with(_dims(node), dim, None)
    lower = factors[:dim] + factors[dim + 1 :]
    inputs = [(each, factors if len(shape(each)) == len(factors) else lower) for each in node.all_input_nodes]
    return Rule(inputs, [factors])


def _unfold(node: fx.Node) -> Rule:
    dim = ops.literal(node, 1) % max(1, len(shape(node.args[0])))
    factors = _with(_dims(node.args[0]), dim, None)
    return Rule([(node.args[0], factors)], [[*factors, None]])


def _reduction(node: fx.Node) -> Rule:
    if len(node.all_input_nodes) > 1:
        return _aligned(node)  # `max` and `min` of two tensors.
    factors, given = _dims(node.args[0]), ops.argument(node, "dim")
    reduced = [each % max(1, len(factors)) for each in ([given] if isinstance(given, int) else given or factors)]
    kept = [None if each in reduced else each for each in factors]
    if not ops.argument(node, "keepdim"):
        kept = [each for each in kept if each is not None]
    return Rule([(node.args[0], factors)], [kept] * _result_count(node))


def _product(node: fx.Node) -> Rule:
    *addend, left, right = node.args
    batch = "b" * (len(shape(left)) - 2)
    rows, columns = "i" * (len(shape(left)) > 1), "j" * (len(shape(right)) > 1)
    result = batch + rows + columns
    inputs = [(left, batch + rows + "k"), (right, batch + "k" + columns)]
    return Rule(inputs + [_broadcast(each, result) for each in addend], [result])


def _distances(node: fx.Node) -> Rule:
    batch = _dims(node)[:-2]
    inputs = [_broadcast(node.args[0], [*batch, "i", None]), _broadcast(node.args[1], [*batch, "j", None])]
    return Rule(inputs, [[*batch, "i", "j"]])


def _leading(count: Callable[[fx.Node], int], operands: int = 1) -> Callable[[fx.Node], Rule]:
    """Keeps the first `count` dimensions of the first operands apart, and works on the others."""

    def rule(node: fx.Node) -> Rule:
        def factors(sizes: Sequence[Any]) -> Factors:
            return [dim if dim < count(node) else None for dim in range(len(sizes))]

        value = facts(node).value
        results = value if isinstance(value, tuple) else (value,)
        rank = len(results[0].shape)
        outputs = [factors(each.shape) if each and len(each.shape) == rank else None for each in results]
        return Rule([(each, factors(shape(each))) for each in node.args[:operands]], outputs)

    return rule


def _all_but(trailing: int) -> Callable[[fx.Node], Rule]:
    return _leading(lambda node: len(shape(node.args[0])) - trailing)


def _attention(node: fx.Node) -> Rule:
    apart = ["b", "h", None, None]
    masks = [ops.argument(node, name) for name in ("attn_mask", "attn_bias")]
    inputs = [_broadcast(each, apart) for each in (*node.args[:3], *masks)]
    return Rule(inputs, [apart, *[None] * (_result_count(node) - 1)])


def _batch_norm(node: fx.Node) -> Rule:
    factors = _dims(node.args[0])
    per_channel = [(each, [1]) for each in node.all_input_nodes if each is not node.args[0]]
    trains = ops.argument(node, "training", "no_training" not in ops.name_of(node) and "no_update" not in node.name)
    across = [dim for dim in factors if dim != 1] if trains else []
    return Rule([(node.args[0], factors), *per_channel], [factors, *[None] * (_result_count(node) - 1)], across)


def _recurrent(node: fx.Node) -> Rule:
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


def _embedding(node: fx.Node) -> Rule:
    tokens = _dims(node.args[1])
    return Rule([(node.args[1], tokens)], [[*tokens, None]])


def _class_loss(node: fx.Node) -> Rule:
    scores, rows = node.args[0], _dims(node.args[1])
    factors = [*rows[:1], "class", *rows[1:]][-len(shape(scores)) :]
    inputs = [(scores, factors), (node.args[1], rows), (ops.argument(node, "weight"), ["class"])]
    result = rows if ops.argument(node, "reduction") == 0 else []
    return Rule(inputs, [result, *[None] * (_result_count(node) - 1)])


def _elementwise_loss(node: fx.Node) -> Rule:
    factors = list(range(max(len(shape(each)) for each in node.all_input_nodes)))
    inputs = [_broadcast(each, factors) for each in node.all_input_nodes]
    return Rule(inputs, [factors if ops.argument(node, "reduction") == 0 else []])


def _gather(node: fx.Node) -> Rule:
    factors = _dims(node)
    source = _with(_dims(node.args[0]), _dim(node, node.args[0]), "picked")
    return Rule([(node.args[0], source), (ops.argument(node, "index"), factors)], [factors])


def _scatter(node: fx.Node) -> Rule:
    factors, dim = _dims(node), _dim(node, node)
    updates = [(each, _with(factors, dim, "picked")) for each in node.all_input_nodes if each is not node.args[0]]
    return Rule([(node.args[0], factors), *updates], [factors], [dim])


def _masked_scatter(node: fx.Node) -> Rule:
    return Rule([_broadcast(each, _dims(node)) for each in node.args[:2]], [_dims(node)])


def _selection(node: fx.Node) -> Rule:
    """`masked_select` and `nonzero`."""
    factors = list(range(max(len(shape(each)) for each in node.all_input_nodes)))
    inputs = [_broadcast(each, factors) for each in node.all_input_nodes]
    return Rule(inputs, [[ROWS, None][: len(shape(node))]], selected=factors)


def _sort(node: fx.Node) -> Rule:
    if not _routes(node):
        return _aligned(node, [ops.argument(node, "dim") % max(1, len(shape(node.args[0])))])
    return Rule([(node.args[0], ["token"])], [[ROWS], [ROWS]], selected=["token"])


def _routes(sort: fx.Node) -> bool:
    """Whether it only puts each expert's tokens next to each other, for a grouped product."""

    def is_counted(node: fx.Node) -> bool:
        casts = (each for each in node.users if ops.name_of(each) in ("getitem", "_to_copy"))
        return any(map(counts_groups, node.users)) or any(map(is_counted, casts))

    return ops.name_of(sort) == "sort" and len(shape(sort.args[0])) == 1 and is_counted(sort)


def counts_groups(node: fx.Node) -> bool:
    """Whether it counts the rows of a grouped product's groups, which changes no row's result."""

    def only_delimits(each: fx.Node) -> bool:
        if ops.name_of(each) in ("cumsum", "_to_copy"):
            return all(map(only_delimits, each.users))
        return "grouped_mm" in ops.name_of(each)

    return ops.name_of(node) in ("histc", "bincount") and all(map(only_delimits, node.users))


def _grouped_product(node: fx.Node) -> Rule:
    if len(shape(node)) != 2 or len(shape(node.args[0])) != 2:
        return _guess(node)
    return Rule([(node.args[0], ["i", None])], [["i", None]])


def _counts_up(index: fx.Node, size: Any) -> int | None:
    """If `index` is `arange(size)` in some shape, the dimension in which it counts."""
    source = index
    while ops.name_of(source) in RESHAPES or ops.name_of(source) in ("_to_copy", "clone", "expand"):
        if ops.name_of(source) == "expand" and source is not index:
            return None
        source = ops.operand(source)
    if ops.name_of(source) != "arange" or shape(source) != (size,) or source.args[:-1] not in ((), (0,), (0, size)):
        return None
    unexpanded = shape(index.args[0] if ops.name_of(index) == "expand" else index)
    dims = [dim for dim, each in enumerate(unexpanded) if each != 1]
    return dims[0] - len(unexpanded) if len(dims) == 1 else None


def _row_numbers(index: fx.Node) -> tuple[fx.Node, int] | None:
    """If `index` lists positions that `nonzero` or a router's sort found: in which tensor and dimension."""
    if index.target is operator.getitem and ops.literal(index) == 1 and _routes(ops.operand(index)):
        return ops.operand(ops.operand(index)), 0
    column = 0
    if ops.name_of(index) == "select":
        index, column = ops.operand(index), ops.literal(index, 2)
    elif index.target is operator.getitem and ops.name_of(ops.operand(index)) == "unbind":
        index, column = ops.operand(ops.operand(index)), ops.literal(index)
    while ops.name_of(index) in RESHAPES or ops.name_of(index) == "t":
        index = ops.operand(index)
    return (ops.operand(index), column) if ops.name_of(index) == "nonzero" else None


def _indexing(source: fx.Node, indices: Sequence[Any], picked: Any) -> tuple[list[Any], Rule]:
    """For `source[indices]`: the factors of `source`, and a rule over the indices whose output is what they pick."""
    factors, selected = _dims(source), []
    inputs: list[Any] = []
    widths = [len(shape(each)) if each and facts(each).value.dtype is torch.bool else 1 for each in indices]
    starts = [sum(widths[:position]) for position in range(len(indices))]
    given = [(each, start, width) for each, start, width in zip(indices, starts, widths, strict=True) if each]
    used = [dim for _, start, width in given for dim in range(start, start + width)]
    count = max(1 if facts(each).value.dtype is torch.bool else len(shape(each)) for each, _, _ in given)
    common: list[Any] = [("index", dim) for dim in range(count)]
    for index, start, width in given:
        origin = _row_numbers(index)
        is_repeated = ops.name_of(index) == "floor_divide" and _row_numbers(ops.operand(index))
        if facts(index).value.dtype is torch.bool:
            inputs.append((index, factors[start : start + width]))
            selected += factors[start : start + width]
        elif origin or is_repeated:
            selected.append(start)
            inputs.append((index, [ROWS]))
            if origin:
                inputs.append((origin[0], _with([("found", dim) for dim in _dims(origin[0])], origin[1], start)))
                selected += [("found", dim) for dim in _dims(origin[0])]
        elif (dim := _counts_up(index, shape(source)[start])) is not None:
            factors[start] = common[dim]
        else:
            factors[start] = "picked"
            inputs.append(_broadcast(index, common))
    if selected and common:
        renamed = {common[-1]: ROWS}
        inputs = [(each, [renamed.get(factor, factor) for factor in own]) for each, own in inputs]
        common[-1] = ROWS
    rest = [dim for dim in _dims(source) if dim not in used]
    place = used[0] if used == list(range(used[0], used[-1] + 1)) else 0
    result = [*rest[:place], *common, *rest[place:]]
    return factors, Rule([*inputs, _broadcast(picked, result)], [result], selected=selected)


def _indices(node: fx.Node) -> list[Any]:
    if ops.name_of(node) in ("index", "_unsafe_index", "index_put"):
        return ops.literal(node, 1)
    return [*[None] * _dim(node, node.args[0]), ops.argument(node, "index")]


def _index(node: fx.Node) -> Rule:
    factors, rule = _indexing(ops.operand(node), _indices(node), None)
    if len(rule.outputs[0] or ()) != len(shape(node)):
        return _guess(node)
    return Rule([(node.args[0], factors), *rule.inputs], rule.outputs, selected=rule.selected)


def _index_put(node: fx.Node) -> Rule:
    values = ops.argument(node, "values") or ops.argument(node, "source")
    factors, rule = _indexing(ops.operand(node), _indices(node), values)
    # What is filled and then overwritten, as `empty_like(rows)` is, has no order of its own.
    target = [] if ops.name_of(ops.operand(node)) in FILLS else [(node.args[0], factors)]
    return Rule([*target, *rule.inputs], [factors], ["picked"], rule.selected)


def _guess(node: fx.Node) -> Rule:
    """An op that is not in the table presumably keeps the dimensions whose place and size it keeps."""
    value = facts(node).value
    results = value if isinstance(value, tuple) else (value,)
    first = next((each.shape for each in tensor_types(value)), ())

    def factors(sizes: Sequence[Any]) -> Factors:
        return [dim if first[dim : dim + 1] == (size,) else "other" for dim, size in enumerate(sizes)]

    inputs = [
        (each, factors(shape(each)))
        for each in node.all_input_nodes
        if is_tensor(each) and (each.op != "placeholder" or facts(each).dp == "split")
    ]
    outputs = [factors(each.shape) if isinstance(each, TensorType) else None for each in results]
    return Rule(inputs, outputs, range(len(first)), is_guess=True)


def _each(names: str, rule: Callable[[fx.Node], Rule]) -> dict[str, Callable[[fx.Node], Rule]]:
    return dict.fromkeys(names.split(), rule)


_RULES = {
    **_each("_to_copy alias detach clone copy fill expand masked_fill floor_divide where complex polar", _aligned),
    **_each("native_dropout bernoulli normal uniform exponential _prelu_kernel rrelu_with_noise_functional", _aligned),
    **_each("gelu silu elu leaky_relu softplus hardtanh hardswish hardsigmoid softshrink hardshrink", _aligned),
    **_each("mish celu threshold zero _conj", _aligned),
    **_each("log_sigmoid_forward bucketize isin", _first_aligned),
    **_each("_softmax _safe_softmax _log_softmax cumsum cumprod cummax cummin logcumsumexp glu", _along),
    **_each("sort topk", _sort),
    **_each("flip roll", _reordering),
    **_each("tril triu", _triangle),
    **_each("cat repeat slice slice_scatter split split_with_sizes unsafe_split unsafe_split_with_sizes", _joining),
    **_each("constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d", _padding),
    **_each("replication_pad1d replication_pad2d replication_pad3d", _padding),
    **_each("t transpose permute", _transposition),
    **_each("select unbind", _drops_dim),
    **_each("stack select_scatter", _adds_dim),
    "unfold": _unfold,
    "as_strided": _restriding,
    **_each("sum nansum mean prod amax amin max min argmax argmin any all count_nonzero median", _reduction),
    **_each("logsumexp linalg_vector_norm norm var std var_mean std_mean", _reduction),
    **_each("mm addmm bmm baddbmm mv addmv dot", _product),
    "_cdist_forward": _distances,
    **_each("_grouped_mm grouped_mm_fallback", _grouped_product),
    **_each("convolution native_group_norm im2col col2im channel_shuffle", _leading(lambda node: 1)),
    **_each("grid_sampler_2d grid_sampler_3d", _leading(lambda node: 1, operands=2)),
    **_each("upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d multinomial", _all_but(1)),
    **_each("max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d", _all_but(2)),
    **_each("upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d", _all_but(2)),
    **_each("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", _all_but(2)),
    **_each("max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d", _all_but(3)),
    **_each("upsample_nearest3d upsample_trilinear3d pixel_shuffle pixel_unshuffle", _all_but(3)),
    **_each("_fft_r2c _fft_c2r _fft_c2c", _leading(lambda node: min(ops.argument(node, "dim")))),
    **_each(
        "native_layer_norm _fused_rms_norm",
        _leading(lambda node: len(shape(node.args[0])) - len(ops.argument(node, "normalized_shape"))),
    ),
    **_each("mkldnn_rnn_layer _cudnn_rnn", _recurrent),
    "embedding": _embedding,
    **dict.fromkeys((*NLL_LOSSES, "multi_margin_loss"), _class_loss),
    **_each("mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy", _elementwise_loss),
    "binary_cross_entropy_with_logits": _elementwise_loss,
    "gather": _gather,
    "masked_scatter": _masked_scatter,
    **_each("scatter scatter_add scatter_reduce", _scatter),
    **_each("masked_select nonzero", _selection),
    **_each("index _unsafe_index index_select", _index),
    **_each("index_put index_add index_copy index_fill", _index_put),
}


def rule_of(node: fx.Node) -> Rule:
    """For any ATen op but a reshape, which regroups dimensions."""
    name = ops.name_of(node)
    if name in FILLS:
        return _first_aligned(node) if name.endswith("_like") else Rule([], [_dims(node)])
    if name in _RULES:
        return _RULES[name](node)
    if "batch_norm" in name:
        return _batch_norm(node)
    if name.startswith("_scaled_dot_product"):
        return _attention(node)
    return _aligned(node) if _is_pointwise(node) else _guess(node)


def _is_pointwise(node: fx.Node) -> bool:
    """Overloads that take a number often lack their siblings' tag."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet is None or not is_tensor(node):
        return False
    return any(torch.Tag.pointwise in getattr(packet, name).tags for name in packet.overloads())
