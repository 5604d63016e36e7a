"""One rank's forward and backward at full depth, as arrays, from the program of the shortened model.

The middle block's part of forward and of backward is laid end to end as often as the model repeats it. Nothing here
depends on how data parallelism shards the model, so one unrolling serves every ZeRO stage.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import sympy

from autopar.cost_models import memory
from autopar.cost_models.compute import work
from autopar.cost_models.prediction import CostModel
from autopar.cost_models.scratch import kernel_scratch_bytes
from autopar.cost_models.timeline import Start, Wait, simulate
from autopar.ir import ops
from autopar.ir.collectives import collective
from autopar.ir.facts import Phase, facts, tensor_types
from autopar.ir.program import Program
from autopar.ir.specialise import specialise
from autopar.passes.bucket_communication import bucketed
from autopar.passes.bucket_communication.placement import Timing, schedule_for
from autopar.passes.context import Context
from autopar.passes.overlap import reordered
from autopar.planner.units import Uncut, Units, find_units, is_repeated
from autopar.planner.workload import Traced

Group: TypeAlias = Literal["all", "kept", "carried", "crossing", "inputs"]
"""Of activations: those that forward keeps for backward, those that backward makes, those that a later node of
forward reads, and the micro-batch itself."""


@dataclass(frozen=True)
class _Period:
    """Positions of the shortened program that occur `count` times."""

    span: range
    count: int
    stack: int
    phase: Phase


class Unrolling:
    def __init__(self, local: Program, uncut: Uncut, traced: Traced, context: Context, overlaps: bool) -> None:
        """`local` has been through the passes up to recompute, for a mesh without data parallelism."""
        local = reordered(local, context) if overlaps and local.mesh.tp > 1 else local
        program, backend = bucketed(local, schedule_for(local, Timing(local), 0)), context.costs.cluster.backend
        self.program = program = specialise(program, program.expected_results)
        self.nodes, self.uncut = list(program.nodes), uncut
        self._units: dict[bool, Units] = {}
        self._activations = [each for each in memory.storages(program, backend) if each.kind != "gradients"]
        positions = {node: position for position, node in enumerate(self.nodes)}
        for node in program.calls(ops.adopt_gradient):
            # In a bucket of several, this gradient is a temporary until it is copied in.
            made = positions[ops.view_base(ops.operand(node))]
            self._activations.append(memory.Storage(facts(node).value.nbytes, "activations", made, positions[node]))
        self._flops = {position: flops for position, node in enumerate(self.nodes) if (flops := work(node).flops) != 0}
        heavy = [(position, facts(self.nodes[position])) for position in self._flops]
        self._periods = sorted(
            (period for index in range(len(traced.stacks)) for period in _periods(heavy, traced, index)),
            key=lambda each: each.span.start,
        )
        pieces, start = [], 0
        for period in self._periods:
            pieces += [np.arange(start, period.span.start), np.tile(np.array(period.span), period.count)]
            start = period.span.stop
        self.origins = np.concatenate([*pieces, np.arange(start, len(self.nodes))]).astype(int)
        """Per position at full depth, the position in the shortened program."""
        self.forward_stop = self._unrolled(len(program.phase("forward")), None, 0)
        self._place_parameters(traced)

    def _unrolled(self, position: int, stack: int | None, repetition: int) -> int:
        """Where a position lies at full depth, for one repetition of a stack's middle block."""
        shifted = position
        for period in self._periods:
            length = len(period.span)
            # A period starts after a product, so the block's last few ops fall just behind it.
            if period.stack == stack and period.span.start <= position < period.span.stop + length // 2:
                shifted += length * (repetition if period.phase == "forward" else period.count - 1 - repetition)
            elif position >= period.span.stop:
                shifted += length * (period.count - 1)
        return shifted

    def _place_parameters(self, traced: Traced) -> None:
        program, shallow = self.program, Timing(self.program)
        finished = {ops.literal(node): shallow.position[node] + 1 for op in ops.WRITES for node in program.calls(op)}
        indices = {each.name: index for index, each in enumerate(program.parameters)}
        self.needed: dict[Phase, dict[int, int]] = {"forward": {}, "backward": {}}
        self.released: dict[Phase, dict[int, int]] = {"forward": {}, "backward": {}}
        tables = [(self.needed[each], shallow.needed[each]) for each in self.needed]
        tables += [(self.released[each], shallow.released[each]) for each in self.released]
        self.finished: dict[int, int] = {}
        reads: dict[int, list[int]] = {}
        for position in shallow.span["forward"]:
            for each in filter(shallow.views_of.__contains__, self.nodes[position].all_input_nodes):
                reads.setdefault(shallow.views_of[each], []).append(position)
        self._weights = set(shallow.views_of)
        self.readers: list[list[int]] = []
        """Per parameter, the positions of forward that read it."""
        parameters, splits = [], {}
        for index, parameter in enumerate(traced.parameters):
            found = ((i, stack.stand_in(parameter.name)) for i, stack in enumerate(traced.stacks))
            stack, (name, repetition) = next(((i, each) for i, each in found if each), (None, (parameter.name, 0)))
            if stack is not None and traced.stacks[stack].index_of(name) != 1:
                stack = None
            source = indices[name]
            parameters.append(replace(program.parameters[source], name=parameter.name))
            self.readers.append([self._unrolled(each, stack, repetition) for each in reads.get(source, ())])
            if source in program.splits:
                splits[index] = program.splits[source]
            for full, short in ((self.finished, finished), *tables):
                if source in short:
                    full[index] = self._unrolled(short[source], stack, repetition)
        self.parameters, self.splits = tuple(parameters), splits

    def units(self, between_blocks: bool) -> Units:
        """At full depth."""
        if between_blocks not in self._units:
            short = find_units(self.uncut.pieces(between_blocks), self.nodes, len(self.program.phase("forward")))
            forward, backward = (
                np.repeat(np.arange(len(self.origins) + 1), counts[np.append(self.origins, len(self.nodes))])
                for counts in (
                    np.bincount(np.array(each[1:-1], dtype=int), minlength=len(self.nodes) + 1)
                    for each in (short.forward, short.backward)
                )
            )
            numbers = dict(zip(short.forward, short.origins, strict=False))
            origins = [0, *(numbers.get(each, 0) for each in self.origins[forward].tolist())]
            if len(backward) != len(forward):
                # Frozen blocks have no backward to repeat.
                backward = np.append(backward, [len(self.origins)] * len(forward))[: len(forward)]
            self._units[between_blocks] = Units(
                [0, *forward.tolist(), self.forward_stop],
                [len(self.origins), *backward[::-1].tolist(), self.forward_stop],
                [short.is_block[each] for each in origins],
                origins,
            )
        return self._units[between_blocks]

    @cached_property
    def _groups(self) -> dict[Group, list[memory.Storage]]:
        backward = len(self.program.phase("forward"))
        positions = {node: position for position, node in enumerate(self.nodes[:backward])}
        crossing = []
        for node, position in positions.items():
            readers = [positions[each] for each in node.users if each in positions and facts(each).value is not None]
            if readers and node.op != "placeholder" and node not in self._weights:
                nbytes = sum(each.nbytes for each in tensor_types(facts(node).value))
                crossing.append(memory.Storage(nbytes, "activations", position, max(readers) - 1))
        made = [
            each for each in self._activations if each.first >= backward or self.nodes[each.first].op != "placeholder"
        ]
        inputs = [facts(each) for each in self.program.placeholders("tensor").values()]
        return {
            "all": self._activations,
            "kept": [each for each in made if each.first < backward <= each.last],
            "carried": [replace(each, last=each.last - 1) for each in made if each.first >= backward],
            "crossing": crossing,
            "inputs": [memory.Storage(each.value.nbytes, "activations", 0, 0) for each in inputs if each.dp == "split"],
        }

    def held_bytes(self, group: Group, costs: CostModel) -> np.ndarray:
        live = np.array(memory.live_bytes(self._groups[group], len(self.nodes), costs.sizes)[:-1], dtype=np.int64)
        return np.maximum(np.cumsum(np.diff(live, prepend=0)[self.origins]), 0)

    def held_at(self, group: Group, position: int) -> Any:
        """The same at one position, as an expression of the symbolic sizes."""
        passed = np.bincount(self.origins[: position + 1], minlength=len(self.nodes) + 2)
        storages = self._groups[group]
        return sympy.Add(*(each.nbytes * int(passed[each.first] - passed[each.last + 1]) for each in storages))

    def seconds(self, costs: CostModel) -> tuple[np.ndarray, np.ndarray]:
        """Per position, the time of compute and what tensor-parallel collectives add to it."""
        program = self.program
        computing = np.array([costs.node_seconds(node) for node in self.nodes])
        waiting = np.zeros(len(self.nodes))
        for position, node in enumerate(self.nodes):
            if node.target in ops.STARTS:
                start = Start(node, "tp", costs.collective_seconds(collective(program, node, 0), program))
                beside = float(computing[position : self.nodes.index(next(iter(node.users)), position)].sum())
                waiting[position] = simulate((start, beside, Wait(node)), costs.cluster.backend).exposed_seconds
        # Gradients that are summed over the sequence are all written at the very end, so there the blocks coincide.
        writes = np.bincount(np.array(list(self.finished.values()), dtype=int) - 1, minlength=len(self.origins))
        return computing[self.origins] * np.maximum(writes, 1), waiting[self.origins]

    def activation_bytes(self, costs: CostModel) -> np.ndarray:
        """Per position, everything alive other than model state and buckets."""
        scratch = np.array(
            [kernel_scratch_bytes(node, costs.cluster, costs.sizes) for node in self.nodes], dtype=np.int64
        )
        return self.held_bytes("all", costs) + scratch[self.origins]

    def kept_per_block(self) -> Any:
        """The bytes that each repetition of the first stack's middle block keeps for backward, as an expression."""
        span = next(each.span for each in self._periods if each.phase == "forward")
        backward = len(self.program.phase("forward"))
        return sympy.Add(*(each.nbytes for each in self._activations if each.first in span and each.last >= backward))

    def counts(self) -> np.ndarray:
        """How often each node of the shortened program runs."""
        return np.bincount(self.origins, minlength=len(self.nodes))

    def flops(self, costs: CostModel) -> float:
        """Of the products, those that recompute repeats left out."""
        counts = self.counts()
        own = (position for position in self._flops if not is_repeated(self.nodes[position]))
        return float(sum(costs.sizes(self._flops[position]) * int(counts[position]) for position in own))


def _periods(heavy: list[tuple[int, Any]], traced: Traced, index: int) -> list[_Period]:
    """From after one block's last product to after the next one's."""
    stack, periods = traced.stacks[index], []
    phases: tuple[tuple[Phase, int], ...] = (("forward", 0), ("backward", 2))
    for phase, before in phases:
        last = {stack.index_of(known.module): position for position, known in heavy if known.phase == phase}
        if before in last and 1 in last:
            periods.append(_Period(range(last[before] + 1, last[1] + 1), stack.depth - 2, index, phase))
    return periods
