"""Write one rank's graph from the chosen shardings: local shapes, and a collective where layouts differ.

Torch's kernels take 16-bit tensors, work in fp32 and round once. An op that becomes several steps here does the same.
"""

import operator
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Facts, Layout, Phase, TensorType, facts, output_types, shape
from autopar.ir.mesh import Axis
from autopar.ir.program import Builder, Program
from autopar.ir.split import Split
from autopar.kernels import split as split_kernels
from autopar.passes.spmd.gradient_sums import coalesced
from autopar.passes.spmd.local_ops import local_call
from autopar.passes.spmd.propagation import Propagation
from autopar.passes.spmd.rules import Sharding

aten = torch.ops.aten


def _is_narrow(known: Facts) -> bool:
    return known.value.dtype in (torch.bfloat16, torch.float16)


def _wide(known: Facts) -> Facts:
    return replace(known, value=replace(known.value, dtype=torch.float32)) if _is_narrow(known) else known


def _hides_padding(node: fx.Node, dim: int) -> bool:
    """Whether the node cuts the padding off another dimension than `dim`, as torch does to align attention's bias."""
    if ops.name_of(node) != "slice" or ops.name_of(ops.operand(node)) != "constant_pad_nd":
        return False
    return ops.argument(node, "dim") % len(shape(node)) != dim


