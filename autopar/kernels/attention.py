"""Masked attention on a CPU, a tile of queries at a time and only on the keys that the tile can see.

The mask is never whole. It is a formula over operands that broadcast to (batch, heads, queries, keys), in postfix
notation: `$0 $1 le.Tensor/2` compares the first two.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.work import TILE_ROWS

aten = torch.ops.aten


def _allowed(formula: str, operands: Sequence[Tensor], sample: int, rows: slice, keys: slice) -> Tensor:
    def part(operand: Tensor) -> Tensor:
        operand = operand[(None,) * (4 - operand.ndim)]
        wanted = (slice(sample, sample + 1), slice(None), rows, keys)
        return operand[
            tuple(each if size > 1 else slice(None) for each, size in zip(wanted, operand.shape, strict=True))
        ]

    stack: list[Any] = []
    for word in formula.split():
        name, _, count = word.partition("/")
        if count:
            packet, overload = name.split(".")
            stack[-int(count) :] = [getattr(getattr(aten, packet), overload)(*stack[-int(count) :])]
        else:
            stack.append(part(operands[int(word[1:])]) if word[0] == "$" else int(word))
    return stack[0]


@torch.library.custom_op("autopar::key_spans", mutates_args=())
def key_spans(formula: str, operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Per sample and tile: the first key that it sees, the end of those, and whether all its rows see all between."""
    samples, queries, keys = shape
    spans = torch.zeros(samples, -(-queries // TILE_ROWS), 3, dtype=torch.int64, device="cpu")
    for sample in range(samples):
        for tile, start in enumerate(range(0, queries, TILE_ROWS)):
            allowed = _allowed(formula, operands, sample, slice(start, start + TILE_ROWS), slice(None))
            allowed = allowed.flatten(0, 2).view(torch.uint8)
            if len(seen := allowed.amax(0).expand(keys).nonzero()):
                first, end = int(seen[0]), int(seen[-1]) + 1
                spans[sample, tile] = spans.new_tensor([first, end, int(allowed.amin(0).expand(keys)[first:end].min())])
    return spans


@key_spans.register_fake
def _(formula: str, operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return operands[0].new_empty(shape[0], -(-shape[1] // TILE_ROWS), 3, dtype=torch.int64)


def _tiles(
    query: Tensor, spans: Tensor, formula: str, operands: Sequence[Tensor]
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], Tensor | None]]:
    """The index of each tile's queries, that of its keys, and its mask as the kernel takes it."""
    for sample, tiles in enumerate(spans.tolist()):
        for tile, (first, end, is_full) in enumerate(tiles):
            rows, keys = slice(tile * TILE_ROWS, (tile + 1) * TILE_ROWS), slice(first, end)
            if first < end:
                mask = None
                if not is_full:
                    allowed = _allowed(formula, operands, sample, rows, keys)
                    mask = torch.where(allowed, query.new_zeros(()), query.new_full((), -torch.inf))
                heads = (slice(sample, sample + 1), slice(None))
                yield (*heads, rows), (*heads, keys), mask


def _zeros_by_position(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """With the heads of a position side by side, as torch's kernel has them."""
    return like.new_zeros(shape[0], shape[2], shape[1], *shape[3:], dtype=dtype or like.dtype).transpose(1, 2)


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return _zeros_by_position(query, query.shape), _zeros_by_position(query, query.shape[:3], wide)


def _empty_gradients(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(_zeros_by_position(each, each.shape) for each in (query, key, value))


@torch.library.custom_op("autopar::tiled_attention", mutates_args=())
def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    formula: str,
    operands: Sequence[Tensor],
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. Both are zero for a row that sees no key, as in torch."""
    output, logsumexp = _empty_results(query, key, value)
    for rows, keys, mask in _tiles(query, spans, formula, operands):
        output[rows], logsumexp[rows] = aten._scaled_dot_product_flash_attention_for_cpu(
            query[rows], key[keys], value[keys], attn_mask=mask, scale=scale
        )
    return output, logsumexp


@torch.library.custom_op("autopar::tiled_attention_backward", mutates_args=())
def tiled_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    spans: Tensor,
    formula: str,
    operands: Sequence[Tensor],
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    by_query, wide = _zeros_by_position(query, query.shape), logsumexp.dtype
    by_key, by_value = (_zeros_by_position(each, each.shape, wide) for each in (key, value))
    for rows, keys, mask in _tiles(query, spans, formula, operands):
        tile = (grad_out[rows], query[rows], key[keys], value[keys], out[rows], logsumexp[rows])
        by_query[rows], *terms = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tile, 0.0, False, attn_mask=mask, scale=scale
        )
        by_key[keys].add_(terms[0])
        by_value[keys].add_(terms[1])
    return by_query, by_key.to(key.dtype), by_value.to(value.dtype)


tiled_attention.register_fake(_empty_results)
tiled_attention_backward.register_fake(_empty_gradients)
SPANS, FORWARD = torch.ops.autopar.key_spans.default, torch.ops.autopar.tiled_attention.default
BACKWARD = torch.ops.autopar.tiled_attention_backward.default
