"""Choose where the stages begin, and find those places again in a later trace."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from autopar.cost_models.costs import CostModel
from autopar.errors import StrategyError
from autopar.ir import ops
from autopar.ir.blocks import Section, find_blocks
from autopar.ir.collectives import collective
from autopar.ir.facts import facts
from autopar.ir.op_table import is_heavy
from autopar.ir.pipeline import Cut
from autopar.ir.program import Program
from autopar.passes.pipeline_split.assignment import Assignment, misplaced
from autopar.passes.pipeline_split.dataflow import Dataflow
from autopar.passes.sharding_partition import contiguous_owners


def units(program: Program, flow: Dataflow, between_blocks: bool = True) -> list[Section]:
    """What is never cut: the blocks and what lies between them, or else each product with a weight."""
    own = (node for node in program.phase("forward") if node not in flow.floating and not flow.follows(node))
    nodes = [node for node in own if node.target not in ops.RESULTS]
    if between_blocks:
        return find_blocks(nodes)
    products = [position for position, node in enumerate(nodes) if is_heavy(node) and flow.weights(node)]
    return [Section(tuple(nodes[start:stop]), True) for start, stop in pairwise([0, *products[1:], len(nodes)])]


def unit_seconds(
    program: Program, flow: Dataflow, pieces: Sequence[Section], costs: CostModel
) -> list[tuple[float, float]]:
    """Of each unit's forward and backward, with its tensor-parallel collectives."""
    placed = {node: index for index, piece in enumerate(pieces) for node in piece.nodes}
    stages = Assignment(program, flow, placed, len(pieces)).stages
    seconds, unit = [[0.0, 0.0] for _ in pieces], 0
    for node in reversed(program.graph.nodes):
        known = facts(node)
        unit = stages.get(node, unit) if node.op != "placeholder" and node.target not in ops.EFFECTS else unit
        if node.target in ops.STARTS:
            cost = costs.collective_seconds(collective(program, node, program.rank), program)
        else:
            cost = costs.node_seconds(node)
        if node.target is not ops.gradient and not (known.feeds and known.feeds.isdisjoint(program.expected_results)):
            seconds[unit][known.phase == "backward"] += cost
    return [(forward, backward) for forward, backward in seconds]


def balanced_stages(seconds: Sequence[tuple[float, float]], count: int) -> list[int]:
    """Each unit's stage, given its forward's and its backward's time."""
    return contiguous_owners([1 + round(1e9 * sum(each)) for each in seconds], count)


def choose_cut(program: Program, flow: Dataflow, count: int, costs: CostModel) -> Cut:
    """The heaviest stage is as light as any cut between the units allows."""
    between_blocks = len(pieces := units(program, flow)) >= count
    if not between_blocks and len(pieces := units(program, flow, False)) < count:
        raise StrategyError(
            f"pp={program.mesh.size('pp')} makes {count} pipeline stages, but the model has only {len(pieces)} "
            "layer(s) to give them. Lower pp or virtual_stages."
        )
    seconds = unit_seconds(program, flow, pieces, costs)
    owners = balanced_stages(seconds, count)
    placed = {node: owner for piece, owner in zip(pieces, owners, strict=True) for node in piece.nodes}
    marks = _marks(flow, pieces)
    totals = [[0.0, 0.0] for _ in range(count)]
    for owner, (forward, backward) in zip(owners, seconds, strict=True):
        totals[owner][0] += forward
        totals[owner][1] += backward
    return Cut(
        Assignment(program, flow, placed, count).homes,
        tuple(marks[owners.index(stage)] for stage in range(1, count)),
        between_blocks,
        tuple((forward, backward) for forward, backward in totals),
    )


def _marks(flow: Dataflow, pieces: Sequence[Section]) -> list[tuple[int, int]]:
    seen: Counter[int] = Counter()
    marks = []
    for piece in pieces:
        first = next((weights[0] for node in piece.nodes if (weights := flow.weights(node))), -1)
        marks.append((first, seen[first]))
        seen[first] += 1
    return marks


def follow_cut(program: Program, flow: Dataflow, cut: Cut) -> Assignment:
    """A call may take another path than the example did, so the weights that it reads can also move it on."""
    pieces, count = units(program, flow, cut.between_blocks), len(cut.starts) + 1
    starts = {mark: stage for stage, mark in enumerate(cut.starts, 1)}
    placed, stage = {}, 0
    for piece, mark in zip(pieces, _marks(flow, pieces), strict=True):
        stage = max(stage, starts.get(mark, 0))
        for node in piece.nodes:
            for index in flow.weights(node):
                stage = min((each for each in cut.homes[index] if each >= stage), default=count)
                if stage == count:
                    raise misplaced(program, index)
            placed[node] = stage
    assignment = Assignment(program, flow, placed, count, cut.homes)
    assignment.check()
    return assignment
