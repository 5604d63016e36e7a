"""Write one rank's graph, with an all-to-all wherever rows enter or leave the experts."""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Layout, TensorType, facts, shape
from autopar.ir.program import Program
from autopar.ir.split import Split
from autopar.kernels import split as split_kernels
from autopar.kernels.experts import GROUPED_PRODUCT
from autopar.passes.spmd.local_graph import LocalGraph
from autopar.passes.spmd.propagation import Propagation
from autopar.passes.spmd.rules import Sharding

aten = torch.ops.aten


class _Route(NamedTuple):
    counts: fx.Node
    order: fx.Node
    inverse: fx.Node
    offsets: fx.Node


def _rows_of(sharding: Sharding) -> Split:
    return next(each for each in sharding.inputs.values() if isinstance(each, Split) and each.counted is not None)


class ExpertGraph(LocalGraph):
    def __init__(self, program: Program, layouts: Propagation) -> None:
        super().__init__(program, layouts, "ep")
        products = program.calls(GROUPED_PRODUCT)
        self._offsets = {_rows_of(layouts.shardings[each]).counted: ops.operand(each, 2) for each in products}
        self._routes: dict[Any, _Route] = {}

    def _route(self, rows: Split) -> _Route:
        if rows.counted not in self._routes:
            offsets, ranks = self._offsets[rows.counted], self.place[1]
            (experts,), dtype = shape(offsets), facts(offsets).value.dtype
            known = self.known(offsets, "replicated", TensorType((ranks * experts,), dtype))
            by_rank = tuple(Split(0, 1, ranks))
            gathered = self.communicate(
                ops.start_all_gather, self.form(offsets, "replicated"), known, known.value.shape, by_rank
            )
            indices = TensorType((rows.counted,), torch.int64)
            types = (
                TensorType((2, ranks), torch.int64),
                indices,
                indices,
                TensorType((experts // ranks,), torch.int32),
            )
            route = self.builder.call(ops.route, (gathered, known.module), replace(known, value=types))
            self._routes[rows.counted] = _Route(
                *(
                    self.builder.call(operator.getitem, (route, i), replace(known, value=each))
                    for i, each in enumerate(types)
                )
            )
        return self._routes[rows.counted]

    def _arguments(self, node: fx.Node, sharding: Sharding) -> Any:
        if any(isinstance(each, Split) and each.counted is not None for each in sharding.outputs):
            self._route(next(each for each in sharding.outputs if isinstance(each, Split)))
        args, kwargs = super()._arguments(node, sharding)
        return (*args[:2], self._route(_rows_of(sharding)).offsets) if node.target is GROUPED_PRODUCT else args, kwargs

    def form(self, node: fx.Node, layout: Layout) -> fx.Node:
        """What has travelled is kept for backward."""
        forms = self.forms[node]
        if layout not in forms:
            forms[layout] = self._convert(node, *next(iter(forms.items())), layout)
        return forms[layout]

    def _convert(self, node: fx.Node, own: Layout, source: fx.Node, layout: Layout) -> fx.Node:
        known = self.known(node, layout)
        if isinstance(own, Split) and layout == "replicated" and own.counted is not None:
            return self._send(node, source, own, is_return=True)
        if isinstance(layout, Split) and layout.counted is not None:
            return self._send(node, self.form(node, "replicated"), layout, is_return=False)
        # The gradient of some experts has all the ranks' rows in it, and any other gradient only this rank's.
        if facts(node).feeds and isinstance(layout, Split):
            return self.communicate(ops.start_reduce_scatter, self.form(node, "replicated"), known, tuple(layout))
        if facts(node).feeds and isinstance(own, Split):
            args = (source, shape(node), tuple(own), *self.place)
            return self.builder.call(split_kernels.pad, args, known, name=f"{node.name}_padded")
        return super()._convert(node, own, source, layout)

    def _send(self, node: fx.Node, source: fx.Node, rows: Split, is_return: bool) -> fx.Node:
        route, there = self._route(rows), self.known(node, rows)

        def reordered(tensor: fx.Node, order: fx.Node) -> fx.Node:
            return self._step(node, aten.index_select.default, (tensor, rows.dim, order), there)

        if is_return:
            args = (route.counts, rows.dim, rows.units, True)
            return self.communicate(
                ops.start_all_to_all, reordered(source, route.inverse), self.known(node, "replicated"), *args
            )
        arrived = self.communicate(ops.start_all_to_all, source, there, route.counts, rows.dim, rows.counted, False)
        return reordered(arrived, route.order)
