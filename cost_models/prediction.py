"""The time and the peak memory of a training step. The planner, `explain()`, the dumps and the report all ask here."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
from torch import fx

from autopar.cost_models import communication, offload
from autopar.cost_models.constants import LIKELY_RANGE
from autopar.cost_models.costs import CostModel
from autopar.cost_models.pipeline import pipeline_seconds
from autopar.cost_models.profile import Profile
from autopar.cost_models.timeline import Event, Start, Timeline, Wait, simulate
from autopar.cost_models.weight_gradients import postponable
from autopar.ir import op_table, ops
from autopar.ir.collectives import Collective, collective
from autopar.ir.facts import PHASES, Phase, facts
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.program import Program
from autopar.ir.specialise import is_deferrable
from autopar.ir.work import output_bytes


class StageCost:
    """One rank's work on one pipeline stage, which without a pipeline is the whole model."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.program, self.costs = profile, profile.program, profile.costs
        self._nodes, self.sharing = profile.unrolling.nodes, profile.costs.sharing(profile.program)
        self.calls: dict[int, Collective] = {
            position: collective(self.program, node, self.program.rank)
            for position, node in enumerate(self._nodes)
            if node.target in ops.STARTS
        }

    @cached_property
    def kernel_seconds(self) -> np.ndarray:
        """Per position."""
        view_seconds = self.costs.cluster.device.view_seconds
        return np.array([view_seconds * _is_called_view(node) or self.costs.node_seconds(node) for node in self._nodes])

    @cached_property
    def _in_phase(self) -> dict[Phase, np.ndarray]:
        phases = np.array([PHASES.index(facts(node).phase) for node in self._nodes])
        return {phase: phases == number for number, phase in enumerate(PHASES)}

    @cached_property
    def starved_seconds(self) -> np.ndarray:
        """Per position, how long the device waits for the host. It is spread evenly over a phase's kernels."""
        counts, starved = self.profile.unrolling.counts, np.zeros(len(self._nodes))
        for phase in PHASES[:2]:
            is_kernel = self._in_phase[phase] & (self.kernel_seconds > 0)
            own = [each for each in self.calls if self._in_phase[phase][each] and self.transfers[each][1]]
            launched = [each for each in own if not is_deferrable(self.program, self._nodes[each])]
            inline = {
                each: self.transfers[each][1] for each in own if self._nodes[each].target not in ops.BUCKET_STARTS
            }
            if kernels := counts[is_kernel].sum():
                busy = (self.kernel_seconds * counts)[is_kernel].sum() + self.total(inline)
                starved[is_kernel] = self.costs.starved_seconds(busy, kernels, counts[launched].sum()) / kernels
                if phase == "forward":
                    starved[is_kernel] += self.costs.call_seconds(self.program) / kernels
        return starved

    @cached_property
    def transfers(self) -> dict[int, tuple[str, float]]:
        """By position, the stream and the seconds of what starts there."""
        program, costs = self.program, self.costs
        transfers: dict[int, tuple[str, float]] = {
            position: (call.axis, costs.collective_seconds(call, program)) for position, call in self.calls.items()
        }
        for position, node in enumerate(self._nodes):
            if paged := offload.node_transfer(program, node, costs.sizes):
                transfers[position] = ("offload", offload.transfer_seconds(costs.cluster, *paged))
            elif node.target is ops.sum_over_stages:
                transfers[position] = ("pp", costs.shared_gradient_seconds(program, ops.literal(node)))
        return transfers

    def events(self, phase: Phase, defers: bool = False) -> Iterator[Event]:
        """With `defers`, of a backward that is not the step's last."""
        unrolling, nodes = self.profile.unrolling, self._nodes
        if not (in_phase := self._in_phase[phase]).any():
            return
        awaited = {
            position: self.profile.positions[ops.operand(node).name]
            for position, node in enumerate(nodes)
            if node.target in (ops.wait, ops.fetched)
        }
        skipped = {each for each in self.calls if defers and is_deferrable(self.program, nodes[each])}
        is_event = np.zeros(len(nodes), dtype=bool)
        is_event[[each for each in (*self.transfers, *awaited) if awaited.get(each, each) not in skipped]] = True
        elapsed = np.cumsum(((self.kernel_seconds + self.starved_seconds) * in_phase)[unrolling.origins])
        moments, done = np.flatnonzero((is_event & in_phase)[unrolling.origins]), 0.0
        for now, position, repetition in zip(
            *(each[moments].tolist() for each in (elapsed, unrolling.origins, unrolling.repetitions)), strict=True
        ):
            yield now - done
            done = now
            if position in awaited:
                # What a repeated block waits for may have been started once, before all of them.
                yield Wait((awaited[position], min(repetition, int(unrolling.counts[awaited[position]]) - 1)))
                continue
            yield Start((position, repetition), *self.transfers[position])
            if phase in ("finish", "update") and position not in self.calls:
                yield Wait((position, repetition))
        yield float(elapsed[-1]) - done if len(elapsed) else 0.0

    @cached_property
    def timelines(self) -> dict[Phase, Timeline]:
        return {phase: simulate(self.events(phase), self.sharing) for phase in PHASES}

    @cached_property
    def early_backward(self) -> Timeline:
        if self.costs.micro_batches == 1 or not any(is_deferrable(self.program, self._nodes[i]) for i in self.calls):
            return self.timelines["backward"]
        return simulate(self.events("backward", defers=True), self.sharing)

    def optimizer_events(self) -> list[Event]:
        if not self.program.trains:
            return []
        events: list[Event] = [self.costs.optimizer_seconds(self.profile.state)]
        if paging := self.costs.paged_optimizer_seconds(self.program):
            events += [Start((), "offload", paging), Wait(())]
        return events

    def last_events(self) -> list[Event]:
        """Of the last micro-batch, which is the one that reduces all gradients, and of the update."""
        before = (event for phase in PHASES[:3] for event in self.events(phase))
        return [*before, *self.optimizer_events(), *self.events("update")]

    def total(self, amounts: Mapping[int, float]) -> float:
        """Of something per position, at full depth."""
        return sum(amount * int(self.profile.unrolling.counts[position]) for position, amount in amounts.items())

    @cached_property
    def late_share(self) -> float:
        """Of backward's compute, what a zero-bubble timetable puts off."""
        later, seconds = postponable(self.program), self.kernel_seconds * self.profile.unrolling.counts
        whole = seconds[[facts(node).phase == "backward" for node in self._nodes]].sum()
        return float(seconds[[node in later for node in self._nodes]].sum() / whole) if whole else 0.0

    @cached_property
    def message_seconds(self) -> float:
        """Of what forward sends to the next stage. Backward returns gradients of the same size."""
        sent = (ops.operand(node) for node in self.program.calls(ops.send) if facts(node).phase == "forward")
        return self.costs.message_seconds(self.program, sum(map(output_bytes, sent)))


