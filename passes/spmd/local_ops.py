"""Local forms of the ops whose sizes, bounds or indices refer to a whole tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts, shape
from autopar.ir.split import Split, quotient
from autopar.kernels import split as split_kernels
from autopar.passes.spmd.rules import CUTS, Sharding, slice_bounds

aten = torch.ops.aten
Call: TypeAlias = tuple[Any, tuple[Any, ...]]
"""A target and its arguments."""


@dataclass(frozen=True)
class _Site:
    node: fx.Node
    args: tuple[Any, ...]
    """The node's arguments, with local nodes in place of the original ones."""
    value: Any
    """The type of the local result."""
    described: fx.Node
    """The tensor that the op's sizes and indices describe."""
    split: Split
    """How that tensor is split."""
    place: tuple[int, int]


def _result(site: _Site) -> Call:
    return ops.split_result, (site.args[0], shape(site.described), tuple(site.split), site.args[1])


def _to_local_shape(target: Any) -> Callable[[_Site], Call]:
    return lambda site: (target, (site.args[0], list(site.value.shape)))


def _cut(site: _Site) -> Call:
    dim = ops.argument(site.node, "dim")
    return aten.split_with_sizes.default, (site.args[0], [each.shape[dim] for each in site.value], dim)


def _local_bounds(site: _Site, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dimension, start, stop and step of a slice."""
    if site.split.dim != ops.argument(site.node, "dim") % len(shape(site.node)):
        return given
    bounds = slice_bounds(site.node)
    assert bounds
    return (site.split.dim, *(site.split.local(each, *site.place) for each in bounds[1:]), 1)


def _slice(site: _Site) -> Call:
    return site.node.target, (site.args[0], *_local_bounds(site, site.args[1:]))


def _slice_backward(site: _Site) -> Call:
    return site.node.target, (site.args[0], list(site.value.shape), *_local_bounds(site, site.args[2:]))


def _select_backward(site: _Site) -> Call:
    return site.node.target, (site.args[0], list(site.value.shape), *site.args[2:])


def _with_whole_shape(site: _Site) -> Call:
    """For an op of another axis, whose second argument is its result's shape."""
    return site.node.target, (site.args[0], tuple(site.value.shape), *site.args[2:])


def _filled(site: _Site) -> Call:
    """A new tensor, whose sizes follow the tensor that it is made like, if there is one."""
    name = ops.name_of(site.node)
    sizes, position = site.value.shape[0] if name == "arange" else list(site.value.shape), int(name.startswith("new_"))
    return site.node.target, (*site.args[:position], sizes, *site.args[position + 1 :])


def _mean(site: _Site) -> Call | None:
    sizes, dims = shape(site.described), ops.argument(site.node, "dim")
    if dims and site.split.dim not in (each % len(sizes) for each in dims):
        return None
    count = quotient(facts(site.described).value.numel, facts(site.node).value.numel)
    return split_kernels.split_mean, (count, *site.args)


def _by_span(kernel: Any, dim: int) -> Callable[[_Site], Call | None]:
    """For an op that looks `dim` up by number."""

    def rewrite(site: _Site) -> Call | None:
        sizes, split = shape(site.described), site.split
        if split.dim != dim % len(sizes):
            return None
        size = sizes[split.dim]
        first = size // split.units * split.first(*site.place)
        return kernel, ((first, split.local(size, *site.place), size), *site.args)

    return rewrite


_Rewrites: TypeAlias = dict[str, Callable[[_Site], Call | None]]
_DESCRIBING_OPERAND: _Rewrites = {
    "result": _result,
    **dict.fromkeys(CUTS, _cut),
    "slice": _slice,
    "mean": _mean,
    "embedding": _by_span(split_kernels.split_embedding, 0),
    **dict.fromkeys(ops.NLL_LOSSES, _by_span(split_kernels.split_nll_loss, 1)),
}
_DESCRIBING_RESULT: _Rewrites = {
    **dict.fromkeys(ops.RESHAPES, _to_local_shape(aten.view.default)),
    "expand": _to_local_shape(aten.expand.default),
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    **dict.fromkeys(("arange", "empty", "zeros", "ones", "full"), _filled),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), _filled),
    **dict.fromkeys(("start_all_gather", "pad"), _with_whole_shape),
    "embedding_dense_backward": _by_span(split_kernels.split_embedding_backward, 0),
    **dict.fromkeys(ops.NLL_LOSS_BACKWARDS, _by_span(split_kernels.split_nll_loss_backward, 1)),
}


def local_call(node: fx.Node, sharding: Sharding, args: tuple[Any, ...], value: Any, place: tuple[int, int]) -> Call:
    """What the rank at `place` calls to compute its share of `node`, of type `value`, from the local `args`."""
    name = ops.name_of(node)
    if rewrite := _DESCRIBING_OPERAND.get(name):
        described, layout = ops.operand(node), sharding.inputs.get(ops.operand(node))
    else:
        rewrite, described, layout = _DESCRIBING_RESULT.get(name), node, sharding.outputs[0]
    call = (
        rewrite(_Site(node, args, value, described, layout, place)) if rewrite and isinstance(layout, Split) else None
    )
    return call or (node.target, args)
