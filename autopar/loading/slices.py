"""Which elements of a stored tensor a rank has to read."""

import math

import torch

from autopar.runtime.state.placement import Placement


def needed_elements(placement: Placement, is_contiguous: bool) -> list[range] | None:
    """Runs of the flattened tensor that cover this rank's part, or None for all of it.

    Under a split they are whole rows, since a read per row of a column split would cost more than it saves.
    """
    if not math.prod(placement.local_shape):
        return []
    owned, split = placement.owned if is_contiguous else None, placement.split
    if split is None:
        return None if owned is None else [owned]
    rows = torch.arange(placement.shape[0], device="cpu")
    if split.dim == 0:
        rows = split.take(rows, placement.world.index("tp"), placement.world.mesh.size("tp"))
    if owned is not None:
        local_width = math.prod(placement.slice_shape[1:])
        rows = rows[owned.start // local_width : -(-owned.stop // local_width)]
    width, runs = math.prod(placement.shape[1:]), list[range]()
    for row in rows.tolist():
        start = runs.pop().start if runs and runs[-1].stop == row * width else row * width
        runs.append(range(start, (row + 1) * width))
    return runs
