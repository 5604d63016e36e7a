"""Checkpoints that any strategy loads. Torch's Distributed Checkpoint is slow to import, so it waits for a call."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from autopar.checkpoint.background import PendingSave
from autopar.module.parallel_module import ParallelModule


def save(
    path: str | os.PathLike[str],
    model: ParallelModule,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    background: bool = False,
) -> PendingSave | None:
    """Write weights, buffers, optimizer state, random state and `extra` to a folder, atomically. All ranks call it.

    `extra` holds plain values and objects with `state_dict` and `load_state_dict`. With `background`, it returns once
    this rank's part is copied, and the handle's `wait()` returns once the checkpoint is complete.
    """
    from autopar.checkpoint.saving import save_checkpoint

    return save_checkpoint(path, model, optimizer, extra, background)


def load(
    path: str | os.PathLike[str],
    model: ParallelModule,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Restore in place what `save` wrote under any strategy, and return the plain values. All ranks call it.

    A damaged or mismatched checkpoint is refused before anything changes.
    """
    from autopar.checkpoint.loading import load_checkpoint

    return load_checkpoint(path, model, optimizer, extra)


def full_optimizer_state_dict(
    model: ParallelModule, optimizer: Optimizer, *, rank0_only: bool = False
) -> dict[str, Any]:
    """What `optimizer.state_dict()` would be in a single process, as copies on the CPU. All ranks call it.

    With `rank0_only` the other ranks get an empty dict and never hold more than one tensor.
    """
    from autopar.checkpoint.gathering import gather_optimizer

    return gather_optimizer(model, optimizer, rank0_only)
