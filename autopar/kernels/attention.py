"""Masked attention block by block, each on the keys that it can see."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.work import tile_rows
from autopar.kernels import attention_cuda as cuda
from autopar.kernels.masks import Block, Kind, bias_of, read_blocks

aten = torch.ops.aten


def _one_by_one(
    blocks: Sequence[Block], formula: str, operands: Sequence[Tensor], query: Tensor
) -> Iterator[tuple[Block, Tensor | None]]:
    """Each with its bias. These kernels take a causal block only if it is square."""
    for block in blocks:
        is_oblong = block.kind == Kind.CAUSAL and not block.is_square
        for each in block.tiles(tile_rows(query.is_cpu)) if is_oblong else [block]:
            yield each, bias_of(each, formula, operands, query) if each.kind == Kind.MASKED else None


def _zeros_by_position(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """With the heads of a position side by side, as torch's kernels have them."""
    return like.new_zeros(shape[0], shape[2], shape[1], *shape[3:], dtype=dtype or like.dtype).transpose(1, 2)


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    wide, rows = torch.promote_types(query.dtype, torch.float32), query.shape[:3]
    return _zeros_by_position(query, (*rows, value.shape[3])), _zeros_by_position(query, rows, wide)


def _empty_gradients(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(_zeros_by_position(each, each.shape) for each in (query, key, value))


def attend(
    inputs: Sequence[Tensor], blocks: Sequence[Block], formula: str, operands: Sequence[Tensor], scale: float | None
) -> tuple[Tensor, Tensor]:
    query, key, value = inputs
    output, logsumexp = _empty_results(query, key, value)
    groups, rest = cuda.grouped(blocks, query, value)
    for group in groups:
        group.attend(inputs, output, logsumexp, scale)
    for block, bias in _one_by_one(rest, formula, operands, query):
        rows, is_causal = block.queries, block.kind == Kind.CAUSAL
        tile = (query[rows], key[block.keys], value[block.keys])
        if cuda.is_used(query):
            output[rows], logsumexp[rows] = cuda.attend(tile, bias, is_causal, scale)
        else:
            output[rows], logsumexp[rows] = aten._scaled_dot_product_flash_attention_for_cpu(
                *tile, 0.0, is_causal, attn_mask=bias, scale=scale
            )
    return output, logsumexp


def differentiate(
    saved: Sequence[Tensor], blocks: Sequence[Block], formula: str, operands: Sequence[Tensor], scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    gradient, query, key, value, out, logsumexp = saved
    by_query = _zeros_by_position(query, query.shape)
    by_key, by_value = (_zeros_by_position(each, each.shape, logsumexp.dtype) for each in (key, value))
    groups, rest = cuda.grouped(blocks, query, value)
    for group in groups:
        group.differentiate(saved, (by_query, by_key, by_value), scale)
    for block, bias in _one_by_one(rest, formula, operands, query):
        rows, keys, is_causal = block.queries, block.keys, block.kind == Kind.CAUSAL
        tile = (gradient[rows], query[rows], key[keys], value[keys], out[rows], logsumexp[rows])
        if cuda.is_used(query):
            by_query[rows], *terms = cuda.differentiate(tile, bias, is_causal, scale)
        else:
            by_query[rows], *terms = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *tile, 0.0, is_causal, attn_mask=bias, scale=scale
            )
        by_key[keys].add_(terms[0])
        by_value[keys].add_(terms[1])
    return by_query, by_key.to(key.dtype), by_value.to(value.dtype)


@torch.library.custom_op("autopar::tiled_attention", mutates_args=())
def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Tensor,
    formula: str,
    operands: Sequence[Tensor],
    scale: float | None,
    reach: int,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. Both are zero for a row that sees no key, as in torch.

    `reach` is the most keys that a query can see, for the cost model.
    """
    return attend((query, key, value), read_blocks(blocks), formula, operands, scale)


@torch.library.custom_op("autopar::tiled_attention_backward", mutates_args=())
def tiled_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    blocks: Tensor,
    formula: str,
    operands: Sequence[Tensor],
    scale: float | None,
    reach: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return differentiate((grad_out, query, key, value, out, logsumexp), read_blocks(blocks), formula, operands, scale)


tiled_attention.register_fake(_empty_results)
tiled_attention_backward.register_fake(_empty_gradients)
FORWARD, BACKWARD = torch.ops.autopar.tiled_attention.default, torch.ops.autopar.tiled_attention_backward.default
