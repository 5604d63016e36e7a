"""What the passes and the cost model know of each op. To teach them another, add its name to one entry.

Whether an ATen op is a view, random or pointwise comes from torch. An op that has no entry and is not pointwise is
never split, is taken to mix the samples of a batch, and is priced by torch's FLOP counter or else by its bytes.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from autopar.ir import factors, index_factors, ops, work
from autopar.ir.factors import Rule
from autopar.ir.facts import Size, facts, is_tensor, shape


@dataclass(frozen=True)
class Op:
    factors: Callable[[fx.Node], Rule] = factors.guess
    """Which of its dimensions go together."""
    splits: bool | Callable[[fx.Node], Rule] = False
    """Whether it can run on the parts of split tensors. A rule here takes the place of `factors` for that."""
    flops: Callable[[fx.Node], Size] | None = None
    """Of its matrix products. An op without any is bound by memory."""
    moved_bytes: Callable[[fx.Node], Size] = work.all_bytes
    linear_in: Literal["first", "either", "all"] | None = None
    """The operands that may be partial sums: the first, any one, or all at once."""
    is_fusible: bool = False
    """Whether a kernel compiler should fuse it with its neighbours, as it does pointwise ops."""
    is_attention: bool = False


OPS: dict[str, Op] = {}
"""By name, without namespace or overload."""


def _enter(names: str, rule: Callable[[fx.Node], Rule] = factors.guess, **traits: Any) -> None:
    for name in names.split():
        assert name not in OPS, f"{name} has two entries"
        OPS[name] = Op(rule, **traits)


# Elementwise.
_enter("add sub", factors.aligned, splits=True, linear_in="all")
_enter("mul", factors.aligned, splits=True, linear_in="either")
_enter("alias expand neg div tanh_backward sigmoid_backward", factors.aligned, splits=True, linear_in="first")
_enter("threshold_backward", factors.aligned, splits=True, linear_in="first")
_enter("_to_copy clone silu_backward gelu_backward", factors.aligned, splits=True, linear_in="first", is_fusible=True)
_enter("where native_dropout_backward", factors.aligned, splits=True, is_fusible=True)
_enter("detach copy fill masked_fill floor_divide native_dropout bernoulli", factors.aligned, splits=True)
_enter("gelu silu elu elu_backward leaky_relu leaky_relu_backward mish mish_backward", factors.aligned, splits=True)
_enter("softplus softplus_backward hardtanh hardtanh_backward celu threshold", factors.aligned, splits=True)
_enter("hardswish hardswish_backward hardsigmoid hardsigmoid_backward", factors.aligned, splits=True)
_enter("softshrink softshrink_backward hardshrink hardshrink_backward", factors.aligned, splits=True)
_enter("complex polar normal uniform exponential _prelu_kernel rrelu_with_noise_functional zero _conj", factors.aligned)
_enter("log_sigmoid_forward log_sigmoid_backward", factors.with_scratch, splits=True)
_enter("bucketize isin", factors.first_aligned)

# New tensors.
_enter("empty empty_strided zeros ones full scalar_tensor rand randn randint", factors.from_nothing)
_enter("new_empty new_empty_strided new_zeros new_ones new_full", factors.from_nothing, moved_bytes=work.output_bytes)
_enter(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like",
    factors.first_aligned,
    splits=True,
    moved_bytes=work.output_bytes,
)

# Rearranging. Reshapes regroup dimensions, which no factors can say.
_enter(" ".join(ops.RESHAPES), linear_in="first")
_enter("t transpose permute", factors.transposition, splits=True, linear_in="first")
_enter("cat", factors.joining, splits=True, linear_in="all", is_fusible=True)
_enter("slice", factors.joining, splits=True, linear_in="first")
_enter("slice_backward", factors.joining, splits=True, linear_in="first", is_fusible=True)
_enter("repeat slice_scatter split split_with_sizes unsafe_split", factors.joining, splits=True)
_enter("unsafe_split_with_sizes", factors.joining)
_enter("select", factors.drops_dim, splits=True, linear_in="first")
_enter("unbind", factors.drops_dim, splits=True)
_enter("stack", factors.adds_dim, splits=True, linear_in="all")
_enter("select_backward", factors.adds_dim, splits=True, linear_in="first")
_enter("select_scatter", factors.adds_dim, splits=True)
_enter("flip roll", factors.reordering, splits=True)
_enter("tril triu", factors.triangle, splits=True)
_enter("constant_pad_nd", factors.padding, splits=True, is_fusible=True)
_enter("reflection_pad1d reflection_pad2d reflection_pad3d", factors.padding)
_enter("replication_pad1d replication_pad2d replication_pad3d", factors.padding)
_enter("unfold", factors.unfold)
_enter("as_strided", factors.restriding)

# Along a dimension.
_enter("sum mean", factors.reduction, splits=True, linear_in="first", is_fusible=True)
_enter("amax", factors.reduction, splits=True, is_fusible=True)
_enter("amin max logsumexp linalg_vector_norm var var_mean", factors.reduction, splits=True)
_enter("nansum prod min argmax argmin any all count_nonzero median norm std std_mean", factors.reduction)
_enter("_softmax _softmax_backward_data", factors.along, splits=True, is_fusible=True)
_enter("_log_softmax _log_softmax_backward_data", factors.log_softmax, splits=True, is_fusible=True)
_enter("_safe_softmax cumsum glu glu_backward", factors.along, splits=True)
_enter("cumprod cummax cummin logcumsumexp", factors.along)
_enter("native_layer_norm native_layer_norm_backward", factors.norm, splits=True, is_fusible=True)
_enter("_fused_rms_norm _fused_rms_norm_backward", factors.norm, splits=True)
_enter("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional", factors.batch_norm)
_enter("_native_batch_norm_legit_no_training _batch_norm_no_update cudnn_batch_norm", factors.batch_norm)
_enter("_batch_norm_with_update_functional miopen_batch_norm", factors.batch_norm)
_enter("native_group_norm im2col col2im channel_shuffle", factors.leading(lambda node: 1))
_enter("_fft_r2c _fft_c2r _fft_c2c", factors.leading(lambda node: min(ops.argument(node, "dim"))))

# Products.
_enter("mm bmm", factors.product, splits=True, flops=work.product_flops("self"), linear_in="either")
_enter("addmm", factors.product, splits=True, flops=work.product_flops("mat1"))
_enter("baddbmm", factors.product, splits=True, flops=work.product_flops("batch1"))
_enter("mv dot", factors.product, flops=work.product_flops("self"))
_enter("addmv", factors.product, flops=work.product_flops("mat"))
_enter(
    "_grouped_mm grouped_mm_fallback grouped_product",
    index_factors.grouped_product,
    splits=index_factors.split_grouped_product,
    flops=work.grouped_product_flops,
)
_enter(
    "grouped_mm_fallback_backward",
    flops=lambda node: 2 * work.grouped_product_flops(node),
)
_enter("convolution", factors.leading(lambda node: 1), flops=work.convolution_flops)
_enter("convolution_backward", flops=work.convolution_flops)
for _kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"):
    _enter(
        f"_scaled_dot_product_{_kernel} _scaled_dot_product_{_kernel}_backward",
        factors.attention,
        splits=True,
        flops=work.attention_flops,
        is_attention=True,
    )
_enter("_cdist_forward", factors.distances)
_enter("mkldnn_rnn_layer _cudnn_rnn", factors.recurrent)

# Images.
_enter("grid_sampler_2d grid_sampler_3d", factors.leading(lambda node: 1, operands=2))
_enter("upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d", factors.all_but(1))
_enter("max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d", factors.all_but(2))
_enter("upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d", factors.all_but(2))
_enter("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", factors.all_but(2))
_enter("max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d", factors.all_but(3))
_enter("upsample_nearest3d upsample_trilinear3d pixel_shuffle pixel_unshuffle", factors.all_but(3))

# Looking up.
_enter("embedding", factors.embedding, splits=True, moved_bytes=work.picked_bytes)
_enter("embedding_dense_backward", factors.embedding_backward, splits=True)
_enter(
    "index", index_factors.indexed, splits=index_factors.split_index, linear_in="first", moved_bytes=work.picked_bytes
)
_enter(
    "index_select",
    index_factors.indexed,
    splits=index_factors.split_index_select,
    linear_in="first",
    moved_bytes=work.picked_bytes,
)
_enter("_unsafe_index", index_factors.indexed, moved_bytes=work.picked_bytes)
_enter("index_put", index_factors.index_put, splits=index_factors.split_index)
_enter("index_add index_copy", index_factors.index_put, splits=index_factors.split_index_select)
_enter("index_fill", index_factors.index_put)
_enter("gather", index_factors.gather, moved_bytes=work.picked_bytes)
_enter("scatter scatter_add scatter_reduce", index_factors.scatter)
_enter("masked_scatter", index_factors.masked_scatter)
_enter("masked_select nonzero", index_factors.selection)
_enter("sort topk", index_factors.sort)
_enter("multinomial", factors.all_but(1))

# Losses.
_enter(" ".join(ops.NLL_LOSSES), factors.class_loss, splits=True, moved_bytes=work.picked_bytes)
_enter(" ".join(ops.NLL_LOSS_BACKWARDS), factors.class_loss_backward, splits=True, is_fusible=True)
_enter("multi_margin_loss", factors.class_loss)
_enter("mse_loss smooth_l1_loss huber_loss soft_margin_loss", factors.elementwise_loss)
_enter("binary_cross_entropy binary_cross_entropy_with_logits", factors.elementwise_loss)

# Bound by memory, with nothing else to know.
_enter("arange linspace eye histc bincount _local_scalar_dense _assert_async native_batch_norm_backward")
_enter("native_group_norm_backward max_pool2d_with_indices_backward avg_pool2d_backward mse_loss_backward")

# Autopar's own.
_enter("gradient write_gradient adopt_gradient write_back", moved_bytes=work.stored_bytes)
_enter("write_product", flops=work.written_product_flops, moved_bytes=work.written_product_bytes)
_enter("chunked_cross_entropy", flops=work.chunked_loss_flops, moved_bytes=work.chunked_loss_bytes)
_enter(
    "tiled_attention tiled_attention_backward",
    splits=factors.attention_in_blocks,
    flops=work.attention_flops,
    is_attention=True,
)
_enter("pack pack_tangent unpack", splits=factors.packing, linear_in="first", moved_bytes=work.picked_bytes)
_enter("positions visible_keys token_numbers with_tokens with_samples_of at_least_one")
_enter("mask_blocks take split_embedding split_nll_loss", moved_bytes=work.picked_bytes)
_enter("pad split_embedding_backward split_nll_loss_backward split_mean row_numbers spread_targets scaled_gradient")

_POINTWISE = Op(factors.aligned, splits=True)
_NO_COMPUTE = Op(moved_bytes=work.no_bytes)
"""Placeholders, and the abstract ops that only name or move a value. Transfers are priced as such."""


def _counted_flops(node: fx.Node) -> Size:
    """Torch's counter takes shapes for tensors. Some of its formulas want real ones, and then nothing is known."""
    formula = flop_registry.get(getattr(node.target, "overloadpacket", None))  # type: ignore[arg-type]
    if formula:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: shape(each) if is_tensor(each) else None)  # type: ignore[arg-type,return-value]
        value = facts(node).value
        with suppress(Exception):
            return formula(*args, **kwargs, out_val=value.shape if is_tensor(node) else value)
    return 0


