"""The time and memory of each place along a pipeline, and the step that they make together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from autopar.cost_models.model_state import ModelState
from autopar.cost_models.pipeline import message_seconds, pipeline_seconds
from autopar.cost_models.prediction import CostModel
from autopar.cost_models.timeline import simulate
from autopar.ir.collectives import Collective, gather_of
from autopar.ir.mesh import Mesh
from autopar.ir.pipeline import Timetable
from autopar.ir.program import Program
from autopar.ir.sharding import Schedule
from autopar.passes.bucket_communication.placement import Action, exchanged_buckets
from autopar.planner.execution_profile import ExecutionProfile
from autopar.planner.placement import Placement
from autopar.planner.rank_memory import stage_memory
from autopar.planner.stages import Held, LocalWork, Stage, StageTiming
from autopar.planner.unroll import Unrolling


@dataclass(frozen=True)
class Waiting:
    """The micro-batches that a rank holds beside the one that it is running."""

    in_flight: int
    heaviest: Stage
    """Each of them counts as one of this stage, as it does in the compiler."""
    micro_batches: int

    def nbytes(self, held: Held) -> Any:
        saved = self.heaviest.saved_bytes(held) if self.in_flight > 1 else 0
        return (self.in_flight - 1) * saved + (self.micro_batches - 1) * held("inputs", 0)


@dataclass(frozen=True)
class Detail:
    """What formulas and reports are drawn from: one rank while it runs one stage."""

    local: LocalWork
    stage: Stage
    waiting: Waiting
    timing: StageTiming
    schedule: Schedule
    state: ModelState
    memory_bytes: dict[str, np.ndarray]
    """By kind, per position of one micro-batch, and then during the optimizer step."""

    @property
    def unrolling(self) -> Unrolling:
        return self.local.unrolling

    @property
    def costs(self) -> CostModel:
        return self.local.costs

    @cached_property
    def peak_position(self) -> int:
        return int(np.argmax(sum(self.memory_bytes.values())))

    @property
    def peak_bytes(self) -> int:
        return sum(int(each[self.peak_position]) for each in self.memory_bytes.values())

    def activation_bytes(self, costs: CostModel) -> np.ndarray:
        """Per position, at other sizes."""
        local = LocalWork(self.unrolling, costs)
        return local.activations_of(self.stage) + self.waiting.nbytes(local.held)

    def activations_at(self, position: int) -> Any:
        """As an expression of the symbolic sizes."""
        held = self.unrolling.held_at
        shift = self.stage.shifts(held)[position >= len(self.stage.forward)] if self.timing.program.cut else 0
        return held("all", int(self.stage.positions[position])) + shift + self.waiting.nbytes(held)


@dataclass(frozen=True)
class Rank:
    mesh: Mesh
    seconds: list[tuple[float, float, float]]
    """Per stage of the rank: a forward, a backward, and the last backward of a step."""
    compute_seconds: float
    """Per micro-batch."""
    optimizer_seconds: float
    exchange_seconds: float
    """Per step: summing the gradients that stages share, and spreading the new weights."""
    details: list[Detail]
    """Per stage of the rank, and per rank of its shard group that may be heaviest."""
    offload_seconds: float = 0.0
    stored_bytes: int = 0
    """Of model state that is offloaded."""


def price_ranks(placement: Placement, local: LocalWork, table: Timetable) -> list[Rank]:
    stages, ranks = local.stages(table.stages), []
    alike: dict[Any, Rank] = {}

    def kind(index: int) -> Any:
        zero = tuple(placement.partition.places[each][0].stage for each in placement.served.get(index, ()))
        return local.unrolling.origins[stages[index].positions].tobytes(), zero

    for place in range(table.ranks):
        # An earlier rank with the same work stands in, since it has at least as many micro-batches in flight.
        if (key := tuple(map(kind, range(place, table.stages, table.ranks)))) not in alike:
            alike[key] = _price_rank(placement, local, table, place)
        ranks.append(alike[key])
    return ranks


def _price_rank(placement: Placement, local: LocalWork, table: Timetable, place: int) -> Rank:
    costs, states, is_flat = local.costs, placement.states(place), placement.profile.flat_gradients
    stages = local.stages(table.stages)[place :: table.ranks]
    timings = [
        StageTiming(placement.of_stage(place + turn * table.ranks), local, stage) for turn, stage in enumerate(stages)
    ]
    schedules = [placement.schedule(each, local) for each in timings]
    heaviest = max(stages, key=lambda each: each.saved_bytes(local.held)) if len(stages) > 1 else stages[0]
    waiting = Waiting(table.in_flight(place), heaviest, table.micro_batches)
    seconds, details, exchanging, shared = [], [], 0.0, _shared_bytes(timings[0].program)
    for stage, timing, schedule in zip(stages, timings, schedules, strict=True):
        forward, backward = timing.forward(schedule), timing.backward(schedule)
        if is_flat:
            backward = [replace(each, position=timing.span["backward"].stop) for each in backward]
        seconds.append(_stage_seconds(timing, schedule, forward, backward, costs))
        exchanged = (gather_of(schedule.weights[each]) for each in exchanged_buckets(timing.program, schedule))
        exchanging += sum(costs.collective_seconds(call, timing.program) for call in exchanged)

        activations = local.activations_of(stage) + waiting.nbytes(local.held)
        others = [bucket for each in schedules if each is not schedule for bucket in each.gradients]
        for index, state in states.items():
            accumulating = table.micro_batches > 1
            held = stage_memory(
                timing, schedule, forward + backward, activations, costs, index, state, accumulating, others
            )
            # No micro-batch is in flight while the optimizer runs.
            held["activations"][-1] -= waiting.nbytes(local.held) - replace(waiting, in_flight=1).nbytes(local.held)
            held["communication"][-1] += max(shared, default=0)
            if is_flat:
                flat = sum(each.nbytes for each in (*schedule.gradients, *others))
                held["gradients"] = np.full(len(activations) + 1, flat * placement.profile.gradient_copies)
            held["optimizer"][-1] += 2 * state.gradient_bytes * placement.profile.widens_gradients
            details.append(Detail(local, stage, waiting, timing, schedule, state, held))
    return Rank(
        placement.program.mesh,
        seconds,
        sum(float(local.seconds[0][each.positions].sum()) for each in stages),
        costs.optimizer_seconds(max(states.values(), key=lambda each: each.gradient_bytes)),
        exchanging + sum(message_seconds(each, placement.program.mesh, costs.cluster) for each in shared),
        details,
    )


def _stage_seconds(
    timing: StageTiming, schedule: Schedule, forward: list[Action], backward: list[Action], costs: CostModel
) -> tuple[float, float, float]:
    def through(actions: list[Action]) -> float:
        return simulate(timing.events(schedule, actions, costs), costs.cluster.backend).seconds

    # Until the last micro-batch, `train_step` puts off the reductions of stages 0 and 1.
    early = [
        each
        for each in backward
        if each.verb.startswith("gather") or timing.partition.stage(schedule.gradients[each.bucket]) > 1
    ]
    first = through(forward) - (timing.elapsed[-1] - timing.elapsed[timing.span["forward"].stop])
    last = through(forward + backward) - first
    return first, last if len(early) == len(backward) else through(forward + early) - first, last


def _shared_bytes(program: Program) -> list[int]:
    """Per tied weight, what a rank receives of its gradient from the other stages that hold it."""
    shared = []
    for index, homes in enumerate(program.cut.homes if program.cut else ()):
        if len(homes) > 1 and program.parameters[index].trainable and program.holds(index):
            shared.append(program.parameters[index].nbytes * (len(program.holders(index)) - 1))
    return [each for each in shared if each]


def step_seconds(
    ranks: Sequence[Rank], local: LocalWork, table: Timetable, share: float, profile: ExecutionProfile
) -> tuple[float, float]:
    """Of a step of `share` full micro-batches, and how much of it the busiest rank waits for other stages."""
    staged = [ranks[stage % table.ranks].seconds[stage // table.ranks] for stage in range(table.stages)]
    forward, backward, last = (np.array(each) for each in zip(*staged, strict=True))
    after = np.array([each.optimizer_seconds + each.exchange_seconds + each.offload_seconds for each in ranks])

    def per_rank(seconds: np.ndarray) -> np.ndarray:
        return seconds.reshape(table.turns, table.ranks).sum(0)

    if profile.flat_gradients:
        after, last = after + per_rank(last - backward), backward
    busy = float(per_rank((forward + backward) * share + last - backward).max())
    if table.ranks == 1:
        return busy + float(after[0]), 0.0
    messages = [_message_seconds(each, local, ranks[0].mesh, profile) for each in local.stages(table.stages)[:-1]]
    if profile.blocking_messages:
        onward, back = np.append(messages, 0), np.append(0, messages)
        forward, backward, last = forward + onward, backward + back, last + back
        messages = [0.0] * len(messages)
    seconds = pipeline_seconds(table, forward.tolist(), backward.tolist(), messages, last.tolist())
    seconds -= (table.micro_batches - share) * float(per_rank(forward + backward).max())
    return seconds + float(after.max()), max(0.0, seconds - busy)


def _message_seconds(sender: Stage, local: LocalWork, mesh: Mesh, profile: ExecutionProfile) -> float:
    nbytes, costs = sender.sent_bytes(local.held), local.costs
    if not profile.scatters_messages:
        return message_seconds(nbytes, mesh, costs.cluster)
    gathering = costs.collective_seconds(Collective("all_gather", "tp", nbytes, None), local.unrolling.program)
    return message_seconds(nbytes / mesh.tp, mesh, costs.cluster) + gathering
