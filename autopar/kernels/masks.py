"""Attention masks that are never whole, and the blocks of queries and keys that they amount to.

A mask is a formula over operands that broadcast to (batch, heads, queries, keys), in postfix notation:
`$0 $1 le.Tensor/2` compares the first two. Its value is boolean, or a bias that is added to the scores.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.ir.work import tile_rows

aten = torch.ops.aten
FEWEST_ROWS = 16
"""A shorter run of queries is no block of its own."""
NEGLIGIBLE = 9e3
"""A key whose bias is this far below another one's gets a weight of exactly zero."""


class Kind(IntEnum):
    FULL = 1
    CAUSAL = 2
    """The last query sees all the keys, and each earlier one sees one fewer."""
    MASKED = 3


class Block(NamedTuple):
    kind: int
    sample: int
    first_query: int
    query_end: int
    first_key: int
    key_end: int

    @property
    def queries(self) -> tuple[slice, ...]:
        return slice(self.sample, self.sample + 1), slice(None), slice(self.first_query, self.query_end)

    @property
    def keys(self) -> tuple[slice, ...]:
        return slice(self.sample, self.sample + 1), slice(None), slice(self.first_key, self.key_end)

    @property
    def is_square(self) -> bool:
        return self.query_end - self.first_query == self.key_end - self.first_key

    def tiles(self, rows: int) -> Iterator["Block"]:
        """A causal block as masked ones."""
        for start in range(self.first_query, self.query_end, rows):
            end = min(start + rows, self.query_end)
            yield Block(Kind.MASKED, self.sample, start, end, self.first_key, self.key_end - (self.query_end - end))


def evaluate(formula: str, operands: Sequence[Tensor], samples: slice, queries: slice, keys: slice) -> Tensor:
    """One part of a mask, with four dimensions. Those along which it does not change may have size 1."""

    def part(operand: Tensor) -> Tensor:
        operand = operand[(None,) * (4 - operand.ndim)]
        wanted = zip((samples, slice(None), queries, keys), operand.shape, strict=True)
        return operand[tuple(each if size > 1 else slice(None) for each, size in wanted)]

    stack: list[Any] = []
    for word in formula.split():
        name, _, count = word.partition("/")
        if count:
            packet, overload = name.split(".")
            stack[-int(count) :] = [getattr(getattr(aten, packet), overload)(*stack[-int(count) :])]
        elif word[0] == "$":
            operand = operands[int(word[1:])]
            stack.append(part(operand) if operand.ndim else operand)
        elif word.startswith("torch."):
            stack.append(getattr(torch, word.removeprefix("torch.")))
        else:
            stack.append(int(word) if word.lstrip("-").isdigit() else float(word))
    return stack[0][(None,) * (4 - stack[0].ndim)]


def bias_of(block: Block, formula: str, operands: Sequence[Tensor], query: Tensor) -> Tensor:
    mask = evaluate(formula, operands, block.queries[0], block.queries[2], block.keys[2])
    if mask.dtype is torch.bool:
        return torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
    return mask