_UNKNOWN = Op(flops=_counted_flops)


def entry(node: fx.Node) -> Op:
    if known := OPS.get(ops.name_of(node)):
        return known
    if node.op == "placeholder" or ops.is_abstract(node):
        return _NO_COMPUTE
    return _POINTWISE if _is_pointwise(node) else _UNKNOWN


def _is_pointwise(node: fx.Node) -> bool:
    """Overloads that take a number often lack their siblings' tag."""
    if not is_tensor(node) or not hasattr(node.target, "tags"):
        return False
    if torch.Tag.pointwise in node.target.tags:
        return True
    keeps_shape = any(is_tensor(each) and shape(each) == shape(node) for each in node.all_input_nodes)
    return keeps_shape and _has_pointwise_overload(node.target.overloadpacket)  # type: ignore[union-attr]


@cache
def _has_pointwise_overload(packet: Any) -> bool:
    return any(torch.Tag.pointwise in getattr(packet, name).tags for name in packet.overloads())


def split_rule(node: fx.Node) -> Rule | None:
    """How the op runs on split tensors, if it can."""
    op = entry(node)
    if not op.splits or ops.defined_sizes(node) or not all(map(is_tensor, node.all_input_nodes)):
        return None
    return (op.splits if callable(op.splits) else op.factors)(node)


def flops(node: fx.Node) -> Size:
    count = entry(node).flops
    return count(node) if count else 0


def is_heavy(node: fx.Node) -> bool:
    """Whether the node is a product, a convolution or an attention."""
    op = entry(node)
    return op.flops is not None and (op is not _UNKNOWN or flops(node) != 0)


def is_attention(node: fx.Node) -> bool:
    return entry(node).is_attention


def is_priced_blindly(node: fx.Node) -> bool:
    """Whether only its bytes are known, although it may compute much more than it moves."""
    return entry(node) is _UNKNOWN and not ops.is_view(node) and flops(node) == 0
