"""Write one rank's graph for its positions."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Layout, TensorType, facts, shape
from autopar.ir.op_table import is_attention
from autopar.ir.program import Program
from autopar.ir.split import Split
from autopar.kernels import split as split_kernels
from autopar.passes.attention.blocks import BlockWriter, Formula, can_run_in_blocks, formula_of
from autopar.passes.attention.finding import bias_of
from autopar.passes.spmd.local_graph import LocalGraph
from autopar.passes.spmd.propagation import Propagation
from autopar.passes.spmd.rules import Sharding

aten = torch.ops.aten


class SequenceGraph(LocalGraph):
    def __init__(self, program: Program, layouts: Propagation) -> None:
        super().__init__(program, layouts, "cp")
        self._blocks, self._in_blocks = BlockWriter(self.builder), set[fx.Node]()
        self._positions: dict[tuple[Split, fx.Node | None], fx.Node] = {}

    def write(self, node: fx.Node) -> None:
        sharding = self.layouts.shardings.get(node)
        if node.target is ops.gradient:
            self._write_gradient(node)
        elif node.target in (ops.split_result, ops.lazy_result) and isinstance(self._own(ops.operand(node)), Split):
            self._write_late_result(node)
        elif sharding and is_attention(node) and self._write_in_blocks(node, sharding):
            self._in_blocks.add(node)
        elif node.target is operator.getitem and node.args[0] in self._in_blocks:
            if result := self._blocks.result(node, self._computed(ops.operand(node))):
                assert sharding
                result.meta["facts"] = facts(result).laid_out("cp", sharding.outputs[0])
                self._define(node, sharding, result)
        else:
            super().write(node)

    def _own(self, node: fx.Node) -> Layout:
        return next(iter(self.forms[node]))

    def _write_gradient(self, sink: fx.Node) -> None:
        """Buckets take the mean over `dp` and `cp`, so a term of a sum counts once for each rank."""
        source = ops.operand(sink)
        if self._own(source) == "replicated":
            value = self.form(source, "replicated")
        else:
            args = (self.form(source, "partial"), self.place[1])
            value = self._step(source, aten.mul.Scalar, args, self.known(source, "partial"))
            if facts(args[0]).phase == "backward" and args[0].op != "placeholder":
                args[0].append(value)  # The sinks stand at the end, until when every gradient would stay whole.
        self.builder.clone(sink, lambda _: value)

    def _write_late_result(self, node: fx.Node) -> None:
        """One that is made only if the caller reads it. Its positions are gathered then."""
        source = ops.operand(node)
        others = fx.map_arg((node.args[1:], node.kwargs), lambda each: self.form(each, "replicated"))
        first = {"positions": (shape(source), tuple(self._own(source)))}
        target: Any = node.target
        self.builder.call(target, (self._computed(source), *others[0]), facts(node), {**others[1], **first}, node.name)

    def _write_in_blocks(self, node: fx.Node, sharding: Sharding) -> bool:
        """A rank's queries are two runs, which only a mask by positions can tell the kernel."""
        rows = sharding.inputs[ops.argument(node, "query")]
        is_tiled = ops.name_of(node).startswith("tiled")
        if not isinstance(rows, Split) or not rows.is_mirrored or not (is_tiled or can_run_in_blocks(node)):
            return False
        mask = Formula("", (), True)
        if is_tiled:
            mask = Formula(ops.argument(node, "formula"), tuple(ops.argument(node, "operands")), False)
        elif bias := bias_of(node):
            mask = formula_of(bias)
        text, operands = mask.text, [self._by_query(each, rows) for each in mask.leaves]
        if (is_causal := ops.argument(node, "is_causal")) or not text:
            keys, query = Split(3, 1, shape(ops.argument(node, "key"))[2]), self.form(ops.argument(node, "query"), rows)
            first = len(operands)
            operands += [self._numbered(node, query, each) for each in (keys, rows)]
            seen = f"${first} ${first + 1} le.Tensor/2" if is_causal else f"${first} 0 ge.Scalar/2"
            text = mask.only_where(seen) if text else seen

        def lookup(source: fx.Node) -> fx.Node:
            return self.form(source, sharding.inputs.get(source, "replicated"))

        written = self._blocks.write(node, lookup, text, operands, ops.argument(node, "reach"))
        written.meta["facts"] = facts(written).laid_out("cp", rows)
        self.forms[node]["replicated"] = written
        return True

    def _by_query(self, leaf: fx.Node, rows: Split) -> fx.Node:
        has_rows = len(shape(leaf)) > 1 and shape(leaf)[-2] != 1
        return self.form(leaf, rows._replace(dim=len(shape(leaf)) - 2) if has_rows else "replicated")

    def _numbered(self, node: fx.Node, like: fx.Node, split: Split) -> fx.Node:
        """The positions of all keys, or of this rank's queries, as an operand of a mask."""
        if (key := (split, like if self.program.mesh.size("pp") > 1 else None)) not in self._positions:
            sizes = tuple(split.units if dim == split.dim else 1 for dim in range(4))
            known = replace(self.known(node, "replicated", TensorType(sizes, torch.int64)), feeds=frozenset())
            numbers = self._step(node, split_kernels.positions, (like, split.units, split.dim), known)
            if split.is_mirrored:
                known = known.laid_out("cp", split, value=self.local_type(known.value, split))
                numbers = self._step(node, split_kernels.take, (numbers, tuple(split), *self.place), known)
            self._positions[key] = numbers
        return self._positions[key]

    def _convert(self, node: fx.Node, own: Layout, source: fx.Node, layout: Layout) -> fx.Node:
        if isinstance(layout, Split) and own == "partial" and node in self.layouts.converted:
            return self.communicate(ops.start_reduce_scatter, source, self.known(node, layout), tuple(layout))
        if isinstance(layout, Split) and isinstance(own, Split) and own.dim != layout.dim:
            args = (shape(node), tuple(own), tuple(layout))
            return self.communicate(ops.start_resplit, source, self.known(node, layout), *args)
        return super()._convert(node, own, source, layout)
