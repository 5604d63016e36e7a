"""Narrow a program's backward to what one particular `backward()` call needs.

Forward is left alone, because it has already run by the time that is known.
"""

from collections.abc import Collection
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.mesh import SPLITTING_AXES
from autopar.ir.program import Builder, Program

_REDUCTIONS = (ops.start_reduce, ops.start_replica_sum)
_BUCKETS = (*_REDUCTIONS, ops.open_bucket, *ops.KEEPS)
_SINKS = (*ops.WRITES, ops.input_gradient, ops.send)


_NARROWED: WeakKeyDictionary[fx.Graph, dict[frozenset[int], fx.Graph]] = WeakKeyDictionary()
"""The cost model and then the first backward ask for the same one."""


def is_deferrable(program: Program, node: fx.Node) -> bool:
    """Whether the node reduces or keeps gradients that may wait for a later backward, as at ZeRO stages 0 and 1."""
    if node.target not in (*_REDUCTIONS, *ops.KEEPS):
        return False
    assert program.partition and program.schedule
    return program.partition.zero(program.schedule.gradients[ops.literal(node)]) < 2


def specialise(
    program: Program, results: Collection[int], parameters: Collection[int] | None = None, defer: bool = False
) -> Program:
    """Keep the backward of `results` alone, and the gradients of `parameters` alone (all of them by default).

    Collectives between data-parallel ranks stay, since the other ranks may have used other results. With `defer`,
    gradients at stages 0 and 1 stay in their buckets unreduced.
    """
    if parameters is not None or defer:
        return replace(program, graph=_narrowed(program, results, parameters, defer))
    if set(results) >= set(program.placeholders("tangent")):
        return program
    known = _NARROWED.setdefault(program.graph, {})
    if (key := frozenset(results)) not in known:
        known[key] = _narrowed(program, results, None, False)
    return replace(program, graph=known[key])


def with_gradients_shown(program: Program, results: Collection[int]) -> Program | None:
    """With a `show_gradient` for each of these inner results. None if a pass has done away with one's gradient."""
    totals = {}
    for index in results:
        node = program.placeholders("tangent")[index]
        for _ in range(program.inner_results[index]):
            following = next(iter(node.users), node)
            if len(node.users) != 1 or not ops.is_plain_sum(following) or _is_divided(following):
                return None
            node = following
        totals[node] = index
    builder = Builder()
    for node in program.nodes:
        copy = builder.copy(node)
        if node in totals:
            builder.copies[node] = builder.call(ops.show_gradient, (copy, totals[node]), facts(node))
    return replace(program, graph=builder.graph)


def _is_divided(node: fx.Node) -> bool:
    return any(facts(node).layout(axis) != "replicated" for axis in SPLITTING_AXES)


def deferred_reductions(program: Program, buckets: Collection[int]) -> Program:
    """A backward that adds no gradient, and reduces what earlier ones have left in these buckets."""
    builder = Builder()
    for node in program.phase("backward"):
        if node.target in (ops.open_bucket, ops.adopt_gradient):
            if (bucket := ops.literal(node, 0 if node.target is ops.open_bucket else 1)) in buckets:
                builder.copies[node] = builder.call(ops.open_bucket, (bucket,), facts(node), name=node.name)
        elif node.target in (*_BUCKETS, ops.wait) and ops.operand(node) in builder.copies:
            builder.copy(node)
    return replace(program, graph=builder.graph)


def _narrowed(program: Program, results: Collection[int], parameters: Collection[int] | None, defer: bool) -> fx.Graph:
    builder = Builder()
    copies = builder.copies

    def zeros_if_absent(node: fx.Node) -> fx.Node:
        if node not in copies:
            known = replace(facts(node), origin=None)
            return builder.call(torch.ops.aten.zeros.default, (known.value.shape,), known, {"dtype": known.value.dtype})
        return copies[node]

    def deferred(node: fx.Node) -> bool:
        return defer and is_deferrable(program, node)

    def open_and_write(node: fx.Node) -> None:
        """For a gradient that is now absent, unwanted, or a term that something else may read too."""
        source, (bucket, parameter) = ops.operand(node), (ops.literal(node, 1), ops.literal(node))
        copies[node] = builder.call(ops.open_bucket, (bucket,), facts(node), name=node.name)
        if source in copies and (parameters is None or parameter in parameters):
            builder.call(
                ops.write_gradient, (copies[node], copies[source], parameter), replace(facts(node), value=None)
            )

    for node in program.nodes:
        known = facts(node)
        if node.target is ops.adopt_gradient and (parameters is None or parameters):
            source = ops.operand(node)
            is_own = parameters is None and source in copies and copies[source].name == source.name
            (builder.copy if is_own else open_and_write)(node)
            continue
        present = [each for each in node.all_input_nodes if each in copies]
        complete = len(present) == len(node.all_input_nodes)
        if known.feeds and known.feeds.isdisjoint(results):
            continue
        if node.target in (*_SINKS, ops.wait) and not complete:
            continue
        if parameters is not None and node.target in ops.WRITES:
            if ops.literal(node) in parameters:
                builder.copy(node)
        elif parameters is not None and not parameters and node.target in _BUCKETS:
            continue
        elif (node.target in _REDUCTIONS and deferred(node)) or (
            node.target is ops.wait and copies[ops.operand(node)].target not in ops.STARTS
        ):
            copies[node] = copies[ops.operand(node)]
        elif node.target in ops.KEEPS and deferred(node):
            builder.call(ops.defer_gradients, (copies[ops.operand(node)], ops.literal(node)), known)
        elif not complete and len(present) == 1 and ops.is_plain_sum(node):
            copies[node] = copies[present[0]]
        else:
            builder.copy(node, zeros_if_absent)
    return builder.finish()
