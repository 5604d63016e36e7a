"""The memory that a kernel allocates and frees again while it runs, beside its inputs and outputs.

Programs do not know strides, nor which library will run an op, so a rule that is in doubt counts the larger case.
The workspaces of cuBLAS and cuDNN are left to the device's reserve.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import fx

from autopar.cost_models.compute import cpu_attention_rows
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.sizes import Sizes
from autopar.ir import ops
from autopar.ir.facts import TensorType, facts, tensor_types
from autopar.ir.work import tile_rows

_INDEX_BYTES = torch.int64.itemsize
_CHANNEL_BLOCK = 16
"""oneDNN pads channels to the width of a vector register."""
_RESTRIDING = {"t", "transpose", "permute", "expand", "slice", "select", "split", "split_with_sizes", "unbind"}


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def wide_itemsize(self) -> int:
        """Of the type that sums of its elements are kept in."""
        return max(self.dtype.itemsize, 4)


@dataclass(frozen=True)
class _Call:
    """A node at concrete sizes."""

    node: fx.Node
    sizes: Sizes
    threads: int

    def tensor(self, node: fx.Node) -> _Tensor:
        first = tensor_types(facts(node).value)[0]
        return _Tensor(tuple(map(self.sizes, first.shape)), first.dtype)

    def input(self, position: int) -> _Tensor:
        return self.tensor(ops.operand(self.node, position))

    @property
    def output(self) -> _Tensor:
        return self.tensor(self.node)

    @property
    def inputs(self) -> list[fx.Node]:
        return [each for each in self.node.all_input_nodes if isinstance(facts(each).value, TensorType)]


Rule = Callable[[_Call], int]


def _views(node: fx.Node) -> list[fx.Node]:
    return [node, *_views(ops.operand(node))] if ops.is_view(node) else []


def _contiguous_copies(call: _Call) -> int:
    strided = (each for each in call.inputs if any(ops.name_of(view) in _RESTRIDING for view in _views(each)))
    return sum(call.tensor(each).nbytes for each in strided)


def _casts(call: _Call) -> int:
    """A CPU converts whole operands to their common type before it computes."""
    inputs = [call.tensor(each) for each in call.inputs]
    if ops.name_of(call.node) in ("where", "masked_fill"):
        inputs = [each for each in inputs if each.dtype != torch.bool]
    common = call.output.dtype
    if common == torch.bool:
        common = reduce(torch.promote_types, (each.dtype for each in inputs if each.shape), common)
    return sum(each.numel * common.itemsize for each in inputs if each.dtype != common)


def _reduction(call: _Call) -> int:
    """The input is converted to the result's type, and a mean of 16-bit floats to 32 bits."""
    source, output = call.input(0), call.output
    if ops.name_of(call.node) == "mean" and output.dtype.itemsize < 4:
        return (source.numel + output.numel) * output.wide_itemsize
    return source.numel * output.dtype.itemsize if source.dtype != output.dtype else 0


def _product(call: _Call) -> int:
    """BLAS takes transposed operands as they are, but not broadcast ones. Sums of 16-bit floats are kept in 32."""

    def is_broadcast(view: fx.Node) -> bool:
        return ops.name_of(view) == "expand" and facts(view).value != facts(ops.operand(view)).value

    copies = sum(call.tensor(each).nbytes for each in call.inputs if any(map(is_broadcast, _views(each))))
    output = call.output
    return copies + (math.prod(output.shape[-2:]) * output.wide_itemsize if output.dtype.itemsize < 4 else 0)


def _safe_softmax(call: _Call) -> int:
    """It marks the scores that are minus infinity, and the rows that hold nothing else."""
    scores = call.input(0)
    rows = scores.numel // max(scores.shape[ops.literal(call.node, 1)], 1) if scores.shape else 1
    return max(scores.numel + rows, _contiguous_copies(call))


