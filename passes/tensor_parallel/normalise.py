"""Remove what would needlessly stop a split, without changing any result."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.cost_models.compute import is_attention
from autopar.ir import ops
from autopar.ir.facts import TensorType, facts
from autopar.ir.program import Builder, Program
from autopar.passes.tensor_parallel.signatures import shape

aten = torch.ops.aten


def normalise(program: Program) -> Program:
    builder = Builder()
    casts: dict[Any, fx.Node] = {}
    for node in program.nodes:
        name = ops.name_of(node)
        if name in ("slice", "slice_backward") and shape(node) == shape(node.args[0]):
            builder.copies[node] = builder.copies[ops.operand(node)]
        elif name == "clone" and _is_needless_copy(node):
            # Dropout that is off traces as a copy, which backward would keep beside the original.
            builder.copies[node] = builder.copies[ops.operand(node)]
        elif name == "cat":
            _copy_cat(builder, node)
        elif name == "_to_copy":
            # Autocast casts one input anew for each of Q, K and V, and each cast would be gathered.
            key = (builder.copies[ops.operand(node)], facts(node).phase, *node.kwargs.items())
            builder.copies[node] = casts[key] = casts.get(key) or builder.copy(node)
        elif _repeats(node, program.mesh.tp) > 1:
            _copy_attention(builder, node, _repeats(node, program.mesh.tp))
        elif node.target is operator.getitem and _is_grouped_gradient(node, program.mesh.tp):
            _copy_grouped_gradient(builder, node, _repeats(ops.operand(node), program.mesh.tp))
        else:
            builder.copy(node)
    return replace(program, graph=builder.finish())


def _is_needless_copy(node: fx.Node) -> bool:
    """A buffer or an input may be overwritten before backward reads it, so its copy stays."""
    return not node.kwargs and ops.view_base(ops.operand(node)).op != "placeholder" and not _is_handed_out(node)


def _is_handed_out(node: fx.Node) -> bool:
    """Whether the node's storage leaves the graph, where sharing it with another tensor would show."""
    return any(user.target in ops.EFFECTS or (ops.is_view(user) and _is_handed_out(user)) for user in node.users)


def _copy_cat(builder: Builder, node: fx.Node) -> None:
    """An empty cache is a tensor of shape [0], which `cat` accepts beside any other."""
    kept = [builder.copies[each] for each in ops.literal(node, 0) if shape(each) != (0,)]
    if len(kept) == 1 and facts(kept[0]).value == facts(node).value and ops.view_base(kept[0]).op != "placeholder":
        builder.copies[node] = kept[0]
    elif kept and all(facts(each).value.dtype == facts(node).value.dtype for each in kept):
        builder.copy(node).update_arg(0, kept)
    else:
        builder.copy(node)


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
