"""Make the trace of a shortened model stand for the whole one, so that the passes see a few blocks and not all.

The folded program has all of the model's parameters, so the partition and the model's state are the real ones. Each
block of its graph takes the place of one of the model's, with a count of the like ones that it stands for.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise

from torch import fx

from autopar.cost_models.costs import CostModel
from autopar.ir import ops
from autopar.ir.blocks import Section
from autopar.ir.facts import Origin, facts
from autopar.ir.pipeline import Cut
from autopar.ir.program import Builder, Program, Repeat
from autopar.passes.pipeline_split.cutting import unit_seconds, units
from autopar.passes.pipeline_split.dataflow import Dataflow
from autopar.planner.resolution import Resolution
from autopar.planner.stacks import Stack
from autopar.planner.workload import Traced
from autopar.strategy import timetable

Block = tuple[Stack, int]


class UnfoldableError(Exception):
    """The traced blocks cannot stand for those of one pipeline stage."""


@dataclass(frozen=True)
class Unit:
    """What a pipeline never cuts: one of the whole model's blocks, or something between the stacks."""

    block: Block | None
    pieces: tuple[int, ...]
    """Those of the shortened program that stand for it."""


class Folding:
    def __init__(self, local: Program, traced: Traced) -> None:
        """`local` is `traced.program` after the local passes."""
        self._local, self._stacks = local, traced.stacks
        short = {each.name: index for index, each in enumerate(local.parameters)}
        self._indices = {each.name: index for index, each in enumerate(traced.parameters)}
        self._blocks = [self._block(each.name) for each in traced.parameters]
        self._stand_ins = [
            short[block[0].renamed(each.name, block[0].stand_in(block[1])) if block else each.name]
            for each, block in zip(traced.parameters, self._blocks, strict=True)
        ]
        pairs = list(enumerate(self._stand_ins))
        self.outline = replace(
            local,
            graph=fx.Graph(),
            parameters=tuple(replace(local.parameters[i], name=traced.parameters[index].name) for index, i in pairs),
            splits={index: local.splits[i] for index, i in pairs if i in local.splits},
            experts=frozenset(index for index, i in pairs if i in local.experts),
            repeats=tuple(Repeat(stack.block(index), 1) for stack in self._stacks for index in range(stack.kept)),
            is_traced=False,
        )
        """All the parameters and no node, from which the partition is made."""
        self._largest: dict[Block, int] = {}
        for index in sorted(range(len(pairs)), key=lambda index: self.outline.parameters[index].nbytes):
            if block := self._blocks[index]:
                self._largest[block] = index

    def _block(self, name: str) -> Block | None:
        return next(((stack, index) for stack in self._stacks if (index := stack.index_of(name)) is not None), None)

    @cached_property
    def _flow(self) -> Dataflow:
        return Dataflow(self._local)

    @cached_property
    def _pieces(self) -> list[Section]:
        return units(self._local, self._flow)

    @cached_property
    def units(self) -> list[Unit]:
        labels = [self._block(facts(piece.nodes[len(piece.nodes) // 2]).module) for piece in self._pieces]
        for position, (before, own) in enumerate(pairwise(labels), 1):
            if own is None and before and any(each and each[0] == before[0] for each in labels[position:]):
                labels[position] = before
        found: list[Unit] = []
        traced: dict[Block, tuple[int, ...]] = {}
        for block, run in groupby(range(len(labels)), labels.__getitem__):
            if block is None:
                found += [Unit(None, (piece,)) for piece in run]
                continue
            traced[block], (stack, index) = tuple(run), block
            if index == max(each[1] for each in labels if each and each[0] == stack):
                found += [Unit((stack, i), traced.get((stack, stack.stand_in(i)), ())) for i in range(stack.depth)]
        return found

    def unit_seconds(self, costs: CostModel) -> list[tuple[float, float]]:
        seconds = unit_seconds(self._local, self._flow, self._pieces, costs)
        return [
            (sum(seconds[i][0] for i in unit.pieces), sum(seconds[i][1] for i in unit.pieces)) for unit in self.units
        ]

    def cut(self, owners: Sequence[int]) -> Cut:
        """With each unit in the given stage. A later trace finds the stages by the weights that it reads."""
        blocks: dict[Block | None, int] = {}
        readers: dict[int, set[int]] = {}
        for unit, owner in zip(self.units, owners, strict=True):
            blocks[unit.block] = owner
            for index in self._weights_read[unit.pieces]:
                readers.setdefault(index, set()).add(owner)
        homes = [frozenset({0})]
        for block, stand_in in zip(self._blocks, self._stand_ins, strict=True):
            read = {blocks[block]} if block in blocks and block else readers.get(stand_in)
            homes.append(frozenset(read or {max(homes[-1])}))
        return Cut(tuple(homes[1:]), ((-2, 0),) * max(owners))

    @cached_property
    def _weights_read(self) -> dict[tuple[int, ...], set[int]]:
        return {
            pieces: {index for i in pieces for node in self._pieces[i].nodes for index in self._flow.weights(node)}
            for pieces in {unit.pieces for unit in self.units}
        }

    def stages(self, resolution: Resolution, sizes: Program, share: float = 0.0) -> list[list[Program]]:
        """As `Resolution.stages`. A stage stands in for later ones that have the same work beside the same state.

        `share` of a stage's like blocks have a stand-in of their own, for which the passes may decide otherwise.
        """
        table = timetable(resolution.strategy)
        outlines = [self._outline_of(resolution, stage) for stage in range(table.stages)]
        made: dict[Hashable, list[Program]] = {}
        stages = []
        for stage, outline in enumerate(outlines):
            turn, place = divmod(stage, table.ranks)
            if (key := (outline, tuple(outlines[place :: table.ranks]))) not in made:
                # The first and the last rank own an end of the model, and so see a stack as two kinds of blocks.
                first, *others = resolution.suspects(place)
                settled, made[key] = resolution.settled, []
                for rank in (first, *others[-1:]):
                    program = replace(
                        self._folded(resolution, stage, rank, share), symbols=sizes.symbols, virtual_stage=turn
                    )
                    made[key].append(resolution.run_passes(program, rank, settled)[-1].program)
            stages.append(made[key])
        return stages

    def _held(self, resolution: Resolution, stage: int, stack: Stack) -> list[int]:
        cut = resolution.settled.cut
        return [each for each in range(stack.depth) if not cut or stage in cut.homes[self._largest[stack, each]]]

    def _treatment(self, resolution: Resolution, block: Block, rank: int = 0) -> Hashable:
        assert resolution.settled.partition
        segment = resolution.settled.partition.places[self._largest[block]][0]
        return segment.zero, segment.offload, segment.bucket.owner == resolution.mesh.index("shard", rank)

    def _outline_of(self, resolution: Resolution, stage: int) -> Hashable:
        cut = resolution.settled.cut
        others = [i for i, block in enumerate(self._blocks) if not block and (not cut or stage in cut.homes[i])]
        blocks = [
            (index == 0, stack.kinds[index], self._treatment(resolution, (stack, index)))
            for stack in self._stacks
            for index in self._held(resolution, stage, stack)
        ]
        return tuple(others), tuple(blocks), stage == timetable(resolution.strategy).stages - 1

    def _folded(self, resolution: Resolution, stage: int, rank: int, share: float) -> Program:
        runs = {}
        for stack in self._stacks:
            treatments = [self._treatment(resolution, (stack, index), rank) for index in range(stack.depth)]
            runs[stack] = _runs(stack, self._held(resolution, stage, stack), treatments, share)
        indices = []
        for parameter in self._local.parameters:
            block = self._block(parameter.name)
            name = block[0].renamed(parameter.name, runs[block[0]][block[1]][0]) if block else parameter.name
            indices.append(self._indices[name])
        builder = Builder()
        for node in self._local.nodes:
            origin = facts(node).origin
            if origin and origin.kind == "parameter":
                builder.copy(node, origin=Origin("parameter", indices[origin.index]))
            elif node.target is ops.gradient:
                builder.copy(node).update_arg(1, indices[ops.literal(node)])
            else:
                builder.copy(node)
        repeats = (Repeat(stack.block(index), len(run)) for stack in runs for index, run in enumerate(runs[stack]))
        absent = frozenset(range(len(self._blocks))).difference(indices)
        return replace(self.outline, graph=builder.graph, repeats=tuple(repeats), absent=absent, is_traced=True)


def _runs(stack: Stack, held: list[int], treatments: Sequence[Hashable], share: float) -> list[list[int]]:
    """For each block of the graph, the model's that it stands for, so that those of `held` are all covered.

    The graph's other blocks take the places of some in earlier and later stages. Where a short stage lacks a traced
    block with the right settings, one with the same parameters serves.
    """
    if not held:
        return [[each] for each in range(stack.kept)]
    for labels in (stack.kinds, stack.families):
        for window, later in _windows(stack, held):
            if inside := _shared_out(stack, window, held, labels, treatments, share):
                return [*([each] for each in range(window.start)), *inside, *([each] for each in later)]
    raise UnfoldableError


def _windows(stack: Stack, held: list[int]) -> Iterator[tuple[range, list[int]]]:
    """The runs of the graph's blocks that could be the stage, the longest first, with places for those after them."""
    starts = [held[0]] if held[0] < stack.lead else range(stack.lead, min(held[0], stack.kept - 1) + 1)
    windows = (range(start, stop) for start in starts for stop in range(start + 1, stack.kept + 1))
    for window in sorted(windows, key=len, reverse=True):
        free = iter(range(held[-1] + 1, stack.depth))
        later = [
            next((each for each in free if stack.families[each] == family), -1)
            for family in stack.families[window.stop : stack.kept]
        ]
        if -1 not in later:
            yield window, later


def _shared_out(
    stack: Stack, window: range, held: list[int], labels: Sequence[int], treatments: Sequence[Hashable], share: float
) -> list[list[int]] | None:
    """`held` among the blocks of `window` that have their labels. The last of those stands for one block only."""
    if [each for each in window if each < stack.lead] != [each for each in held if each < stack.lead]:
        return None
    runs = {each: [each] for each in window if each < stack.lead}
    wanted, present = (Counter(labels[i] for i in blocks if i >= stack.lead) for blocks in (held, window))
    if wanted.keys() != present.keys() or present - wanted:
        return None
    for label in wanted:
        real, traced = ([i for i in blocks if i >= stack.lead and labels[i] == label] for blocks in (held, window))
        while traced and (len(traced) > 2 or traced[-1] == window[-1]):
            runs[traced.pop()] = [real.pop()]
        if len(traced) == 2:
            changes = (count for count, each in enumerate(real) if treatments[each] != treatments[real[0]])
            divide = next(changes, min(max(1, round(share * len(real))), len(real) - 1))
            runs[traced.pop()], real = real[divide:], real[:divide]
        if traced:
            runs[traced[0]] = real
        elif real:
            return None
    return [runs[each] for each in window]
