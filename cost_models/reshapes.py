"""Find the reshapes that copy at run time.

A trace's views never do. But tensor parallelism removes copies and changes shapes, after which a transposed or sliced
tensor may reach a reshape that cannot view it. Strides are followed as far as they are certain.
"""

import operator
from typing import Any

import sympy
import torch
from torch import fx

from autopar.cost_models.sizes import Sizes
from autopar.ir import ops
from autopar.ir.facts import TensorType, facts
from autopar.ir.program import Program

_RESHAPES = {"view", "_unsafe_view"}
_VIEWS = {"t", "transpose", "permute", "expand", "slice", "select", "squeeze", "unsqueeze", "alias", "detach"}
_VIEWS |= {"split", "split_with_sizes", "unbind"}
_DENSE = {"mm", "addmm", "bmm", "baddbmm", "wait"}


def copying_reshapes(program: Program) -> set[fx.Node]:
    if program.mesh.size("tp") == 1:
        return set()
    sizes, copying = Sizes(program.hints), set()
    known: dict[fx.Node, Any] = {}

    def concrete(argument: Any) -> Any:
        return sizes(argument) if isinstance(argument, sympy.Expr) else argument

    for node in program.nodes:
        name, value = ops.name_of(node), facts(node).value
        source = known.get(node.all_input_nodes[0]) if node.all_input_nodes else None
        shape = tuple(map(sizes, value.shape)) if isinstance(value, TensorType) else None
        if name in _DENSE and shape is not None:
            known[node] = torch.empty(shape, device="meta")
        elif source is None:
            continue
        elif node.target is operator.getitem:
            known[node] = source[ops.literal(node)]
        elif name in _RESHAPES and shape is not None and len(node.all_input_nodes) == 1:
            try:
                known[node] = source.view(shape)
            except RuntimeError:
                known[node] = torch.empty(shape, device="meta")
                copying.add(node)
        elif name in _VIEWS and len(node.all_input_nodes) == 1 and callable(node.target):
            try:
                known[node] = node.target(source, *fx.node.map_aggregate(node.args[1:], concrete), **node.kwargs)
            except (RuntimeError, IndexError):
                continue  # A size that depends on data is a guess, which need not fit.
        elif _keeps_order(node) and source.shape == shape and 0 not in source.stride():
            order = sorted(range(source.ndim), key=lambda dim: -source.stride(dim))
            dense = torch.empty([source.shape[dim] for dim in order], device="meta")
            known[node] = dense.permute([order.index(dim) for dim in range(source.ndim)])
    return copying


def _keeps_order(node: fx.Node) -> bool:
    """Whether the result's dimensions lie in memory in the order of the first operand's."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or ops.name_of(node) == "_to_copy"
    return is_pointwise and node.kwargs.get("memory_format") in (None, torch.preserve_format)
