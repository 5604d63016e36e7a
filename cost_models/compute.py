"""The time of one op: its FLOPs or its memory traffic, whichever takes longer, plus a launch."""

from dataclasses import dataclass

import torch
from torch import fx

from autopar.cost_models.hardware import Device
from autopar.cost_models.sizes import Sizes
from autopar.ir import op_table, ops
from autopar.ir.facts import Size, facts, is_tensor


@dataclass(frozen=True)
class Work:
    flops: Size = 0
    """Of matrix products and convolutions. Everything else is bound by memory."""
    moved_bytes: Size = 0
    dtype: torch.dtype = torch.float32
    is_attention: bool = False


def work(node: fx.Node) -> Work:
    """What a node computes and moves, as expressions of the symbolic sizes."""
    if ops.is_view(node):
        return Work()
    op = op_table.entry(node)
    if (flops := op_table.flops(node)) == 0:
        return Work(0, op.moved_bytes(node))
    operand = next(each for each in node.all_input_nodes[node.target is ops.write_product :] if is_tensor(each))
    return Work(flops, op.moved_bytes(node), facts(operand).value.dtype, op.is_attention)


def seconds(cost: Work, device: Device, sizes: Sizes) -> float:
    if cost.moved_bytes == 0:
        return 0.0
    moving = sizes(cost.moved_bytes) / device.memory_bytes_per_second
    if cost.flops == 0:
        return device.op_seconds + moving / device.streaming_efficiency
    efficiency = device.attention_efficiency if cost.is_attention else device.product_efficiency
    computing = sizes(cost.flops) / (device.flops(cost.dtype) * efficiency)
    return device.op_seconds + max(computing, moving) + device.exposed_share * min(computing, moving)
