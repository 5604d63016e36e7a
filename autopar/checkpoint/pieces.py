"""A rank's part of a tensor as boxes of the whole one, which is how Distributed Checkpoint describes shards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from autopar.ir.split import Split
from autopar.runtime.state.placement import Placement

Shape = tuple[int, ...]


class Piece(NamedTuple):
    offsets: Shape
    view: torch.Tensor


@dataclass
class Part:
    """What one rank writes or reads of a tensor."""

    shape: Shape
    dtype: torch.dtype
    pieces: list[Piece]


def whole_part(tensor: torch.Tensor) -> Part:
    pieces = [Piece((0,) * tensor.ndim, tensor.detach())] if tensor.numel() else []
    return Part(tuple(tensor.shape), tensor.dtype, pieces)


def placed_part(local: torch.Tensor, placement: Placement) -> Part:
    """Its pieces are views of `local`."""
    local, shape = local.detach(), placement.slice_shape
    if not local.numel():
        pieces = []
    elif placement.owned is None or placement.local_shape == shape:
        pieces = [Piece((0,) * len(shape), local)]
    else:
        boxes = list(_boxes(shape, placement.owned.start, placement.owned.stop))
        runs = local.view(-1).split([math.prod(sizes) for _, sizes in boxes])
        pieces = [Piece(offsets, run.view(sizes)) for (offsets, sizes), run in zip(boxes, runs, strict=True)]
    if placement.split:
        pieces = [each for piece in pieces for each in _unsplit(piece, placement, placement.split)]
    return Part(tuple(placement.shape), local.dtype, pieces)


def is_writer(placement: Placement) -> bool:
    """Of the ranks that hold the same elements, one writes them."""
    return all(placement.counts(axis) for axis in ("pp", "replica", "shard", "tp"))


def written_part(local: torch.Tensor, placement: Placement) -> Part:
    return placed_part(local if is_writer(placement) else local.new_empty(0), placement)


def bounded(piece: Piece, most_bytes: int) -> Iterator[Piece]:
    """The same elements in pieces of at most that size."""
    offsets, view = piece
    if view.nbytes <= most_bytes or view.numel() == 1:
        yield piece
        return
    dim = next(dim for dim, size in enumerate(view.shape) if size > 1)
    rows = max(most_bytes * view.shape[dim] // view.nbytes, 1)
    for number, each in enumerate(view.split(rows, dim)):
        yield from bounded(Piece(_moved(offsets, dim, offsets[dim] + number * rows), each), most_bytes)


def box(tensor: torch.Tensor, offsets: Shape, sizes: Shape) -> torch.Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element counts as contiguous with any stride, which a view as bytes refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and sizes that cover a run of the flattened tensor, in order."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min((stop - start) // strides[dim], shape[dim] - offsets[dim])
        yield offsets, (*(1,) * dim, count, *shape[dim + 1 :])
        start += count * strides[dim]


def _unsplit(piece: Piece, placement: Placement, split: Split) -> Iterator[Piece]:
    """From a box of the tensor-parallel slice to boxes of the whole: one for each of Q, K and V, say."""
    dim, place = split.dim, (placement.world.index("tp"), placement.world.mesh.size("tp"))
    low, high = piece.offsets[dim], piece.offsets[dim] + piece.view.shape[dim]
    in_whole = in_slice = 0
    for size in (split.parts or (placement.shape[dim] // split.outer,)) * split.outer:
        width = size // split.units
        first, length = split.first(*place) * width, split.count(*place) * width
        start, stop = max(low, in_slice), min(high, in_slice + length)
        if start < stop:
            offsets = _moved(piece.offsets, dim, in_whole + first + start - in_slice)
            yield Piece(offsets, piece.view.narrow(dim, start - low, stop - start))
        in_whole, in_slice = in_whole + size, in_slice + length


def _moved(offsets: Shape, dim: int, offset: int) -> Shape:
    return (*offsets[:dim], offset, *offsets[dim + 1 :])
