"""One rank's memory by kind while it runs a stage, from the bucket schedule and the stage's activations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autopar.cost_models.communication import scratch_bytes
from autopar.cost_models.model_state import ModelState
from autopar.cost_models.prediction import CostModel
from autopar.ir.collectives import reduction_of
from autopar.ir.facts import Phase
from autopar.ir.program import Program
from autopar.ir.sharding import Bucket, Schedule
from autopar.passes.bucket_communication.placement import Action, Timing

_ALL_RANKS_UP_TO = 16


def suspects(program: Program) -> list[int]:
    """The ranks of a shard group among which the heaviest is: all of a small one, else those that own the most."""
    assert program.partition
    ranks = program.mesh.shard
    if ranks <= _ALL_RANKS_UP_TO and program.partition.kind != "even":
        return list(range(ranks))
    owned = [0] * ranks
    for bucket in (each.bucket for each in program.partition.segments if each.stage and each.bucket.owner is not None):
        owned[bucket.owner or 0] += bucket.nbytes
    return sorted({0, owned.index(max(owned)), *([ranks - 1] if any(owned) else [])})


def stage_memory(
    timing: Timing,
    schedule: Schedule,
    actions: list[Action],
    activations: np.ndarray,
    costs: CostModel,
    index: int,
    state: ModelState,
    accumulating: bool,
    others: Sequence[Bucket] = (),
) -> dict[str, np.ndarray]:
    """Add the buckets of the rank at `index` of its shard group to the activations.

    `others` are the gradients of the rank's other stages.
    """
    mesh, end = timing.program.mesh, len(activations)
    rank = index * mesh.tp
    changes = {kind: np.zeros(end + 2, dtype=np.int64) for kind in ("gradients", "communication")}

    def hold(kind: str, nbytes: Any, first: int, last: int) -> None:
        changes[kind][min(first, end - 1)] += nbytes
        changes[kind][last + 1] -= nbytes

    # A bucket that backward reads and does not gather stays from forward.
    regathered = {bucket for kind, bucket in schedule.backward if kind == "gather"}
    started: dict[tuple[str, int], int] = {}
    for action in actions:
        position = min(action.position, end - 1)
        if action.verb in ("gather", "reduce"):
            started[action.verb, action.bucket] = position
        elif action.verb == "gathered" and (bucket := schedule.weights[action.bucket]).owner != index:
            start = started["gather", action.bucket]
            phase: Phase = "forward" if start in timing.span["forward"] else "backward"
            phases: tuple[Phase, ...] = (phase,) if action.bucket in regathered else ("forward", "backward")
            uses = (timing.last_use(each, parameter) for each in phases for parameter in bucket.parameters)
            hold("communication", bucket.nbytes, start, min(max(position, *uses), end - 1))
        elif action.verb == "reduced":
            bucket, start = schedule.gradients[action.bucket], started["reduce", action.bucket]
            hold(
                "communication", scratch_bytes(reduction_of(bucket), mesh, rank, costs.cluster.backend), start, position
            )
            if bucket.owner != index:
                is_deferred = accumulating and timing.partition.stage(bucket) == 1
                hold("gradients", bucket.nbytes, 0 if is_deferred else timing.opened(bucket), position)
    for number, bucket in enumerate(schedule.gradients):
        kept = len(bucket.share(index, mesh.shard)) * bucket.dtype.itemsize
        first = started["reduce", number] if bucket.owner is None else timing.opened(bucket)
        hold("gradients", kept, 0 if accumulating else first, end)
    for bucket in others:
        is_deferred = bucket.owner != index and timing.partition.stage(bucket) == 1
        hold("gradients", len(bucket.share(index, mesh.shard)) * bucket.dtype.itemsize, 0, end)
        hold("gradients", bucket.nbytes * is_deferred, 0, end - 1)
    after = np.append(activations, activations[-1])
    lasting = {
        "weights": np.full(end + 1, state.weight_bytes),
        "optimizer": np.full(end + 1, state.optimizer_bytes + state.counter_bytes),
    }
    lasting["optimizer"][end] += costs.optimizer_scratch_bytes(state)
    return lasting | {"activations": after} | {kind: np.cumsum(each)[:-1] for kind, each in changes.items()}
