"""Make the trace of a shortened model stand for the whole one, so that the passes see a few blocks and not all.

The folded program has all of the model's parameters, so the partition and the model's state are the real ones. Each
block of its graph takes the place of one of the model's, with a count of the like ones that follow.
"""

from collections.abc import Hashable, Sequence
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
from autopar.planner.stacks import KEPT, Stack
from autopar.planner.workload import Traced
from autopar.strategy import timetable

Block = tuple[Stack, int]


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
            short[block[0].renamed(each.name, min(block[1], 1)) if block else each.name]
            for each, block in zip(traced.parameters, self._blocks, strict=True)
        ]
        pairs = list(enumerate(self._stand_ins))
        self.outline = replace(
            local,
            graph=fx.Graph(),
            parameters=tuple(replace(local.parameters[i], name=traced.parameters[index].name) for index, i in pairs),
            splits={index: local.splits[i] for index, i in pairs if i in local.splits},
            repeats=tuple(Repeat(stack.block(index), 1) for stack in self._stacks for index in range(KEPT)),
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
            if own is None and before and before[1] < KEPT - 1:
                labels[position] = before
        found: list[Unit] = []
        for block, run in groupby(range(len(labels)), labels.__getitem__):
            pieces = tuple(run)
            if block is None:
                found += [Unit(None, (piece,)) for piece in pieces]
                continue
            stack, index = block
            real = {0: [0], 1: range(1, stack.depth - 1), KEPT - 1: [stack.depth - 1]}.get(index, ())
            found += [Unit((stack, each), pieces) for each in real]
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
            (index == 0, self._treatment(resolution, (stack, index)))
            for stack in self._stacks
            for index in self._held(resolution, stage, stack)
        ]
        return tuple(others), tuple(blocks), stage == timetable(resolution.strategy).stages - 1

    def _folded(self, resolution: Resolution, stage: int, rank: int, share: float) -> Program:
        runs = {}
        for stack in self._stacks:
            treatments = [self._treatment(resolution, (stack, index), rank) for index in range(stack.depth)]
            runs[stack] = _runs(self._held(resolution, stage, stack), treatments, share)
        indices = []
        for parameter in self._local.parameters:
            block = self._block(parameter.name)
            name = block[0].renamed(parameter.name, runs[block[0]][block[1]].start) if block else parameter.name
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


def _runs(held: list[int], treatments: Sequence[Hashable], share: float) -> list[range]:
    """For each block of the graph, the model's that it stands for, so that those of `held` are all covered.

    The graph's first block is always the model's, which may have weights that the others lack.
    """
    start, stop = (held[0], held[-1] + 1) if held else (0, 0)
    divide = start + round(share * len(held))
    if start == 0 and len(held) >= KEPT:
        changes = (each for each in range(2, stop - 1) if treatments[each] != treatments[1])
        edges = [0, 1, next(changes, min(max(2, divide), stop - 2)), stop - 1, stop]
        return [range(*each) for each in pairwise(edges)]
    if start > 0 and len(held) >= KEPT - 1:
        return [
            range(1),
            *(range(*each) for each in pairwise([start, min(max(start + 1, divide), stop - 2), stop - 1, stop])),
        ]
    first = min(max(start, 1), len(treatments) - KEPT + 1)
    return [range(1), *(range(each, each + 1) for each in range(first, first + KEPT - 1))]
