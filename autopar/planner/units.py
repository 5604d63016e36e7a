"""The pieces between which a pipeline may cut, as positions of a program's forward and backward."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from autopar.cost_models.compute import is_heavy
from autopar.cost_models.prediction import CostModel
from autopar.ir.blocks import Stretch
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.passes.pipeline_split.cutting import unit_seconds, units
from autopar.passes.pipeline_split.dataflow import Dataflow
from autopar.passes.tensor_parallel.gradient_sums import coalesced


@dataclass(frozen=True)
class Units:
    """Unit u is the positions from `forward[u]` to `forward[u + 1]`, and from `backward[u + 1]` to `backward[u]`."""

    forward: list[int]
    backward: list[int]
    is_block: list[bool]
    origins: list[int]
    """Per unit, that of the shortened program which stands for it."""

    def __len__(self) -> int:
        return len(self.is_block)


class Uncut:
    """A program as the pipeline pass gets it, with that pass's units and their times."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._pieces: dict[bool, list[Stretch]] = {}
        self._seconds: dict[Any, list[float]] = {}

    @cached_property
    def _flow(self) -> Dataflow:
        return Dataflow(self.program)

    @cached_property
    def whole(self) -> Program:
        """As the same passes leave it without a pipeline."""
        mesh = replace(self.program.mesh, pp=1)
        return replace(self.program, graph=coalesced(self.program.graph), mesh=mesh)

    def pieces(self, between_blocks: bool) -> list[Stretch]:
        if not self.program.is_traced:
            return [Stretch((node,), False) for node in self.program.calls(torch.ops.aten.sum.default)]
        if between_blocks not in self._pieces:
            self._pieces[between_blocks] = units(self.program, self._flow, between_blocks)
        return self._pieces[between_blocks]

    def seconds(self, between_blocks: bool, costs: CostModel) -> list[float]:
        pieces = self.pieces(between_blocks)
        if not self.program.is_traced:
            return [costs.node_seconds(each.nodes[0]) for each in pieces]
        if (key := (between_blocks, costs.cluster, *costs.hints.items())) not in self._seconds:
            self._seconds[key] = [sum(each) for each in unit_seconds(self.program, self._flow, pieces, costs)]
        return self._seconds[key]


def is_repeated(node: fx.Node) -> bool:
    return node.name.endswith("_again")


def find_units(pieces: Sequence[Stretch], nodes: Sequence[fx.Node], forward_stop: int) -> Units:
    """`nodes` are those of the pieces' program after the later passes, which keep the names of forward."""
    positions, forward = {node.name: position for position, node in enumerate(nodes[:forward_stop])}, [0]
    for piece in pieces[1:]:
        forward.append(next((positions[node.name] for node in piece.nodes if node.name in positions), forward[-1]))
    forward.append(forward_stop)
    is_block = [each.is_block for each in pieces] or [False]
    return Units(forward, _backward_bounds(nodes, forward), is_block, list(range(len(is_block))))


def _backward_bounds(nodes: Sequence[fx.Node], forward: list[int]) -> list[int]:
    """A unit's backward ends after its last product, where the work of the unit before it begins."""
    spans = [nodes[start:stop] for start, stop in pairwise(forward)]
    modules = [{facts(node).module for node in unit if node.op != "placeholder"} for unit in spans]
    products: dict[str, list[int]] = defaultdict(list)
    for index, unit in enumerate(spans):
        for node in (each for each in unit if is_heavy(each)):
            products[facts(node).module].append(index)
    derived: dict[str, list[int]] = defaultdict(list)
    for position in range(forward[-1], len(nodes)):
        if is_heavy(node := nodes[position]) and not is_repeated(node):
            derived[facts(node).module].append(position)
    ends = [0] * len(spans)
    for module, found in derived.items():
        # A module that runs in several units is differentiated in them in reverse.
        for count, position in enumerate(found) if module in products else ():
            index = products[module][-1 - count * len(products[module]) // len(found)]
            ends[index] = max(ends[index], position + 1)
    bounds = [forward[-1]]
    for index in range(len(spans) - 1, 0, -1):
        position, earlier = max(bounds[-1], ends[index]), modules[index - 1] - modules[index]
        while position < len(nodes) and facts(nodes[position]).module not in earlier:
            if is_heavy(nodes[position]):
                break
            position += 1
        bounds.append(position)
    return [len(nodes), *reversed(bounds)]