def _attention(call: _Call) -> int:
    """Each thread has a tile of scores, and in backward one of their gradients too."""
    is_backward = ops.name_of(call.node).endswith("backward")
    query, key = (call.tensor(ops.argument(call.node, name)) for name in ("query", "key"))
    length, width = query.shape[-2:]
    rows = cpu_attention_rows(length)
    tiles = rows * min(key.shape[-2], 512) * (2 if is_backward else 1)
    per_thread = (tiles + rows * (width + 2)) * query.wide_itemsize
    if query.dtype.itemsize >= 4:
        return call.threads * per_thread
    # 16-bit floats have the tiles in both types, and keys and values repacked, or their gradients in 32 bits.
    whole = (query.numel + 2 * key.numel) * query.wide_itemsize if is_backward else 2 * key.nbytes
    return call.threads * (per_thread + tiles * query.dtype.itemsize) + whole


def _tiled_attention(call: _Call) -> int:
    """A tile's mask, as flags and as numbers, and one sample's results for it. Backward sums in 32 bits or more."""
    key = call.tensor(ops.argument(call.node, "key"))
    is_narrow_backward = ops.name_of(call.node).endswith("backward") and key.dtype.itemsize < 4
    results = 3 * key.nbytes // key.shape[0] + 2 * key.numel * key.wide_itemsize * is_narrow_backward
    return _attention(call) + 2 * tile_rows(True) * key.shape[2] * (1 + key.dtype.itemsize) + results


def _blocked_bytes(tensor: _Tensor, *dims: int) -> int:
    padded = (size + -size % _CHANNEL_BLOCK if dim in dims else size for dim, size in enumerate(tensor.shape))
    return math.prod(padded) * tensor.dtype.itemsize


def _convolution(call: _Call) -> int:
    """oneDNN works on copies in its own layout. ATen's fallback unfolds the input into a matrix."""
    node, is_backward = call.node, ops.name_of(call.node).endswith("backward")
    source, weight = (call.tensor(ops.argument(node, name)) for name in ("input", "weight"))
    output = call.input(0) if is_backward else call.output
    batch, groups, kernel = source.shape[0], ops.argument(node, "groups"), math.prod(weight.shape[2:])
    is_strided = any(each != 1 for each in ops.argument(node, "stride"))
    is_pointwise = kernel == 1 and not is_strided and not any(ops.argument(node, "padding"))
    if is_pointwise and groups == 1 and (source.dtype == torch.float64 or (call.threads == 1 and batch < 16)):
        return _contiguous_copies(call)
    positions = math.prod((source if ops.argument(node, "transposed") else output).shape[2:])
    unfolded = batch * positions * weight.shape[1] * kernel * source.dtype.itemsize
    # Groups are run one by one and concatenated.
    unfolded += (groups > 1) * (source.nbytes + output.nbytes + weight.nbytes)
    if source.dtype == torch.float64:
        return _contiguous_copies(call) + unfolded

    blocked_source, blocked_output = _blocked_bytes(source, 1), _blocked_bytes(output, 1)
    blocked_weight = _blocked_bytes(weight, 0, 1) if groups == 1 else _blocked_bytes(weight, 0)
    # An image's colour channels are read in place, and a strided input is compacted one sample per thread.
    copied_source = blocked_source if source.shape[1] > 3 else 0
    compacted = call.threads * blocked_source // max(batch, 1) if is_strided and copied_source else 0
    operands = copied_source + blocked_weight + blocked_output + compacted
    if not is_backward:
        blocked = max(operands - output.nbytes, blocked_output)
    else:
        blocked = operands + (call.threads - 1) * blocked_weight
        if ops.argument(node, "output_mask")[0]:
            blocked = max(blocked, (1 + is_strided) * blocked_source)
    may_fall_back = batch == 1 or source.dtype != torch.float32
    return _contiguous_copies(call) + max(blocked, unfolded if may_fall_back else 0)


