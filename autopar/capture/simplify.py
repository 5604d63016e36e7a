"""Drop the ops that only copy: they cost time, backward would keep their results, and they get in a split's way."""

from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Builder


def simplify(graph: fx.Graph) -> fx.Graph:
    builder = Builder()
    casts: dict[Any, fx.Node] = {}
    # A copy may have other strides than its source, which only these ops can tell.
    reads_strides = any(ops.name_of(node).startswith("as_strided") for node in graph.nodes)
    for node in graph.nodes:
        name = ops.name_of(node)
        source = None if reads_strides else _copied(node)
        if source is not None and (name == "slice" or _may_share_storage(node, source)):
            builder.copies[node] = builder.copies[source]
        elif name == "cat" and (parts := _parts(node)):
            builder.copy(node).update_arg(0, [builder.copies[each] for each in parts])
        elif name == "_to_copy" and _is_narrowing(node) and not _is_handed_out(node):
            # Autocast casts one input anew for each of Q, K and V.
            key = (builder.copies[ops.operand(node)], facts(node).phase, *node.kwargs.items())
            builder.copies[node] = casts[key] = casts.get(key) or builder.copy(node)
        else:
            builder.copy(node)
    return builder.finish()


def _copied(node: fx.Node) -> fx.Node | None:
    """What the node merely repeats: a slice of everything, dropout that is off, a first power, an empty cache."""
    name = ops.name_of(node)
    if name in ("slice", "slice_backward") or (name == "clone" and not node.kwargs) or _is_first_power(node):
        sources = [ops.operand(node)]
    else:
        sources = _parts(node) if name == "cat" else []
    return sources[0] if len(sources) == 1 and facts(sources[0]).value == facts(node).value else None


def _is_first_power(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.pow.Tensor_Scalar and ops.literal(node) == 1


def _parts(cat: fx.Node) -> list[fx.Node]:
    """An empty cache is a tensor of shape [0], which `cat` accepts beside any other. It may still set the dtype."""
    parts = [each for each in ops.literal(cat, 0) if facts(each).value.shape != (0,)]
    return parts if all(facts(each).value.dtype == facts(cat).value.dtype for each in parts) else []


def _is_narrowing(cast: fx.Node) -> bool:
    return facts(cast).value.dtype.itemsize < facts(ops.operand(cast)).value.dtype.itemsize


def _may_share_storage(node: fx.Node, source: fx.Node) -> bool:
    """A buffer or an input may be overwritten before backward reads it, and so may a result, so their copies stay."""
    base = ops.view_base(source)
    return base.op != "placeholder" and not _is_handed_out(node) and not _is_handed_out(base)


def _is_handed_out(node: fx.Node) -> bool:
    """Whether the node's storage leaves the graph, where sharing it with another tensor would show."""
    return any(user.target in ops.EFFECTS or (ops.is_view(user) and _is_handed_out(user)) for user in node.users)
