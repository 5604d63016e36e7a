"""The time of one op: its FLOPs or its memory traffic, whichever takes longer, plus a launch."""

import math
from dataclasses import dataclass

import torch
from torch import fx

from autopar.cost_models.hardware import Device
from autopar.cost_models.product_shapes import Product, product_of
from autopar.cost_models.sizes import Sizes
from autopar.ir import op_table, ops
from autopar.ir.facts import Size, facts, is_tensor

_TILE = (128, 256)
"""The part of a product's result that one multiprocessor makes at a time."""
_STEP = (64, 64, 32)
"""Rows, columns and depth are padded to the smallest tile."""
_RAMP_DEPTH = 100
"""Filling a tile's pipeline and writing its result take as long as this much more depth."""
_USUAL_HEAD = 128
_NARROW_HEAD_SHARE = 0.17
"""The softmax costs as much for a narrow head as for a wide one. This is its share at the usual width."""


@dataclass(frozen=True)
class Work:
    flops: Size = 0
    """Of matrix products and convolutions. Everything else is bound by memory."""
    moved_bytes: Size = 0
    dtype: torch.dtype = torch.float32
    is_attention: bool = False
    product: Product | None = None


def work(node: fx.Node) -> Work:
    """What a node computes and moves, as expressions of the symbolic sizes."""
    if ops.is_view(node):
        return Work()
    op = op_table.entry(node)
    if (flops := op_table.flops(node)) == 0:
        return Work(0, op.moved_bytes(node))
    operand = next(each for each in node.all_input_nodes[node.target is ops.write_product :] if is_tensor(each))
    return Work(flops, op.moved_bytes(node), facts(operand).value.dtype, op.is_attention, product_of(node))


def seconds(cost: Work, device: Device, sizes: Sizes) -> float:
    if cost.moved_bytes == 0:
        return 0.0
    moving = sizes(cost.moved_bytes) / device.memory_bytes_per_second
    if cost.flops == 0:
        return device.op_seconds + moving / device.streaming_efficiency
    efficiency = device.attention_efficiency if cost.is_attention else device.product_efficiency
    computing = sizes(cost.flops) / (device.flops(cost.dtype) * efficiency)
    if cost.product and device.multiprocessors and computing:
        slowdown = _attention_slowdown if cost.is_attention else _product_slowdown
        computing *= slowdown(*cost.product.at(sizes), device.multiprocessors)
    elif cost.product and device.packing_bytes_per_second:
        return device.op_seconds + _on_cpu(cost, cost.product, computing, device, sizes)
    return device.op_seconds + max(computing, moving)


def _on_cpu(cost: Work, product: Product, computing: float, device: Device, sizes: Sizes) -> float:
    """The same cores pack the operands and multiply them, so thin products are slow."""
    matrices, rows, columns, _ = product.at(sizes)
    if cost.is_attention:
        return computing * (1 + cpu_attention_rows(rows) / columns)
    # A grouped product is a loop that slices three tensors for each expert.
    looping = matrices * (device.op_seconds + 3 * device.view_seconds) if product.shared else 0.0
    return computing + looping + sizes(cost.moved_bytes) / device.packing_bytes_per_second


def cpu_attention_rows(queries: int) -> int:
    """How many queries torch's CPU kernel takes at a time."""
    return min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)


def _last_wave(tiles: float, multiprocessors: int) -> float:
    """Tiles run in waves of one per multiprocessor, and on average the last wave is half empty."""
    return 1 + 0.5 * multiprocessors / tiles


def _product_slowdown(count: int, rows: int, columns: int, depth: int, multiprocessors: int) -> float:
    """How much longer a GPU takes for these matrices than for as many FLOPs in huge ones."""
    padding = math.prod(
        math.ceil(size / step) * step / size for size, step in zip((rows, columns, depth), _STEP, strict=True)
    )
    tiles = count * math.ceil(rows / _TILE[0]) * math.ceil(columns / _TILE[1])
    return padding * (1 + _RAMP_DEPTH / depth) * _last_wave(tiles, multiprocessors)


def _attention_slowdown(heads: int, queries: int, keys: int, width: int, multiprocessors: int) -> float:
    """Likewise. Each tile of queries also pays for about one tile of keys that is partly masked."""
    narrowness = 1 + _NARROW_HEAD_SHARE * max(0.0, _USUAL_HEAD / width - 1)
    return narrowness * (1 + _TILE[0] / keys) * _last_wave(heads * math.ceil(queries / _TILE[0]), multiprocessors)
