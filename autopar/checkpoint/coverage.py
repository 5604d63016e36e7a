"""Which ranks write a tensor, and how much of it, in a form that does not grow with the ranks."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from autopar.checkpoint.pieces import Part, Shape
from autopar.checkpoint.values import dtype_name
from autopar.errors import CheckpointError


@dataclass(frozen=True)
class Coverage:
    shape: Shape
    dtype: torch.dtype
    elements: int
    files: range
    """Holds every rank that writes some of it, and perhaps others in between."""

    @staticmethod
    def of(part: Part, rank: int) -> "Coverage":
        elements = sum(piece.view.numel() for piece in part.pieces)
        return Coverage(part.shape, part.dtype, elements, range(rank, rank + 1) if elements else range(0))

    def merged(self, other: "Coverage", key: str) -> "Coverage":
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            raise CheckpointError(f"The ranks disagree on the shape or dtype of {key}. Save the same objects.")
        return Coverage(self.shape, self.dtype, self.elements + other.elements, spanning(self.files, other.files))

    def require_whole(self, key: str) -> None:
        if self.elements != math.prod(self.shape):
            raise CheckpointError(f"The ranks' parts of {key} do not make one tensor. Save the same objects on all.")

    def entry(self) -> dict[str, Any]:
        files = [self.files.start, self.files.stop, self.files.step]
        return {"shape": list(self.shape), "dtype": dtype_name(self.dtype), "files": files}


def spanning(left: range, right: range) -> range:
    """The smallest range that holds both."""
    if not left or not right:
        return left or right
    steps = [each.step for each in (left, right) if len(each) > 1]
    step = math.gcd(left[0] - right[0], *steps) or 1
    return range(min(left[0], right[0]), max(left[-1], right[-1]) + 1, step)
