"""The time of one op: its FLOPs or its memory traffic, whichever takes longer, plus a launch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from autopar.cost_models.hardware import Device
from autopar.cost_models.sizes import Sizes
from autopar.ir import loss_kernels, ops
from autopar.ir.facts import Size, TensorType, facts, tensor_types


@dataclass(frozen=True)
class Work:
    flops: Size = 0
    """Of matrix products and convolutions. Everything else is bound by memory."""
    moved_bytes: Size = 0
    dtype: torch.dtype = torch.float32
    is_attention: bool = False


def _input(node: fx.Node, name: str) -> TensorType:
    return facts(ops.argument(node, name)).value


def _product(left: str) -> Callable[[fx.Node], Size]:
    return lambda node: 2 * facts(node).value.numel * _input(node, left).shape[-1]


def _grouped_product(node: fx.Node) -> Size:
    left, right = (facts(ops.operand(node, position)).value for position in (0, 1))
    return 2 * left.numel * right.shape[-1]


def _convolution(node: fx.Node) -> Size:
    forward = ops.name_of(node) == "convolution"
    output = facts(node).value if forward else _input(node, "grad_output")
    positions = _input(node, "input") if ops.argument(node, "transposed") else output
    products = 1 if forward else sum(ops.argument(node, "output_mask")[:2])
    return 2 * products * positions.numel * math.prod(_input(node, "weight").shape[1:])


def _attention(node: fx.Node) -> Size:
    """Two products forward and five backward, since the scores are computed again; half of each if causal."""
    products = 5 if ops.name_of(node).endswith("backward") else 2
    per_product = _input(node, "query").numel * _input(node, "key").shape[-2]
    return products * per_product * (1 if ops.argument(node, "is_causal") else 2)


def _chunked_loss(node: fx.Node) -> Work:
    """Up to three products. The scores are written or read about eight times."""
    hidden, weight = (facts(ops.operand(node, position)).value for position in (0, 1))
    scores = hidden.shape[0] * weight.shape[1]
    products = 1 + sum(ops.literal(node)[:2])
    return Work(2 * products * scores * weight.shape[0], 8 * scores * ops.literal(node, -3).itemsize, hidden.dtype)


_FLOPS: dict[str, Callable[[fx.Node], Size]] = {
    "mm": _product("self"),
    "bmm": _product("self"),
    "mv": _product("self"),
    "addmm": _product("mat1"),
    "baddbmm": _product("batch1"),
    "_grouped_mm": _grouped_product,
    "grouped_mm_fallback": _grouped_product,
    "convolution": _convolution,
    "convolution_backward": _convolution,
}
_READS_WHAT_IT_WRITES = {"embedding", "index", "index_select", "gather", "nll_loss_forward", "take"}
_READS_WHAT_IT_WRITES |= {"split_embedding", "split_nll_loss"}


def is_attention(node: fx.Node) -> bool:
    name = ops.name_of(node)
    return name.startswith("_scaled_dot_product") and "attention" in name


def work(node: fx.Node) -> Work:
    """What a node computes and moves, as expressions of the symbolic sizes."""
    if node.target in (ops.gradient, ops.write_gradient, ops.adopt_gradient, ops.write_back):
        return Work(moved_bytes=2 * facts(node.all_input_nodes[-1]).value.nbytes)
    if node.target is ops.write_product:
        left, right = (facts(ops.operand(node, position)).value for position in (1, 2))
        written = left.shape[0] * right.shape[1] * left.dtype.itemsize
        return Work(2 * left.numel * right.shape[1], left.nbytes + right.nbytes + written, left.dtype)
    if node.op == "placeholder" or node.target.__module__ == ops.__name__ or ops.is_view(node):
        return Work()
    if node.target is loss_kernels.chunked_cross_entropy:
        return _chunked_loss(node)
    name = ops.name_of(node)
    outputs = tensor_types(facts(node).value)
    inputs = [each for source in node.all_input_nodes for each in tensor_types(facts(source).value)]
    if name in _READS_WHAT_IT_WRITES:
        inputs = outputs
    elif name.endswith("_like") or name.startswith("new_"):
        inputs = []
    flops = _attention(node) if is_attention(node) else _FLOPS[name](node) if name in _FLOPS else 0
    moved = sum(each.nbytes for each in (*inputs, *outputs))
    return Work(flops, moved, inputs[0].dtype if inputs else torch.float32, is_attention(node))


def seconds(cost: Work, device: Device, sizes: Sizes) -> float:
    if cost.moved_bytes == 0:
        return 0.0
    moving = sizes(cost.moved_bytes) / device.memory_bytes_per_second
    if cost.flops == 0:
        return device.op_seconds + moving / device.streaming_efficiency
    efficiency = device.attention_efficiency if cost.is_attention else device.product_efficiency
    computing = sizes(cost.flops) / (device.flops(cost.dtype) * efficiency)
    return device.op_seconds + max(computing, moving) + device.exposed_share * min(computing, moving)


def is_heavy(node: fx.Node) -> bool:
    """Whether the node is a product, a convolution or an attention."""
    return work(node).flops != 0