def _tiles(formula: str, operands: Sequence[Tensor], shape: Sequence[int]) -> Iterator[tuple[Any, Tensor]]:
    """The index of some queries among (samples, queries), and their mask for all keys."""
    samples, queries, keys = shape
    rows = tile_rows(all(each.is_cpu for each in operands))
    together = max(1, rows // max(1, queries))
    for sample in range(0, samples, together):
        for start in range(0, queries, rows):
            where = slice(sample, sample + together), slice(start, start + rows)
            mask = evaluate(formula, operands, *where, slice(None))
            yield where, mask.expand(*mask.shape[:3], keys)


def visible_flags(mask: Tensor) -> Tensor:
    """As bytes, for any head."""
    if mask.dtype is not torch.bool:
        mask = ~((mask < mask.amax(3, keepdim=True) - NEGLIGIBLE) | (mask == -torch.inf))
    return _over_heads(mask, torch.amax)


def _over_heads(flags: Tensor, reduce: Any) -> Tensor:
    return flags[:, 0].view(torch.uint8) if flags.shape[1] == 1 else reduce(flags.view(torch.uint8), 1)


def _device(operands: Sequence[Tensor]) -> torch.device:
    return max(operands, key=lambda each: each.ndim).device


@torch.library.custom_op("autopar::visible_keys", mutates_args=())
def visible_keys(formula: str, operands: Sequence[Tensor], shape: Sequence[int], is_own: bool) -> tuple[Tensor, Tensor]:
    """Per sample, the keys that some query sees, and the queries whose keys are all hidden by a finite bias.

    Such a query takes the mean of all values, and is left out of the first result. Where the keys are the
    queries' own positions, any padded query counts as one, since a causality that the mask lacks may make it so.
    """
    seen, blind = _no_keys(formula, operands, shape, is_own)
    is_finite = torch.zeros_like(seen[:, :1])
    for where, mask in _tiles(formula, operands, shape):
        visible = visible_flags(mask)
        if mask.dtype is not torch.bool:
            highest = mask.amax(3)
            blind[where] = is_blind = ((highest <= -NEGLIGIBLE) & (highest > -torch.inf)).any(1)
            is_finite[where[0]] |= ((mask <= -NEGLIGIBLE) & (mask > -torch.inf)).flatten(1).any(1, keepdim=True)
            visible = visible * ~is_blind[..., None]
        seen[where[0]] |= visible.amax(1).bool()
    return seen, blind | (is_finite & ~seen) if is_own else blind


@visible_keys.register_fake
def _no_keys(formula: str, operands: Sequence[Tensor], shape: Sequence[int], is_own: bool) -> tuple[Tensor, Tensor]:
    seen, blind = (torch.zeros(shape[0], shape[dim], dtype=torch.bool, device=_device(operands)) for dim in (2, 1))
    return seen, blind


def _spans(formula: str, operands: Sequence[Tensor], shape: Sequence[int]) -> np.ndarray:
    """Per sample and query: its first key, the end of its keys, and how many it sees without any bias."""
    samples, queries, keys = shape
    spans = torch.zeros(3, samples, queries, dtype=torch.int32, device=_device(operands))
    for where, mask in _tiles(formula, operands, shape):
        visible, low, high = visible_flags(mask), 0, keys
        plain = _over_heads(mask if mask.dtype is torch.bool else mask == 0, torch.amin)
        if mask.is_cpu:
            if not len(seen := visible.flatten(0, 1).amax(0).nonzero()):
                continue
            low, high = int(seen[0]), int(seen[-1]) + 1
        numbers, visible = torch.arange(low, high, dtype=torch.int32, device=mask.device), visible[..., low:high]
        spans[0][where] = keys - (visible * (keys - numbers)).amax(2)
        spans[1][where] = (visible * (numbers + 1)).amax(2)
        spans[2][where] = plain[..., low:high].sum(2, dtype=torch.int32)
    return spans.cpu().numpy()


def _blocks(sample: int, first: np.ndarray, end: np.ndarray, count: np.ndarray, rows: int) -> Iterator[Block]:
    is_plain = (count > 0) & (count == end - first)
    growth = np.diff(end)
    continues = is_plain[1:] & is_plain[:-1] & (np.diff(first) == 0)
    # How each query follows from the one before it, or 0.
    kinds = np.where(continues, np.select([growth == 0, growth == 1], [Kind.FULL, Kind.CAUSAL], 0), 0)
    edges = np.flatnonzero(np.diff(kinds, prepend=-1, append=-1))
    done = 0

    def masked(stop: int) -> Iterator[Block]:
        for start in range(done, stop, rows):
            if len(live := start + np.flatnonzero(end[start : min(start + rows, stop)])):
                yield Block(Kind.MASKED, sample, live[0], live[-1] + 1, first[live].min(), end[live].max())

    for run in np.flatnonzero(np.diff(edges) >= FEWEST_ROWS):
        start, stop = max(done, edges[run]), edges[run + 1] + 1
        if kind := kinds[edges[run]]:
            yield from masked(start)
            yield Block(kind, sample, start, stop, first[start], end[stop - 1])
            done = stop
    yield from masked(len(first))


def most_blocks(samples: Any, queries: Any) -> Any:
    return samples * (queries // (FEWEST_ROWS // 4) + 2)


@torch.library.custom_op("autopar::mask_blocks", mutates_args=())
def mask_blocks(formula: str, operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """The mask's blocks as rows, followed by zeros. They stay on the host, which launches a kernel for each."""
    first, end, count = _spans(formula, operands, shape)
    rows, table = tile_rows(_device(operands).type == "cpu"), _no_blocks(formula, operands, shape)
    found = [block for i in range(shape[0]) for block in _blocks(i, first[i], end[i], count[i], rows)]
    table.numpy()[: len(found)] = np.array(found).reshape(-1, len(Block._fields))
    return table


@mask_blocks.register_fake
def _no_blocks(formula: str, operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return torch.zeros(most_blocks(*shape[:2]), len(Block._fields), dtype=torch.int64, device="cpu")


def read_blocks(table: Tensor) -> list[Block]:
    rows = table.cpu().numpy()
    return list(map(Block._make, rows[rows[:, 0] > 0].tolist()))


BLOCKS, VISIBLE_KEYS = torch.ops.autopar.mask_blocks.default, torch.ops.autopar.visible_keys.default
