"""The runs of a program that a kernel compiler may fuse. Nothing else in it moves."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from autopar.ir import op_table, ops
from autopar.ir.facts import Counted, TensorType, facts, tensor_types


def _is_fusible(node: fx.Node) -> bool:
    """Products and attention already have tuned kernels, and a random op must draw as it does in eager."""
    if getattr(node.target, "namespace", None) != "aten" or facts(node).draw is not None or ops.has_effect(node):
        return False
    is_light = torch.Tag.pointwise in node.target.tags or op_table.entry(node).is_fusible  # type: ignore[union-attr]
    reads_tensors = all(isinstance(facts(each).value, TensorType) for each in node.all_input_nodes)
    return is_light and reads_tensors and _is_sized(node)


def _is_sized(node: fx.Node) -> bool:
    """Whether all its sizes are known before the graph runs, or are counted by an op that a pass has added."""
    types = (each for source in (node, *node.all_input_nodes) for each in tensor_types(facts(source).value))
    sizes: list[Any] = [size for each in types for size in each.shape]
    fx.node.map_aggregate((node.args, node.kwargs), sizes.append)
    return not any(ops.depends_on_data(each) and not each.has(Counted) for each in sizes)


def regions(nodes: Iterable[fx.Node]) -> Iterator[list[fx.Node]]:
    """Each has two or more ops that move memory, and the views of their values that stand between them.

    They end at every product and collective, so repeated blocks give equal regions, which are compiled once.
    """
    run: dict[fx.Node, bool] = {}

    def finished() -> Iterator[list[fx.Node]]:
        members = list(run)
        while members and not run[members[-1]] and members[-1].target is not operator.getitem:
            members.pop()
        if sum(run.values()) > 1:
            yield members
        run.clear()

    for node in nodes:
        if node.op == "placeholder":
            continue
        if run and facts(node).phase != facts(next(iter(run))).phase:
            yield from finished()
        if ops.is_view(node) and (ops.operand(node) not in run or _is_sized(node)):
            if ops.operand(node) in run:
                run[node] = False
        elif not ops.is_view(node) and _is_fusible(node):
            run[node] = True
        else:
            yield from finished()
    yield from finished()