class LocalGraph:
    """A rewritten node keeps its name, and its layout along `axis` says how the ranks' values make up the original."""

    def __init__(self, program: Program, layouts: Propagation, axis: Axis) -> None:
        self.program, self.layouts, self.axis = program, layouts, axis
        self.place = program.mesh.place(axis, program.rank)
        self.builder = Builder()
        self.phase: Phase = "forward"
        self.stored_split: dict[fx.Node, Split] = {}
        """Parameters that the graph treats as replicated although each rank stores a part."""
        self.forms: dict[fx.Node, dict[Any, fx.Node]] = defaultdict(dict)
        """Per original node, the local nodes that hold it, by layout. The first is the one that it is computed in."""
        self._unsummed: list[fx.Node] = []

    def build(self) -> fx.Graph:
        for node in self.program.nodes:
            self.phase = facts(node).phase
            self.write(node)
        for sink in self._unsummed:
            sharding = self.layouts.shardings.get(sink) or Sharding({}, ())
            forms = {each: self.form(each, sharding.inputs.get(each, "replicated")) for each in sink.all_input_nodes}
            self.builder.clone(sink, forms.__getitem__)
        # In a pipeline each stage has its own sum, so they are joined once the graph is cut.
        return coalesced(self.builder.finish()) if self.program.mesh.size("pp") == 1 else self.builder.finish()

    def write(self, node: fx.Node) -> None:
        sharding = self.layouts.shardings.get(node)
        if node in self.stored_split:
            sharding = Sharding({}, (self.stored_split[node],))
        if node.target is ops.gradient and self._is_summed_late(ops.operand(node)):
            self._unsummed.append(node)
        elif node.target is operator.getitem or node.op == "placeholder":
            self._define(node, sharding, self.builder.clone(node, self._computed, **self._changes(node, sharding)))
        elif sharding is None:
            self._define(node, sharding, self.builder.clone(node, lambda each: self.form(each, "replicated")))
        elif self._is_narrow_total(node, sharding):
            self.forms[node]["replicated"] = self._wide_total(node, sharding)
        else:
            self._define(node, sharding, self._local_op(node, sharding))

    def _computed(self, node: fx.Node) -> fx.Node:
        return next(iter(self.forms[node].values()))

    def _define(self, node: fx.Node, sharding: Sharding | None, local: fx.Node) -> None:
        is_plain = sharding is None or isinstance(facts(node).value, tuple)
        self.forms[node]["replicated" if is_plain or sharding is None else sharding.outputs[0]] = local
        split = self.layouts.converted.get(node)
        if node in self.layouts.completed and not self._is_summed_late(node) and not isinstance(split, Split):
            self.form(node, "replicated")
        if isinstance(split, Split) and sharding is None:
            # From here on the slice is the original, and only forward still has the whole.
            self.forms[node] = {split: self.form(node, split), ("replicated", self.phase): local}

    def _is_summed_late(self, node: fx.Node) -> bool:
        return node in self.layouts.completed and all(user.target is ops.gradient for user in node.users)

    def local_type(self, value: Any, layout: Layout) -> Any:
        return (
            replace(value, shape=layout.local_shape(value.shape, *self.place)) if isinstance(layout, Split) else value
        )

    def _changes(self, node: fx.Node, sharding: Sharding | None) -> dict[str, Any]:
        if sharding is None or facts(node).value is None:
            return {}
        types = tuple(self.local_type(*each) for each in zip(output_types(node), sharding.outputs, strict=True))
        layout = next((each for each in sharding.outputs if each != "replicated"), facts(node).layout(self.axis))
        value = types if isinstance(facts(node).value, tuple) else types[0]
        return {"value": value, "layouts": {**facts(node).layouts, self.axis: layout}}

    def known(self, node: fx.Node, layout: Layout, value: Any = None) -> Facts:
        """The facts of a node that is added to hold `node` in `layout`."""
        value = value or self.local_type(facts(node).value, layout)
        return facts(node).laid_out(self.axis, layout, value=value, phase=self.phase, origin=None, draw=None)

    def communicate(self, start: Any, source: fx.Node, known: Facts, *args: Any) -> fx.Node:
        name = f"{source.name}_{start.__name__.removeprefix('start_')}"
        started = self.builder.start(start, (source, *args), self.axis, known, name)
        return self.builder.call(ops.wait, (started,), known, name=f"{name}_done")

    def form(self, node: fx.Node, layout: Layout) -> fx.Node:
        """The local node that holds `node` in `layout`."""
        forms = self.forms[node]
        own, source = next(iter(forms.items()))
        # What was gathered in forward is gathered again in backward, so that only the slice is kept in between.
        is_gather = isinstance(own, Split) and layout == "replicated" and node not in self.stored_split
        key = (layout, self.phase) if is_gather else layout
        if key not in forms:
            forms[key] = self._convert(node, own, source, layout)
        return forms[key]

    def _convert(self, node: fx.Node, own: Layout, source: fx.Node, layout: Layout) -> fx.Node:
        known = self.known(node, layout)
        if layout == "replicated" and not isinstance(own, Split):
            return self.communicate(ops.start_all_reduce, source, known)
        if layout == "replicated":
            if ops.name_of(node) in ops.REARRANGEMENTS and node not in self.layouts.converted:
                # Several views of one tensor share its gather.
                args = (self.form(ops.operand(node), layout), *node.args[1:])
                return self.builder.call(node.target, args, known, name=f"{node.name}_whole")  # type: ignore[arg-type]
            return self.communicate(ops.start_all_gather, source, known, shape(node), tuple(own))
        if layout == "partial" and isinstance(own, Split) and node not in self.stored_split:
            args = (source, shape(node), tuple(own), *self.place)
            return self.builder.call(split_kernels.pad, args, known, name=f"{node.name}_padded")
        if isinstance(layout, Split) and own == "replicated" and (view := self._view_of_part(node, layout, known)):
            return view
        whole = self.form(node, "replicated")
        if layout == "partial":
            target = aten.zeros_like.default if self.place[0] else aten.alias.default
            return self.builder.call(target, (whole,), known, name=f"{node.name}_once")
        return self.builder.call(
            split_kernels.take, (whole, tuple(layout), *self.place), known, name=f"{node.name}_slice"
        )

    def _view_of_part(self, node: fx.Node, split: Split, known: Facts) -> fx.Node | None:
        """Split a view's operand and take the view again, where a copy would write out repeats or lose alignment."""
        name = f"{node.name}_slice"
        if _hides_padding(node, split.dim):
            part = self.form(ops.operand(node), split)
            return self.builder.call(aten.slice.Tensor, (part, *node.args[1:]), known, name=name)
        if ops.name_of(node) != "expand":
            return None
        source = ops.operand(node)
        dim = split.dim - (len(shape(node)) - len(shape(source)))
        is_repeated = dim < 0 or shape(source)[dim] == 1
        part = self.form(source, "replicated" if is_repeated else split._replace(dim=dim))
        return self.builder.call(aten.expand.default, (part, list(known.value.shape)), known, name=name)

    def _arguments(self, node: fx.Node, sharding: Sharding) -> Any:
        return fx.map_arg(
            (node.args, node.kwargs), lambda each: self.form(each, sharding.inputs.get(each, "replicated"))
        )

    def _local_op(self, node: fx.Node, sharding: Sharding) -> fx.Node:
        args, kwargs = self._arguments(node, sharding)
        known = replace(facts(node), **self._changes(node, sharding))
        split, name = sharding.outputs[0], ops.name_of(node)
        is_log_softmax = name.startswith("_log_softmax")
        if is_log_softmax and isinstance(split, Split) and split.dim == ops.argument(node, "dim") % len(shape(node)):
            write = self._log_softmax if name == "_log_softmax" else self._log_softmax_backward
            return write(node, args, split.dim, known)
        own = sharding.inputs.get(node.all_input_nodes[0])
        if name == "logsumexp" and isinstance(own, Split) and split == "replicated":
            every = self._logsumexp_by_rank(node, args[0], own.dim)
            return self._rounded_once(node, aten.logsumexp.default, (every, *args[1:]), known, **kwargs)
        target, args = local_call(node, sharding, tuple(args), known.value, self.place)
        if target is ops.split_result:
            kwargs = {"axis": self.axis}
        return self.builder.call(target, args, known, kwargs, node.name)

    def _step(self, node: fx.Node, target: Any, args: tuple[Any, ...], known: Facts, **kwargs: Any) -> fx.Node:
        """One of several ops that compute `node`."""
        return self.builder.call(target, args, known, kwargs, f"{node.name}_{target.__name__.partition('.')[0]}")

    def _widened(self, node: fx.Node, operand: fx.Node) -> fx.Node:
        if not _is_narrow(facts(operand)):
            return operand
        known = self.known(node, facts(operand).layout(self.axis), _wide(facts(operand)).value)
        return self._step(node, aten._to_copy.default, (operand,), known, dtype=known.value.dtype)

    def _narrowed(self, node: fx.Node, wide: fx.Node, known: Facts) -> fx.Node:
        return self.builder.call(aten._to_copy.default, (wide,), known, {"dtype": known.value.dtype}, node.name)

    def _rounded_once(self, node: fx.Node, target: Any, args: tuple[Any, ...], known: Facts, **kwargs: Any) -> fx.Node:
        """The last step of `node`, of which at least one operand is wide."""
        if not _is_narrow(known):
            return self.builder.call(target, args, known, kwargs, node.name)
        return self._narrowed(node, self._step(node, target, args, _wide(known), **kwargs), known)

    def _is_narrow_total(self, node: fx.Node, sharding: Sharding) -> bool:
        """Whether the node sums over a split dimension in 16 bits, and the ranks' terms are added up right away."""
        if ops.name_of(node) not in ("sum", "mean") or not isinstance(sharding.inputs.get(ops.operand(node)), Split):
            return False
        return _is_narrow(facts(node)) and node in self.layouts.completed and not self._is_summed_late(node)

    def _wide_total(self, node: fx.Node, sharding: Sharding) -> fx.Node:
        """The terms may cancel, or overflow where their total does not, so only the total is rounded."""
        args, kwargs = self._arguments(node, sharding)
        known, partial = self.known(node, "replicated"), _wide(self.known(node, "partial"))
        target, args = local_call(node, sharding, tuple(args), partial.value, self.place)
        terms = self._step(node, target, args, partial, **{**kwargs, "dtype": partial.value.dtype})
        return self._narrowed(node, self.communicate(ops.start_all_reduce, terms, _wide(known)), known)

    def _logsumexp_by_rank(self, node: fx.Node, scores: fx.Node, dim: int) -> fx.Node:
        """Each rank's logsumexp over its part of `dim`, side by side and wide."""
        scores = self._widened(node, scores)
        sizes, ranks = shape(scores), self.place[1]
        by_rank = Split(dim, 1, ranks)
        whole = TensorType((*sizes[:dim], ranks, *sizes[dim + 1 :]), _wide(facts(node)).value.dtype)
        known = self.known(node, by_rank, self.local_type(whole, by_rank))
        own = self.builder.call(aten.logsumexp.default, (scores, [dim], True), known, name=f"{node.name}_own")
        known = self.known(node, "replicated", whole)
        return self.communicate(ops.start_all_gather, own, known, whole.shape, tuple(by_rank))

    def _per_token(self, node: fx.Node, dim: int, layout: Layout) -> Facts:
        sizes = shape(node)
        return _wide(self.known(node, layout, replace(facts(node).value, shape=(*sizes[:dim], 1, *sizes[dim + 1 :]))))

    def _log_softmax(self, node: fx.Node, args: Any, dim: int, known: Facts) -> fx.Node:
        """Over a split vocabulary, with one number per token and rank sent instead of the logits."""
        every = self._logsumexp_by_rank(node, args[0], dim)
        total = self._step(node, aten.logsumexp.default, (every, [dim], True), self._per_token(node, dim, "replicated"))
        return self._rounded_once(node, aten.sub.Tensor, (args[0], total), known)

    def _log_softmax_backward(self, node: fx.Node, args: Any, dim: int, known: Facts) -> fx.Node:
        tangent, output = args[:2]
        partial = self._per_token(node, dim, "partial")
        own = self._step(node, aten.sum.dim_IntList, (tangent, [dim], True), partial, dtype=partial.value.dtype)
        total = self.communicate(ops.start_all_reduce, own, self._per_token(node, dim, "replicated"))
        probabilities = self._step(node, aten.exp.default, (self._widened(node, output),), _wide(known))
        return self._rounded_once(node, aten.addcmul.default, (tangent, probabilities, total), known, value=-1)
