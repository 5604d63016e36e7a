"""Keep what the tensor-parallel ranks hold in common identical.

Each rank computes the gradient of a replicated weight for itself. A GPU's atomic additions give each other last bits,
and a loss outside the model may differ outright, as with negatives sampled by rank. Either would part the copies.
"""

from collections.abc import Collection, Iterator, Sequence

import torch

from autopar.runtime.comm.world import World
from autopar.runtime.state.gradients import Gradients

_BUCKET_BYTES = 2**25


def mean_tangents(world: World, tangents: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Those of the mean of the ranks' losses."""
    means = {index: (tangents[index] / world.mesh.size("team")).contiguous() for index in sorted(tangents)}
    for each in means.values():
        world.all_reduce(each, "team")
    return means


def average_replicated(gradients: Gradients, present: Collection[int]) -> None:
    """Make the reduced gradients of the weights that are not split equal on all tensor-parallel ranks."""
    weights = gradients.weights
    replicated = [
        index
        for index in sorted(present)
        if index not in weights.splits and weights.ownership[index].is_here and _is_reduced(gradients, index)
    ]
    with torch.no_grad():
        for bucket in _buckets(gradients, replicated):
            _average(gradients, bucket)


def _is_reduced(gradients: Gradients, index: int) -> bool:
    found = gradients.earlier(index)
    return found is not None and not found[1]


def _buckets(gradients: Gradients, indices: Sequence[int]) -> Iterator[list[int]]:
    described = gradients.weights.described
    for dtype in dict.fromkeys(described[index].dtype for index in indices):
        bucket: list[int] = []
        nbytes = 0
        for index in (each for each in indices if described[each].dtype is dtype):
            if bucket and nbytes + described[index].nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, nbytes = [], 0
            bucket.append(index)
            nbytes += described[index].nbytes
        yield bucket


def _average(gradients: Gradients, indices: list[int]) -> None:
    """No segment holds both split and replicated weights, so the ranks of a group own the same elements of these."""
    world = gradients.world
    parts = [found[0] for index in indices if (found := gradients.earlier(index))]
    flat = torch.cat([each.reshape(-1).to(world.device) for each in parts]).div_(world.mesh.size("tp"))
    if flat.numel():
        world.all_reduce(flat, "tp")
        for part, mean in zip(parts, flat.split([each.numel() for each in parts]), strict=True):
            part.copy_(mean.view(part.shape))
