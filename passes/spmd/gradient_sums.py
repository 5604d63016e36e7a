"""Complete the gradients of replicated weights, of which each rank has a term, in one all-reduce per dtype."""

from collections import defaultdict

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Facts, TensorType, facts
from autopar.ir.mesh import Axis
from autopar.ir.program import Builder
from autopar.kernels import split as split_kernels

aten = torch.ops.aten


def gradient_sums(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """The all-reduces that only make parameters' gradients, each with the nodes that follow from it."""
    found = {}
    for start in graph.find_nodes(op="call_function", target=ops.start_all_reduce):
        (done,) = start.users
        slices = [each for each in done.users if each.target is split_kernels.take]
        sinks = [user for each in (done, *slices) for user in each.users if user not in slices]
        if sinks and all(each.target is ops.gradient for each in sinks):
            found[start] = [done, *slices, *sinks]
    return found


def coalesced(graph: fx.Graph) -> fx.Graph:
    sums = gradient_sums(graph)
    if not sums:
        return graph
    builder, moved = Builder(), set(sums).union(*sums.values())
    for node in graph.nodes:
        if node not in moved:
            builder.copy(node)
    groups: dict[tuple[torch.dtype, Axis], list[fx.Node]] = defaultdict(list)
    for start in sums:
        groups[facts(start).value.dtype, ops.axis_of(start)].append(start)
    for (dtype, axis), starts in groups.items():
        flats = []
        for source in map(ops.operand, starts):
            known = facts(source).laid_out(axis, "partial", value=TensorType((facts(source).value.numel,), dtype))
            args = (builder.copies[source], [-1])
            flats.append(builder.call(aten.view.default, args, known, name=f"{source.name}_flat"))
        feeds = frozenset().union(*(facts(each).feeds for each in flats))
        numel = sum(facts(each).value.numel for each in flats)
        joined = Facts(TensorType((numel,), dtype), "backward", layouts={"dp": "partial"}, feeds=feeds)
        terms = builder.call(aten.cat.default, (flats,), joined.laid_out(axis, "partial"), name="gradient_terms")
        started = builder.start(ops.start_all_reduce, (terms,), axis, joined, name=f"{terms.name}_all_reduce")
        total, first = builder.call(ops.wait, (started,), joined, name=f"{started.name}_done"), 0
        for start, flat in zip(starts, flats, strict=True):
            (done, *readers), stop = sums[start], first + facts(flat).value.numel
            name, known = f"{ops.operand(start).name}_summed", facts(done)
            piece = builder.call(
                aten.slice.Tensor, (total, 0, first, stop), facts(flat).laid_out(axis, "replicated"), name=name
            )
            builder.copies[done] = builder.call(aten.view.default, (piece, list(known.value.shape)), known, name=name)
            for reader in readers:
                builder.copy(reader)
            first = stop
    return builder.finish()
