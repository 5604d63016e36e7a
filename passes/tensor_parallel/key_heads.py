"""Repeat the key heads of fused attention where there are too few for every rank to have whole ones."""

import operator
from dataclasses import replace

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import TensorType, facts, shape
from autopar.ir.op_table import is_attention
from autopar.ir.program import Builder, Program

aten = torch.ops.aten


def repeat_key_heads(program: Program, ranks: int) -> Program:
    builder = Builder()
    for node in program.nodes:
        if _repeats(node, ranks) > 1:
            _copy_attention(builder, node, _repeats(node, ranks))
        elif node.target is operator.getitem and _is_grouped_gradient(node, ranks):
            _copy_grouped_gradient(builder, node, _repeats(ops.operand(node), ranks))
        else:
            builder.copy(node)
    return replace(program, graph=builder.finish())


def _repeats(node: fx.Node, ranks: int) -> int:
    """How often fused attention's keys must be repeated so that every rank has whole heads of them."""
    if node.op == "placeholder" or not is_attention(node):
        return 1
    queries, keys = (shape(ops.argument(node, name))[1] for name in ("query", "key"))
    return next((n for n in range(1, queries // keys + 1) if queries // keys % n == 0 and keys * n % ranks == 0), 1)


def _widened(value: TensorType, repeats: int) -> tuple[TensorType, TensorType]:
    batch, heads, *rest = value.shape
    return replace(value, shape=(batch, heads, repeats, *rest)), replace(value, shape=(batch, heads * repeats, *rest))


def _copy_attention(builder: Builder, node: fx.Node, repeats: int) -> None:
    repeated = {}
    for source in {each: None for each in (ops.argument(node, name) for name in ("key", "value"))}:
        grouped, flat = _widened(facts(source).value, repeats)
        known, value = replace(facts(source), phase=facts(node).phase, origin=None), builder.copies[source]
        for target, argument, result in (
            (aten.unsqueeze.default, 2, _widened(facts(source).value, 1)[0]),
            (aten.expand.default, list(grouped.shape), grouped),
            (aten.clone.default, None, grouped),
            (aten.view.default, list(flat.shape), flat),
        ):
            args = (value,) if argument is None else (value, argument)
            value = builder.call(target, args, replace(known, value=result), name=f"{source.name}_repeated")
        repeated[source] = value
    results = facts(node).value
    if ops.name_of(node).endswith("backward"):
        results = tuple(_widened(each, repeats)[1] if index in (1, 2) else each for index, each in enumerate(results))
    builder.copy(node, lambda each: repeated.get(each) or builder.copies[each], value=results)


def _is_grouped_gradient(node: fx.Node, ranks: int) -> bool:
    source = ops.operand(node)
    return ops.literal(node) in (1, 2) and ops.name_of(source).endswith("backward") and _repeats(source, ranks) > 1


def _copy_grouped_gradient(builder: Builder, node: fx.Node, repeats: int) -> None:
    known = facts(node)
    grouped, flat = _widened(known.value, repeats)
    args = (builder.copies[ops.operand(node)], ops.literal(node))
    value = builder.call(operator.getitem, args, replace(known, value=flat), name=f"{node.name}_repeated")
    value = builder.call(
        aten.view.default, (value, list(grouped.shape)), replace(known, value=grouped), name=value.name
    )
    builder.copies[node] = builder.call(aten.sum.dim_IntList, (value, [2]), known, name=node.name)