@dataclass(frozen=True)
class Prediction:
    step_seconds: float
    """Of one optimizer step, with all its micro-batches."""
    compute_seconds: float
    """In the kernels of forward and backward."""
    optimizer_seconds: float
    host_seconds: float
    """How long a GPU waits for its host to launch kernels."""
    straggler_seconds: float
    """How long the mean rank waits for the slowest device."""
    bubble_seconds: float
    """How long the busiest rank of a pipeline waits for the others."""
    offload_seconds: float
    heaviest: StageCost
    """The stage and the rank on which memory peaks."""
    stages: Sequence[StageCost]
    """Per pipeline stage, on its first rank."""

    @property
    def peak_bytes(self) -> int:
        return self.heaviest.profile.peak_bytes

    @cached_property
    def memory_bytes(self) -> dict[str, int]:
        """At the peak, by kind."""
        return self.heaviest.profile.peak_by_kind()

    @property
    def likely_seconds(self) -> tuple[float, float]:
        """Four in five published runs lay in such a range around their prediction."""
        return LIKELY_RANGE[0] * self.step_seconds, LIKELY_RANGE[1] * self.step_seconds

    @property
    def parts(self) -> dict[str, float]:
        """The step's seconds by cause. They add up to it."""
        known = {
            "bubble": self.bubble_seconds,
            "offload": self.offload_seconds,
            "optimizer": self.optimizer_seconds,
            "host": self.host_seconds,
            "slow ranks": self.straggler_seconds,
        }
        exposed = max(0.0, self.step_seconds - self.compute_seconds - sum(known.values()))
        return {"compute": self.compute_seconds, "communication": exposed, **known}

    @cached_property
    def stored_bytes(self) -> int:
        """The most model state that a rank offloads."""
        chunks = (each.costs.chunks(each.program).values() for each in (self.heaviest, *self.stages))
        return max(sum(chunk.total_bytes for chunk in own) for own in chunks)

    @property
    def sent_bytes(self) -> int:
        """By the heaviest rank's collectives, on average over their ranks, in a step of one micro-batch."""
        stage, mesh = self.heaviest, self.heaviest.program.mesh
        # Times the world's size each is a whole number, so that only the sum is rounded.
        sent = {
            position: stage.costs.sizes(communication.sent_bytes(call, mesh) * mesh.world_size)
            for position, call in stage.calls.items()
        }
        return int(stage.total(sent)) // mesh.world_size

    @property
    def paged_bytes(self) -> int:
        """Fetched from offload's stores and evicted to them, likewise."""
        stage = self.heaviest
        program, nodes = stage.program, stage.profile.unrolling.nodes
        transfers = (offload.node_transfer(program, node, stage.costs.sizes) for node in nodes)
        updates = map(offload.optimizer_moved_bytes, stage.costs.chunks(program).values()) if program.trains else ()
        return int(stage.total({position: each[1] for position, each in enumerate(transfers) if each})) + sum(updates)

    def __str__(self) -> str:
        times = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in self.parts.items() if seconds > 1e-9)
        kinds = ", ".join(f"{kind} {format_bytes(count)}" for kind, count in self.memory_bytes.items() if count)
        lines = [f"step {format_seconds(self.step_seconds)}: {times}", f"peak {format_bytes(self.peak_bytes)}: {kinds}"]
        if count := self.heaviest.total(dict.fromkeys(self.heaviest.calls, 1)):
            lines.append(f"a micro-batch has {count} collectives, which send {format_bytes(self.sent_bytes)} a rank")
        if self.paged_bytes:
            lines.append(f"offload moves {format_bytes(self.paged_bytes)}")
        nodes = (node for stage in self.stages for node in stage.program.nodes)
        if blind := Counter(ops.name_of(node) for node in nodes if op_table.is_priced_blindly(node)):
            lines.append(f"priced by their bytes alone, since their FLOPs are unknown: {', '.join(sorted(blind))}")
        return "\n".join(lines)