def _layer_norm_backward(call: _Call) -> int:
    """Each thread sums the gradients of weight and bias by itself."""
    width = math.prod(map(call.sizes, ops.argument(call.node, "normalized_shape")))
    return _contiguous_copies(call) + 2 * call.threads * width * call.input(0).wide_itemsize


def _channel_statistics(call: _Call) -> int:
    """Batch norm has a scale and a shift per channel, and sums per thread."""
    source = call.input(0)
    return 2 * (1 + call.threads) * source.shape[1] * source.wide_itemsize


def _local_indices(position: int) -> Rule:
    """The kernels for a split vocabulary shift the indices, and build masks of those that are on other ranks."""
    return lambda call: call.input(position).numel * (2 * _INDEX_BYTES + 4)


def _chunked_loss(call: _Call) -> int:
    """A chunk's scores before and after the log-softmax, and a 16-bit product before it is added to the gradient."""
    hidden, weight = call.input(0), call.input(1)
    dtype, rows = ops.literal(call.node, -3), min(ops.literal(call.node, -2), hidden.shape[0])
    scores = rows * weight.shape[1] * (dtype.itemsize + max(dtype.itemsize, hidden.dtype.itemsize))
    narrow = weight.numel * (2 + 4) if hidden.dtype.itemsize < 4 else 0
    return scores + narrow + hidden.shape[0] * (1 + _INDEX_BYTES) + 2 * rows * hidden.shape[1] * hidden.wide_itemsize


_ON_ANY_DEVICE: dict[str, Rule] = {
    "_safe_softmax": _safe_softmax,
    "logsumexp": lambda call: call.input(0).nbytes + 2 * call.output.nbytes,
    "split_embedding": _local_indices(2),
    "split_embedding_backward": lambda call: _local_indices(2)(call) + _contiguous_copies(call),
    "split_nll_loss": lambda call: _local_indices(2)(call) + _contiguous_copies(call),
    "split_nll_loss_backward": lambda call: _local_indices(3)(call) + _contiguous_copies(call),
    "chunked_cross_entropy": _chunked_loss,
    "split_mean": lambda call: call.output.nbytes,
    **dict.fromkeys(
        (
            *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
            *("native_layer_norm", "embedding_dense_backward", "nll_loss_forward"),
        ),
        _contiguous_copies,
    ),
}
_ON_CPU: dict[str, Rule] = _ON_ANY_DEVICE | {
    # The mask is converted to the input's type, and in backward the scale is a second step.
    "native_dropout": lambda call: call.output.nbytes,
    "native_dropout_backward": lambda call: call.output.nbytes,
    "native_batch_norm": _channel_statistics,
    "_native_batch_norm_legit_functional": _channel_statistics,
    "native_batch_norm_backward": lambda call: call.input(0).nbytes + _channel_statistics(call),
    "native_layer_norm_backward": _layer_norm_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention,
    "tiled_attention": _tiled_attention,
    "tiled_attention_backward": _tiled_attention,
    "mask_blocks": lambda call: 6 * tile_rows(True) * call.sizes(ops.literal(call.node)[2]),
    "convolution": _convolution,
    "convolution_backward": _convolution,
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
    **dict.fromkeys(("sum", "mean", "cumsum"), _reduction),
}


def _rule(node: fx.Node, cluster: Cluster) -> Rule | None:
    if node.op != "call_function" or not (outputs := tensor_types(facts(node).value)):
        return None
    if cluster.backend != "gloo":
        return _ON_ANY_DEVICE.get(ops.name_of(node))
    if rule := _ON_CPU.get(ops.name_of(node)):
        return rule
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return None
    inputs = (each for source in node.all_input_nodes for each in tensor_types(facts(source).value))
    return _casts if any(each.dtype != outputs[0].dtype for each in inputs) else None


def kernel_scratch_bytes(node: fx.Node, cluster: Cluster, sizes: Sizes) -> int:
    rule = _rule(node, cluster)
    return rule(_Call(node, sizes, cluster.device.threads)) if rule else 0
