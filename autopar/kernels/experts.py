"""Products with one matrix per expert, and the order in which rows reach the experts of a rank."""

from itertools import pairwise

import torch
from torch import Tensor

from autopar.torch_private import grouped_mm

_ALIGNMENT_BYTES = 16


def _has_kernel(*operands: Tensor) -> bool:
    """Torch's takes matrices whose rows, or else columns, start at aligned addresses."""
    first = operands[0]
    if first.is_cpu or first.dtype is not torch.bfloat16 or torch.cuda.get_device_capability(first.device)[0] < 8:
        return False
    steps = [stride for each in operands for stride in (each.storage_offset(), *each.stride()) if stride != 1]
    is_dense = all(sorted(each.stride()[-2:])[0] == 1 and each.numel() for each in operands)
    return is_dense and not any(each * first.itemsize % _ALIGNMENT_BYTES for each in steps)


def _empty_product(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    groups = offsets.shape if right.ndim == 2 else ()
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


@torch.library.custom_op("autopar::grouped_product", mutates_args=())
def grouped_product(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Each run of rows times its own matrix. Of two matrices, one product per run of their inner dimension."""
    if _has_kernel(left, right):
        return grouped_mm(left, right, offsets.int())
    result, edges = _empty_product(left, right, offsets), [0, *offsets.tolist()]
    for group, (start, stop) in enumerate(pairwise(edges)):
        if right.ndim == 2:
            torch.mm(left[:, start:stop], right[start:stop], out=result[group])
        elif start < stop:
            torch.mm(left[start:stop], right[group], out=result[start:stop])
    if right.ndim == 3:
        result[edges[-1] :] = 0
    return result


grouped_product.register_fake(_empty_product)
GROUPED_PRODUCT = torch.ops.autopar.grouped_product.default


def add_products(target: Tensor, left: Tensor, right: Tensor, offsets: Tensor, beta: int, alpha: float) -> None:
    """Like `addmm_`, with the grouped product of two matrices."""
    if _has_kernel(left, right):
        (target if beta else target.zero_()).add_(grouped_mm(left, right, offsets.int()), alpha=alpha)
        return
    for matrix, (start, stop) in zip(target, pairwise([0, *offsets.tolist()]), strict=True):
        matrix.addmm_(left[:, start:stop], right[start:stop], beta=beta, alpha=alpha)


def arrivals(counts: Tensor, rank: int, device: torch.device) -> tuple[Tensor, ...]:
    """`counts` has the rows that each rank has for each expert. They arrive rank by rank.

    Returns the rows sent to and received from each rank, which stay on the host; the order that sorts those received by
    expert, and its inverse; and the offsets of this rank's experts.
    """
    by_owner = counts.unflatten(1, (len(counts), -1))
    own = by_owner[:, rank]
    experts = torch.arange(own.shape[1], device="cpu").repeat(len(own)).repeat_interleave(own.flatten())
    order = experts.argsort(stable=True)
    moved = (each.to(device, non_blocking=True) for each in (order, order.argsort(), own.sum(0).cumsum(0).int()))
    return torch.stack((by_owner[rank].sum(1), own.sum(1))), *moved