def _is_called_view(node: fx.Node) -> bool:
    return ops.is_view(node) and node.target is not operator.getitem


def stage_cost(program: Program, costs: CostModel) -> StageCost:
    return StageCost(Profile(program, costs))


def predict(stages: Sequence[Sequence[StageCost]]) -> Prediction:
    """`stages` has, for each pipeline stage, the ranks that may be its slowest or its fullest."""
    firsts = [each[0] for each in stages]
    table = firsts[0].costs.timetable
    ranks, count = min(table.ranks, len(stages)), table.micro_batches

    def per_rank(seconds: Sequence[float]) -> np.ndarray:
        return np.reshape(seconds, (-1, ranks)).sum(0)

    def over_the_step(measure: Callable[[Timeline], float]) -> np.ndarray:
        return per_rank(
            [
                count * measure(each.timelines["forward"])
                + (count - 1) * measure(each.early_backward)
                + measure(each.timelines["backward"])
                for each in firsts
            ]
        )

    optimizers = [
        max((simulate(each.optimizer_events(), each.sharing) for each in own), key=lambda each: each.seconds)
        for own in stages[:ranks]
    ]
    after = [[each.timelines["finish"], each.timelines["update"]] for each in firsts]
    for own, optimizer in zip(after, optimizers, strict=False):
        own.append(optimizer)

    def afterwards(measure: Callable[[Timeline], float]) -> np.ndarray:
        return per_rank([sum(map(measure, own)) for own in after])

    busy = seconds = float(over_the_step(attrgetter("seconds")).max())
    if ranks > 1:
        forward, last = ([each.timelines[phase].seconds for each in firsts] for phase in PHASES[:2])
        early = [each.early_backward.seconds for each in firsts]
        late = [each.late_share for each in firsts if table.kind == "zero_bubble"]
        seconds = pipeline_seconds(table, forward, early, [each.message_seconds for each in firsts], last, late)
    computing, paging = attrgetter("compute_seconds"), lambda timeline: timeline.waited.get("offload", 0.0)
    busiest = int((working := over_the_step(computing)).argmax())
    starved = per_rank([count * each.starved_seconds @ each.profile.unrolling.counts for each in firsts])[busiest]
    straggling = firsts[0].costs.cluster.straggling * float(working[busiest])
    return Prediction(
        step_seconds=seconds + straggling + float(afterwards(attrgetter("seconds")).max()),
        compute_seconds=float(working[busiest] - starved),
        optimizer_seconds=float(afterwards(computing)[busiest]),
        host_seconds=float(starved),
        straggler_seconds=straggling,
        bubble_seconds=max(0.0, seconds - busy),
        offload_seconds=float((over_the_step(paging) + afterwards(paging)).max()),
        heaviest=max((each for own in stages for each in own), key=lambda each: each.profile.peak_bytes),
        stages=firsts,
    )


def predict_alone(program: Program, costs: CostModel) -> Prediction:
    """For the program's own rank, as if no other were slower."""
    return predict([[stage_cost(program, costs)]])
