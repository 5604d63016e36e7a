"""What the charts show of one rank's step, from an estimate at full depth or from a compiled program."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from autopar.cost_models import memory
from autopar.cost_models.model_state import ModelState, model_state
from autopar.cost_models.prediction import CostModel
from autopar.cost_models.scratch import kernel_scratch_bytes
from autopar.cost_models.timeline import Event, Span, Start, Wait, simulate
from autopar.ir import ops
from autopar.ir.collectives import collective, gather_of
from autopar.ir.program import Program
from autopar.passes.bucket_communication.placement import exchanged_buckets
from autopar.planner.estimator import Estimate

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
    """By kind, per position, and then during the optimizer step."""
    forward_stop: int
    lanes: Lanes
    states: list[ModelState]
    """Per rank of a shard group."""


def estimated_step(estimate: Estimate) -> Step:
    """The last micro-batch, which is the one that reduces all gradients, and the update."""
    detail = estimate.detail
    timing, schedule, costs = detail.timing, detail.schedule, detail.costs
    program, forward_stop = timing.program, len(detail.stage.forward)
    states = _states(program, costs)
    events = timing.events(schedule, [*timing.forward(schedule), *timing.backward(schedule)], costs)
    events.append(costs.optimizer_seconds(max(states, key=lambda each: each.gradient_bytes)))
    for bucket in exchanged_buckets(program, schedule):
        call = gather_of(schedule.weights[bucket])
        events += [Start(bucket, call.axis, costs.collective_seconds(call, program)), Wait(bucket)]
    seconds, local, collectives = _progress(events, costs)

    # The estimator counts tensor-parallel collectives as local work, since nothing hides them.
    computing, waiting = (each[detail.stage.positions] for each in detail.local.seconds)
    waited = np.interp(local, timing.elapsed, np.append(0.0, np.cumsum(waiting)))
    compute = _by_phase(local - waited, computing[:forward_stop].sum(), computing.sum())
    lanes = Lanes(seconds, compute, ({"tp": np.diff(waited)} if waiting.any() else {}) | collectives)
    return Step(program, detail.memory_bytes, forward_stop, lanes, states)


def compiled_step(program: Program, costs: CostModel) -> Step:
    profile = costs.profile(program)
    program, state, end = profile.program, profile.state, len(profile.live_bytes) - 1
    storages = memory.storages(program, costs.cluster.backend, costs.accumulating, costs.micro_batches)
    held = {
        "weights": np.full(end + 1, state.weight_bytes),
        "optimizer": np.full(end + 1, state.optimizer_bytes + state.counter_bytes),
        "kernel scratch": np.array(
            [*(kernel_scratch_bytes(node, costs.cluster, costs.sizes) for node in program.nodes), 0]
        ),
    }
    for kind in ("gradients", "communication"):
        held[kind] = np.array(memory.live_bytes([each for each in storages if each.kind == kind], end, costs.sizes))
    held["activations"] = np.array(profile.live_bytes) - sum(held.values())

    calls = {node: collective(program, node, program.rank) for node in program.nodes if node.target in ops.STARTS}
    seconds, computed, collectives = _progress(costs.events(program, calls, state), costs)
    forward, backward = (
        sum(costs.node_seconds(node) for node in nodes if node not in calls and node.target is not ops.wait)
        for nodes in (program.phase("forward"), program.phase("backward"))
    )
    lanes = Lanes(seconds, _by_phase(computed, forward, forward + backward), collectives)
    return Step(program, held, len(program.phase("forward")), lanes, _states(program, costs))


def _progress(events: Iterable[Event], costs: CostModel) -> tuple[float, np.ndarray, dict[str, np.ndarray]]:
    """The length of the step, the local seconds done by each column's edge, and each axis's seconds per column."""
    spans: list[Span] = []
    seconds = simulate(events, costs.cluster.backend, spans).seconds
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
    ranks = range(program.mesh.shard)
    owners = {each.bucket.owner for each in program.partition.segments} if program.partition else set()
    plain = next((rank for rank in ranks if rank not in owners), 0)
    stand_ins = [rank if rank in owners or len(ranks) <= _EVERY_RANK_UP_TO else plain for rank in ranks]
    states = {rank: model_state(program, costs.optimizer, rank) for rank in set(stand_ins)}
    return [states[rank] for rank in stand_ins]
