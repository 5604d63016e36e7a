"""How one dimension of a tensor is divided among the ranks along an axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch

from autopar.torch_private import FloorDiv


class Split(NamedTuple):
    """The dimension is the factors (outer, units, rest), and each rank has a run of the units.

    A fused QKV weight is (3, heads, head size), and the rows of `[batch * seq, hidden]` are (batch, seq, 1). Where the
    units do not divide, the first ranks have one more. Sizes are symbolic in a program and plain at run time.
    """

    dim: int
    outer: Any
    units: Any
    parts: tuple[int, ...] = ()
    """Where unequal tensors lie side by side, as grouped Q, K and V do: their sizes. Each has all the units."""
    is_mirrored: bool = False
    """Whether half of a rank's units are counted from the front and the others from the back."""
    counted: Any = None
    """How many units this rank has, where the data decides that."""

    def __str__(self) -> str:
        blocks = (
            f" in parts {list(self.parts)}" if self.parts else f" in {self.outer} blocks" if self.outer != 1 else ""
        )
        return f"split {self.dim}{blocks}{' mirrored' * self.is_mirrored}"

    def count(self, rank: int, ranks: int) -> Any:  # type: ignore[override]
        """How many units `rank` has."""
        if self.counted is not None:
            return self.counted
        total = self.units + ranks - 1 - rank
        return total // ranks if isinstance(total, int) else FloorDiv(total, ranks)

    def first(self, rank: int, ranks: int) -> Any:
        return sum(self.count(each, ranks) for each in range(rank))

    def local(self, size: Any, rank: int, ranks: int) -> Any:
        """What `rank` has of `size` elements that hold all the units."""
        return quotient(size, self.units) * self.count(rank, ranks)

    def local_shape(self, shape: Sequence[Any], rank: int, ranks: int) -> tuple[Any, ...]:
        return (*shape[: self.dim], self.local(shape[self.dim], rank, ranks), *shape[self.dim + 1 :])

    def _pieces(self, whole: torch.Tensor, rank: int, ranks: int) -> list[torch.Tensor]:
        """Matrices that, side by side, are this rank's part. They are views if `whole` is contiguous."""
        shape = whole.shape
        trailing = math.prod(shape[self.dim + 1 :])
        sizes = [part * trailing for part in self.parts or (shape[self.dim] // self.outer,)]
        rows = whole.reshape(math.prod(shape[: self.dim]) * self.outer, sum(sizes))
        widths = (size // max(1, self.units) for size in sizes)
        return [
            part.narrow(1, first * width, count * width)
            for part, width in zip(rows.split(sizes, 1), widths, strict=True)
            for first, count in self._runs(rank, ranks)
        ]

    def _runs(self, rank: int, ranks: int) -> list[tuple[int, int]]:
        """The first unit and the number of units of each."""
        if not self.is_mirrored:
            return [(self.first(rank, ranks), self.count(rank, ranks))]
        fronts = [self.count(each, ranks) // 2 for each in range(rank + 1)]
        backs = [self.count(each, ranks) - front for each, front in enumerate(fronts)]
        return [(sum(fronts[:-1]), fronts[-1]), (self.units - sum(backs), backs[-1])]

    def take(self, whole: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
        """A copy of this rank's part."""
        return torch.cat(self._pieces(whole, rank, ranks), 1).view(self.local_shape(whole.shape, rank, ranks))

    def put(self, whole: torch.Tensor, local: torch.Tensor, rank: int, ranks: int) -> None:
        """Write this rank's part into the contiguous `whole`."""
        pieces = self._pieces(whole, rank, ranks)
        widths = [piece.shape[1] for piece in pieces]
        for piece, value in zip(pieces, local.reshape(len(pieces[0]), sum(widths)).split(widths, 1), strict=True):
            piece.copy_(value)


def quotient(size: Any, divisor: Any) -> Any:
    """`size / divisor` if that is whole for every value of the symbols, or else None."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    ratio = sympy.sympify(size) / divisor
    if not ratio.is_integer:
        ratio = sympy.cancel(ratio)
    return int(ratio) if ratio.is_Integer else ratio if ratio.is_integer else None


class WeightSplit(NamedTuple):
    split: Split
    stored_only: bool = False
    """Whether the graph gathers the weight and uses it whole."""
