"""Find the reshapes that copy at run time.

A trace's views never do. But tensor parallelism removes copies and changes shapes, after which a transposed or sliced
tensor may reach a reshape that cannot view it. Strides are followed as far as they are certain.
"""

import operator
from functools import lru_cache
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


_Layout = tuple[tuple[int, ...], tuple[int, ...]]
"""Sizes and strides."""


def copying_reshapes(program: Program) -> set[fx.Node]:
    if program.mesh.size("tp") == 1:
        return set()
    sizes, copying = Sizes(program.hints), set()
    known: dict[fx.Node, Any] = {}

    def concrete(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(concrete, argument))
        return sizes(argument) if isinstance(argument, sympy.Expr) else argument

    for node in program.nodes:
        name, value, inputs = ops.name_of(node), facts(node).value, node.all_input_nodes
        source = known.get(inputs[0]) if inputs else None
        if source is None and name not in _DENSE:
            continue
        shape = tuple(map(sizes, value.shape)) if isinstance(value, TensorType) else None
        if name in _DENSE and shape is not None:
            known[node] = _dense(shape, tuple(range(len(shape))))
        elif source is None:
            continue
        elif node.target is operator.getitem:
            known[node] = source[ops.literal(node)]
        elif name in _RESHAPES and shape is not None and len(inputs) == 1:
            known[node] = _viewed(torch.ops.aten.view.default, source, (shape,), ())
            if known[node] is None:
                known[node] = _dense(shape, tuple(range(len(shape))))
                copying.add(node)
        elif name in _VIEWS and len(inputs) == 1:
            known[node] = _viewed(node.target, source, concrete(node.args[1:]), concrete([*node.kwargs.items()]))
        elif _keeps_order(node) and shape is not None and source[0] == shape and 0 not in source[1]:
            known[node] = _dense(shape, tuple(sorted(range(len(shape)), key=lambda dim: -source[1][dim])))
    return copying


@lru_cache(maxsize=2**14)
def _dense(shape: tuple[int, ...], order: tuple[int, ...]) -> _Layout:
    return shape, torch.empty_permuted(shape, order, device="meta").stride()


@lru_cache(maxsize=2**14)
def _viewed(view: Any, source: _Layout, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> Any:
    """The result's layout, or each result's. A size that depends on data is a guess, which need not fit."""
    try:
        result = view(torch.empty_strided(*source, device="meta"), *args, **dict(kwargs))
    except (RuntimeError, IndexError):
        return None
    if isinstance(result, torch.Tensor):
        return tuple(result.shape), result.stride()
    return [(tuple(each.shape), each.stride()) for each in result]


def _keeps_order(node: fx.Node) -> bool:
    """Whether the result's dimensions lie in memory in the order of the first operand's."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or ops.name_of(node) == "_to_copy"
    return is_pointwise and node.kwargs.get("memory_format") in (None, torch.preserve_format)
