"""Put independent work between the start of each tensor- or context-parallel collective and its wait.

Before:  dw = mm(t(dy), x); dx = mm(dy, w); wait(start_all_reduce(dx))
After:   dx = mm(dy, w); s = start_all_reduce(dx); dw = mm(t(dy), x); wait(s)

A collective gets as much work as the cost model says that it lasts, since more would only hold memory. None passes
another. The bucket pass then places those between replicas around the new order, which a group's ranks therefore share.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import fx

from autopar.ir import ops
from autopar.ir.collectives import collective
from autopar.ir.facts import facts
from autopar.ir.listing import format_seconds
from autopar.ir.program import Builder, Program
from autopar.passes.context import Context, Decision
from autopar.passes.declaration import compiler_pass

_SUBJECT = "hidden behind compute"
_REACH = 48
"""How many nodes are searched on either side."""


@compiler_pass(after="recompute", settles={"order": "group"})
def overlap(program: Program, context: Context) -> Program:
    moved = with_room(program, context)
    if (
        moved is not program
        and context.settled.order is None
        and context.profile(moved).peak_bytes > context.budget_bytes
    ):
        context.decisions[-1] = Decision(_SUBJECT, "nothing, since the budget has no room")
        return replace(program, extremes=moved.extremes)
    return moved


def with_room(program: Program, context: Context) -> Program:
    """The pass, where the budget is no concern."""
    if program.mesh.size("team") == 1 or not program.is_traced or context.is_trial:
        return program
    program = replace(program, extremes=program.extremes or (program, program))
    if (agreed := context.settled.order) is not None:
        nodes = {node.name: node for node in program.nodes}
        return _in_order(program, map(nodes.__getitem__, agreed)) if agreed and nodes.keys() == {*agreed} else program
    return _reordered(program, context)


def _reordered(program: Program, context: Context) -> Program:
    starts = [node for node in program.nodes if node.target in ops.STARTS and ops.axis_of(node) != "ep"]
    order, costs, total, hidden = list(program.nodes), context.costs, 0.0, 0.0
    position = 0
    for start in starts:
        position = order.index(start, position)
        seconds = costs.collective_seconds(collective(program, start, program.rank), program)
        total += seconds
        if order[position + 1].target is not ops.wait or ops.operand(order[position + 1]) is not start:
            continue
        later = _following(order[position + 2 : position + 2 + _REACH], start, order[position + 1], seconds, context)
        covered = sum(map(costs.node_seconds, later))
        first = max(0, position - _REACH)
        earlier = _preceding(order[first:position], start, seconds - covered, context)
        hidden += min(seconds, covered + sum(map(costs.node_seconds, earlier)))
        staying = [each for each in order[first:position] if each not in earlier]
        order[first : position + 2 + len(later)] = [*staying, start, *earlier, *later, order[position + 1]]
        position = first + len(staying)
    context.record(_SUBJECT, f"{format_seconds(hidden)} of {format_seconds(total)}")
    return _in_order(program, order)


def _in_order(program: Program, order: Iterable[fx.Node]) -> Program:
    builder = Builder()
    for node in order:
        builder.copy(node)
    return replace(program, graph=builder.graph, order=tuple(node.name for node in builder.copies))


def _may_cross(node: fx.Node, start: fx.Node) -> bool:
    """Random ops are seeded one by one, so they may. The program's own ops keep their place."""
    is_own = node.op == "placeholder" or ops.is_abstract(node)
    is_free = not is_own and not ops.defined_sizes(node)
    return is_free and facts(node).phase == facts(start).phase


def _touches(node: fx.Node, start: fx.Node) -> bool:
    return ops.view_base(ops.operand(start)) in map(ops.view_base, node.all_input_nodes)


def _following(
    nodes: Sequence[fx.Node], start: fx.Node, wait: fx.Node, seconds: float, context: Context
) -> list[fx.Node]:
    found = []
    for node in nodes:
        if seconds <= 0 or not _may_cross(node, start) or wait in node.all_input_nodes or _touches(node, start):
            break
        found.append(node)
        seconds -= context.costs.node_seconds(node)
    return found


def _preceding(nodes: Sequence[fx.Node], start: fx.Node, seconds: float, context: Context) -> list[fx.Node]:
    """Those that neither the start nor anything that stays before it needs."""
    found: list[fx.Node] = []
    needed = set(start.all_input_nodes)
    for node in reversed(nodes):
        if seconds <= 0 or not _may_cross(node, start):
            break
        if node in needed or _touches(node, start):
            needed.update(node.all_input_nodes)
        else:
            found.append(node)
            seconds -= context.costs.node_seconds(node)
    return found[::-1]
