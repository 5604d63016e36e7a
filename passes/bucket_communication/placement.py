"""Decide the buckets and their order, and where in a particular trace each starts and is waited for.

A position is an index into the trace's nodes: an action at position p happens just before node p.
"""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Literal, TypeAlias

import numpy as np
from torch import fx

from autopar.cost_models.costs import CostModel
from autopar.cost_models.timeline import Event, Start, Wait, simulate
from autopar.cost_models.unrolling import Unrolling
from autopar.ir import ops
from autopar.ir.collectives import Collective, gather_of, reduction_of, replica_sum_of
from autopar.ir.facts import Phase, facts
from autopar.ir.program import Program
from autopar.ir.sharding import Bucket, Schedule, Segment, pack
from autopar.passes.bucket_sizes import runs_within

Verb: TypeAlias = Literal["gather", "gathered", "reduce", "reduced", "sum_replicas", "summed", "keep"]


@dataclass(frozen=True)
class Action:
    """A start (`gather`), its wait (`gathered`), or the hand-over of finished gradients (`keep`)."""

    position: int
    verb: Verb
    bucket: int


class Timing:
    """When one trace needs each parameter and finishes each gradient."""

    def __init__(self, program: Program) -> None:
        assert program.partition
        self.program, self.partition = program, program.partition
        self.nodes = list(program.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        backward = len(program.phase("forward"))
        self.span: dict[Phase, range] = {"forward": range(backward), "backward": range(backward, len(self.nodes))}
        self.views_of: dict[fx.Node, int] = program.bucketed_weights()
        """The parameter that each placeholder, or view of one, shows."""
        self.needed: dict[Phase, dict[int, int]] = {"forward": {}, "backward": {}}
        for position, node in enumerate(self.nodes):
            for source in node.all_input_nodes:
                if source in self.views_of:
                    self.needed[facts(node).phase].setdefault(self.views_of[source], position)
            if ops.is_view(node) and ops.operand(node) in self.views_of:
                self.views_of[node] = self.views_of[ops.operand(node)]
        self.finished = {
            ops.literal(sink): max(self.position[ops.operand(sink)] + 1, backward)
            for sink in program.calls(ops.gradient)
        }
        self.exchanges = [
            position
            for position in self.span["backward"]
            if self.nodes[position].target in ops.STARTS and ops.axis_of(self.nodes[position]) == "ep"
        ]
        self.trains = program.trains
        self._elapsed: np.ndarray | None = None

    def need(self, phase: Phase, bucket: Bucket) -> int | None:
        return min((self.needed[phase][each] for each in bucket.parameters if each in self.needed[phase]), default=None)

    def ready(self, bucket: Bucket) -> int | None:
        return max((self.finished[each] for each in bucket.parameters if each in self.finished), default=None)

    def gathers(self, phase: Phase, schedule: Schedule, order: Sequence[int]) -> list[tuple[int, int]]:
        """The start and the wait of each gather: it starts when the one before it is needed."""
        span = self.span[phase]
        needs = [span.stop if (need := self.need(phase, schedule.weights[each])) is None else need for each in order]
        waits = list(accumulate(reversed(needs), min))[::-1]
        return list(zip([span.start, *waits], waits, strict=False))

    def forward(self, schedule: Schedule) -> list[Action]:
        return _in_order(
            list(self._gather_actions(schedule.forward, self.gathers("forward", schedule, schedule.forward)))
        )

    @staticmethod
    def _gather_actions(order: Sequence[int], places: Sequence[tuple[int, int]]) -> Iterator[Action]:
        for index, bucket in enumerate(order):
            if index == 0:
                yield Action(places[0][0], "gather", bucket)
            if index + 1 < len(order):
                yield Action(places[index + 1][0], "gather", order[index + 1])
            yield Action(places[index][1], "gathered", bucket)

    def backward(self, schedule: Schedule) -> list[Action]:
        """Each start as early as this trace and the agreed order allow."""
        mesh, span = self.program.mesh, self.span["backward"]
        regathers = [bucket for kind, bucket in schedule.backward if kind == "gather"]
        places = dict(zip(regathers, self.gathers("backward", schedule, regathers), strict=True))
        actions: list[Action] = []
        last: list[Action] = []
        in_flight: list[int] = []

        def finish(bucket: int, position: int) -> None:
            if schedule.gradients[bucket].is_sharded:
                actions.append(Action(position, "reduced", bucket))
            if mesh.size(schedule.gradients[bucket].replica_axis) > 1:
                actions.append(Action(position, "sum_replicas", bucket))
                last.extend((Action(span.stop, "summed", bucket), Action(span.stop, "keep", bucket)))
                # Offloaded gradients leave the device as soon as the next bucket is on its way.
                while len(last) > 2 and self.partition.offload(schedule.gradients[bucket]):
                    actions.append(replace(last.pop(0), position=position))
            else:
                actions.append(Action(position, "keep", bucket))

        position = span.start
        edges = [span.start - 1, *self.exchanges, span.stop]
        for number, (kind, index) in enumerate(schedule.backward):
            # Whatever a rank recomputes, it starts each bucket between the same two exchanges as the others.
            earliest, latest = span.start, span.stop
            if schedule.exchanges and (before := schedule.exchanges[number]) <= len(self.exchanges):
                earliest, latest = edges[before] + 1, edges[before + 1]
            position = max(position, earliest)
            if kind == "gather":
                position = max(position, min(places[index][0], latest))
                actions += [
                    Action(position, "gather", index),
                    Action(max(position, places[index][1]), "gathered", index),
                ]
                continue
            bucket = schedule.gradients[index]
            position = max(position, self.ready(bucket) or span.start)
            if not bucket.is_sharded:
                finish(index, position)
                continue
            actions.append(Action(position, "reduce", index))
            in_flight.append(index)
            # A rank frees a bucket at its wait, so from stage 2 on only about two may be on their way.
            allowed = 2 * schedule.bucket_bytes if self.partition.zero(bucket) >= 2 else math.inf
            allowed = 0 if self.partition.offload(bucket) else allowed
            while len(in_flight) > 1 and sum(schedule.gradients[each].nbytes for each in in_flight) > allowed:
                finish(in_flight.pop(0), position)
        for index in in_flight:
            finish(index, span.stop)
        return _in_order(actions + last)

    @cached_property
    def _unrolling(self) -> Unrolling:
        return Unrolling(self.program)

    def elapsed(self, costs: CostModel) -> np.ndarray:
        """The seconds of local work before each moment of the step."""
        if self._elapsed is None:
            seconds = np.array([costs.node_seconds(node) for node in self.nodes])
            self._elapsed = np.append(0.0, np.cumsum(seconds[self._unrolling.origins]))
        return self._elapsed

    def step_seconds(self, schedule: Schedule, costs: CostModel) -> float:
        """What the cost model would say of the bucketed graph, without the graph being written."""
        program, unrolling, elapsed = self.program, self._unrolling, self.elapsed(costs)
        exchange = [
            Action(len(self.nodes), verb, each) for each in exchanged_buckets(program, schedule) for verb in _EXCHANGE
        ]
        phases: dict[Phase, list[Action]] = {
            "forward": self.forward(schedule),
            "backward": self.backward(schedule),
            "update": exchange,
        }
        steps: list[tuple[Hashable, Collective | None]] = []
        items = []
        for phase, actions in phases.items():
            for action in (each for each in actions if each.verb != "keep"):
                verb = _WAITS.get(action.verb, action.verb)
                bucket = (schedule.weights if verb == "gather" else schedule.gradients)[action.bucket]
                call = None if action.verb in _WAITS else self._collective(verb, bucket)
                steps.append(((verb, action.bucket), call))
                block = unrolling.block_of(program.module_of(bucket.parameters)) if program.repeats else None
                keeps_pace = action.verb == "reduced" and self.partition.zero(bucket) >= 2
                items.append((action.position, phase, block, keeps_pace))
        which, repetitions, keys = unrolling.unroll(items)
        times = np.maximum.accumulate(elapsed[unrolling.moments_before(keys)])
        seconds = [call and costs.collective_seconds(call, program) for _, call in steps]
        events: list[Event] = []
        for index, repetition, gap in zip(
            which.tolist(), repetitions.tolist(), np.diff(times, prepend=0).tolist(), strict=True
        ):
            key, call = steps[index]
            events += [
                gap,
                Start((key, repetition), call.axis, seconds[index] or 0.0) if call else Wait((key, repetition)),
            ]
        events.append(float(elapsed[-1] - times.max(initial=0.0)))
        return simulate(events, costs.sharing(program)).seconds

    def _collective(self, verb: Verb, bucket: Bucket) -> Collective:
        if verb == "sum_replicas":
            return replica_sum_of(bucket, self.program.mesh, self.program.rank)
        return gather_of(bucket) if verb == "gather" else reduction_of(bucket)


_EXCHANGE: tuple[Verb, ...] = ("gather", "gathered")
_WAITS: dict[Verb, Verb] = {"gathered": "gather", "reduced": "reduce", "summed": "sum_replicas"}


def _in_order(actions: list[Action]) -> list[Action]:
    return sorted(actions, key=lambda action: action.position)


def exchanged_buckets(program: Program, schedule: Schedule) -> list[int]:
    """The weight buckets that an optimizer step changes and that all ranks store.

    Those that `step()` must wait for go first, and the others follow in the order of construction.
    """
    assert program.partition
    places = program.partition.places

    def urgency(index: int) -> tuple[bool, int]:
        first = schedule.weights[index].slots[0].parameter
        return bool(places[first][0].working_dtype or first in program.splits), first

    exchanged = [
        index
        for index, bucket in enumerate(schedule.weights)
        if program.partition.zero(bucket) in (1, 2)
        and any(program.parameters[each].trainable for each in bucket.parameters)
    ]
    return sorted(exchanged, key=urgency)


def schedule_for(program: Program, timing: Timing, bucket_bytes: int) -> Schedule:
    """Buckets in the order in which this trace needs or finishes them.

    Parameters that this trace does not use travel too, next to their neighbours: another rank's trace may use them.
    """
    segments = [each for each in timing.partition.segments if program.serves(each.bucket.slots[0].parameter)]
    weights = tuple(
        each for segment in segments if segment.zero for each in _buckets(program, segment, bucket_bytes, False)
    )
    gradients = tuple(each for segment in segments for each in _buckets(program, segment, bucket_bytes, True))
    sharded = [index for index, bucket in enumerate(weights) if timing.partition.zero(bucket) == 3]
    needs = _fill_gaps([timing.need("forward", weights[each]) for each in sharded])
    forward = tuple(bucket for _, bucket in sorted(zip(needs, sharded, strict=True)))
    if not timing.trains:
        return Schedule(bucket_bytes, weights, (), forward, ())

    again = sorted((need, each) for each in sharded if (need := timing.need("backward", weights[each])) is not None)
    # Backward would begin by gathering what forward has just freed, with nothing to hide that behind, so one bucket
    # stays. Not in a pipeline, where each forward in flight would keep it.
    if len(again) > 2 and program.mesh.size("pp") == 1 and not timing.partition.offload(weights[again[0][1]]):
        del again[0]
    starts = [timing.span["backward"].start, *(need for need, _ in again)]
    ready = _fill_gaps([timing.ready(bucket) for bucket in gradients])
    entries: list[tuple[int, Literal["gather", "reduce"], int]]
    entries = [(start, "gather", bucket) for start, (_, bucket) in zip(starts, again, strict=False)]
    entries += [(position, "reduce", bucket) for bucket, position in reversed(list(enumerate(ready)))]
    backward = tuple((kind, bucket) for _, kind, bucket in sorted(entries, key=lambda entry: entry[0]))
    moments = sorted(position for position, _, _ in entries) if timing.exchanges else []
    exchanges = tuple(bisect_left(timing.exchanges, each) for each in moments)
    return Schedule(bucket_bytes, weights, gradients, forward, backward, exchanges)


def _fill_gaps(positions: list[int | None]) -> list[int]:
    """Each None takes the value before it."""
    return list(accumulate(positions, lambda before, own: before if own is None else own, initial=0))[1:]  # type: ignore[arg-type]


def _buckets(program: Program, segment: Segment, limit_bytes: int, trainable_only: bool) -> Iterator[Bucket]:
    whole = segment.bucket
    if segment.working_dtype and not trainable_only:
        whole = replace(whole, dtype=segment.working_dtype)

    def travels(index: int) -> bool:
        return program.parameters[index].trainable or not trainable_only

    if whole.owner is None:
        if any(map(travels, whole.parameters)) and not program.absent.issuperset(whole.parameters):
            yield whole
        return
    for wanted, members in groupby(whole.parameters, travels):
        for run in runs_within(program, members, limit_bytes):
            if wanted and not program.absent.issuperset(run):
                numels = {index: program.parameters[index].numel for index in run}
                yield pack(numels, whole.dtype, whole.owner, program.mesh.size("shard"), whole.ep)
