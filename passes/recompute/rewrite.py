"""Compute chosen values of forward again in backward, each right before its first use."""

import operator
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Builder, Program


def recomputing(program: Program, names: Collection[str]) -> Program:
    if not names:
        return program
    builder = Builder()
    position = {node: index for index, node in enumerate(program.nodes)}
    chosen = {node for node in program.phase("forward") if node.name in names}
    overwritten = {ops.operand(node) for node in program.calls(ops.write_back)}
    again: dict[fx.Node, fx.Node] = {}
    snapshots: dict[fx.Node, fx.Node] = {}
    gathers: dict[Any, fx.Node] = {}

    def in_backward(node: fx.Node) -> fx.Node:
        return again.get(node) or snapshots.get(node) or builder.copies[node]

    def append(node: fx.Node, suffix: str) -> fx.Node:
        """A slice of the sequence is gathered once in backward, whether to repeat an op or to differentiate it."""
        is_gather = node.target is ops.start_all_gather or (
            node.target is ops.wait and ops.operand(node).target is ops.start_all_gather
        )
        key = (node.target, in_backward(ops.operand(node))) if is_gather else node
        if key not in gathers:
            gathers[key] = builder.clone(node, in_backward, name=node.name + suffix, phase="backward")
        return gathers[key]

    def missing(node: fx.Node) -> list[fx.Node]:
        found: set[fx.Node] = set()
        pending = list(node.all_input_nodes)
        while pending:
            if (each := pending.pop()) in chosen and each not in again and each not in found:
                found.add(each)
                # A tuple would keep all its elements alive until the last is taken out.
                pending += [*each.all_input_nodes, *(user for user in each.users if user.target is operator.getitem)]
        return sorted(found, key=position.__getitem__)

    for node in program.nodes:
        if facts(node).phase == "backward":
            for each in missing(node):
                again[each] = append(each, "_again")
            builder.copies[node] = append(node, "")
            continue
        builder.copy(node)
        if node in overwritten:
            # Batch norm's statistics, for one, have moved on by backward, and must not move twice.
            known = replace(facts(node), origin=None)
            snapshots[node] = builder.call(
                torch.ops.aten.clone.default, (builder.copies[node],), known, name=f"{node.name}_before"
            )
    for node in builder.graph.find_nodes(op="call_function", target=ops.write_back):
        if ops.operand(node).op != "placeholder":
            node.update_arg(0, ops.operand(ops.operand(node)))
    return replace(program, graph=builder.finish())
