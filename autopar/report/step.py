"""What the charts show of one rank's step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from autopar.cost_models.costs import CostModel
from autopar.cost_models.model_state import ModelState, model_state
from autopar.cost_models.prediction import StageCost
from autopar.cost_models.timeline import Event, Sharing, Span, simulate
from autopar.ir.program import Program

KINDS = ("weights", "optimizer", "gradients", "activations", "communication", "kernel scratch")
COLUMNS = 480
"""The horizontal resolution of a chart, which keeps the page's size independent of the model's depth."""
_EVERY_RANK_UP_TO = 64


@dataclass(frozen=True)
class Lanes:
    """Seconds of work in each of `COLUMNS` equal slices of `seconds`."""

    seconds: float
    compute: Mapping[str, np.ndarray]
    """By phase."""
    collectives: Mapping[str, np.ndarray]
    """By axis of the mesh."""


@dataclass(frozen=True)
class Step:
    program: Program
    memory_bytes: Mapping[str, np.ndarray]
    """By kind, per moment, and then during the optimizer step."""
    forward_stop: int
    lanes: Lanes
    states: list[ModelState]
    """Per rank of a shard group."""


def drawn_step(stage: StageCost) -> Step:
    seconds, computed, collectives = _progress(stage.last_events(), stage.sharing)
    forward, backward = (stage.timelines[phase].compute_seconds for phase in ("forward", "backward"))
    lanes = Lanes(seconds, _by_phase(computed, forward, forward + backward), collectives)
    forward_stop = int(stage.profile.unrolling.counts[: len(stage.program.phase("forward"))].sum())
    return Step(stage.program, stage.profile.by_kind, forward_stop, lanes, _states(stage.program, stage.costs))


def _progress(events: Iterable[Event], sharing: Sharing) -> tuple[float, np.ndarray, dict[str, np.ndarray]]:
    """The length of the step, the local seconds done by each column's edge, and each axis's seconds per column."""
    spans: list[Span] = []
    seconds = simulate(events, sharing, spans).seconds
    edges = np.linspace(0, seconds, COLUMNS + 1)

    def done(stream: object) -> np.ndarray:
        own = [each for each in spans if each.stream == stream]
        totals = np.cumsum([0.0, *(length for each in own for length in (0.0, each.stop - each.start))])
        return np.interp(edges, [0.0, *(time for each in own for time in (each.start, each.stop))], totals)

    axes = dict.fromkeys(each.stream for each in spans if each.stream is not None)
    return seconds, done(None), {str(axis): np.diff(done(axis)) for axis in axes}


def _by_phase(computed: np.ndarray, forward_stop: float, backward_stop: float) -> dict[str, np.ndarray]:
    limits = {
        "forward": (0, forward_stop),
        "backward": (forward_stop, backward_stop),
        "update": (backward_stop, np.inf),
    }
    return {phase: np.diff(np.clip(computed, low, high)) for phase, (low, high) in limits.items()}


def _states(program: Program, costs: CostModel) -> list[ModelState]:
    """In a large group one rank stands for all that own no whole tensor: they differ by padding at most."""
    ranks = range(program.mesh.size("shard"))
    owners = {each.bucket.owner for each in program.partition.segments} if program.partition else set()
    plain = next((rank for rank in ranks if rank not in owners), 0)
    stand_ins = [rank if rank in owners or len(ranks) <= _EVERY_RANK_UP_TO else plain for rank in ranks]
    states = {rank: model_state(program, costs.optimizer, rank) for rank in set(stand_ins)}
    return [states[rank] for rank in stand_ins]
