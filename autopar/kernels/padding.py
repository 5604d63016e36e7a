"""Move a tensor between its padded form and that with the kept tokens only.

`tokens` lists the kept ones as (sample, position). `dims` are the tensor's dimensions of samples and of positions. In
the packed form the first has size 1 and the second counts the tokens. None stands for a batch of one sample.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.errors import AutoparError

Dims = Sequence[int | None]


def _index(tokens: Tensor, dims: Dims, sizes: Sequence[int], is_time_major: bool, shape: Sequence[int]) -> list[Tensor]:
    """One index per dimension that has tokens. One of size 1 is broadcast."""
    samples, positions = tokens.unbind(1)
    if dims[0] == dims[1]:
        return [positions * sizes[0] + samples if is_time_major else samples * sizes[1] + positions]
    indices = zip(dims, (samples, positions), strict=True)
    return [each if shape[dim] > 1 else each * 0 for dim, each in indices if dim is not None]


def _distinct(dims: Dims) -> list[int]:
    return [dim for dim in dict.fromkeys(dims) if dim is not None]


def pack(padded: Tensor, tokens: Tensor, dims: Dims, sizes: Sequence[int], is_time_major: bool) -> Tensor:
    moved = _distinct(dims)
    front = list(range(len(moved)))
    rows = padded.movedim(moved, front)[tuple(_index(tokens, dims, sizes, is_time_major, padded.shape))]
    return rows[(None,) * (len(moved) - 1)].movedim(front, moved)


def unpack(packed: Tensor, tokens: Tensor, dims: Dims, sizes: Sequence[int], is_time_major: bool) -> Tensor:
    """With zeros for the other tokens."""
    moved, shape = _distinct(dims), list(packed.shape)
    for dim, size in zip(moved, sizes if len(moved) == 2 else [sizes[0] * sizes[1]], strict=True):
        shape[dim] = size
    padded, front = packed.new_zeros(shape), list(range(len(moved)))
    rows = packed.movedim(moved, front).flatten(0, len(moved) - 1)
    padded.movedim(moved, front)[tuple(_index(tokens, dims, sizes, is_time_major, shape))] = rows
    return padded


def pack_tangent(padded: Tensor, tokens: Tensor, dims: Dims, sizes: Sequence[int], is_time_major: bool) -> Tensor:
    packed = pack(padded, tokens, dims, sizes, is_time_major)
    if torch.count_nonzero(packed) != torch.count_nonzero(padded) and bool(padded.isfinite().all()):
        raise AutoparError(
            "The loss reads an output at a padded position, which skip_padding=True has made zero. Mask those "
            "positions in the loss, compute the loss inside the model, or use skip_padding=False."
        )
    return packed


def token_numbers(like: Tensor, shape: Sequence[int], dims: Dims, sizes: Sequence[int], is_time_major: bool) -> Tensor:
    """A tensor of `shape` that has each token's number, counted sample by sample."""
    numbers = torch.arange(sizes[0] * sizes[1], device=like.device).view(*sizes)
    is_transposed = is_time_major if dims[0] == dims[1] else (dims[0] or 0) > (dims[1] or 0)
    return (numbers.t() if is_transposed else numbers).reshape(shape)


def with_tokens(kept: Tensor, numbers: Tensor, condition: Tensor | None) -> Tensor:
    """`kept`, and the tokens of these numbers where the condition holds."""
    condition = torch.ones_like(numbers, dtype=torch.bool) if condition is None else condition
    numbers, condition = torch.broadcast_tensors(numbers, condition)
    counts = kept.flatten().int().index_add_(0, numbers.flatten(), condition.flatten().int())
    return counts.view(kept.shape) > 0


def with_samples_of(kept: Tensor, blind: Tensor, are_its_own: bool) -> Tensor:
    """`kept`, and all of each sample in which a query that matters takes the mean of all values."""
    return kept | (blind & kept if are_its_own else blind).any(1, keepdim=True)


def at_least_one(kept: Tensor) -> Tensor:
    """No kernel then has to take an empty tensor."""
    kept = kept.clone()
    kept[0, 0] |= ~kept.any()
    return kept
