"""Compute the vocabulary projection, its cross-entropy and their gradients a few rows at a time.

Before:  logits = mm(h, w); loss = nll(log_softmax(logits)); result(logits); ...; dh = mm(dlogits, t(w))
After:   loss, dh1, dw1 = chunked_cross_entropy(h, w); lazy_result(h, w); ...; dh = dh1 * dloss

No product is repeated, since the gradients are made in forward. The logits are computed if the caller reads them, from
copies of `h` and `w`, so that they are right after an optimizer step too. A gradient that the caller sends to them
takes the old way.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.cost_models import compute
from autopar.cost_models.compute import Work
from autopar.cost_models.costs import CostModel
from autopar.ir import op_table, ops
from autopar.ir.facts import TensorType, facts
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.program import Builder, Program
from autopar.ir.work import PASSES_OVER_SCORES
from autopar.kernels import loss as loss_kernels
from autopar.passes.chunked_loss.heads import Head, find_heads
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass

aten = torch.ops.aten
_FEWEST_ROWS = 128
_SLOWDOWN = 0.25
"""How much longer the head may take for the memory that chunks save. It is a small part of a step."""
_GRADIENTS = ("hidden", "weight", "bias")


def _form(program: Program, context: Context) -> tuple[str, ...]:
    return tuple(head.loss.name for head in _heads(program) if _pays(head, context.costs))


@compiler_pass(after="precision", is_local=True, form=_form)
def chunked_loss(program: Program, context: Context) -> Program:
    for name in [head.loss.name for head in _heads(program)]:
        head = next(each for each in _heads(program) if each.loss.name == name)
        chunks, pays = f"in chunks of {_rows(head)} tokens", _pays(head, context.costs)
        options = zip(("whole", chunks), _costs(head, context.costs), strict=True)
        weighed = ", ".join(
            f"{label} {format_seconds(seconds)} and {format_bytes(nbytes)}" for label, (seconds, nbytes) in options
        )
        logits = format_bytes(context.costs.sizes(facts(head.chain[-1]).value.nbytes))
        context.record(
            facts(head.chain[0]).module or "logits", f"{logits} of logits {chunks if pays else 'whole'}", weighed
        )
        if pays:
            program = replace(program, graph=_Rewriter(head).build(program))
    return program


def _rows(head: Head) -> int:
    """Each chunk passes over the weight and its gradient, which costs little from half the hidden size on."""
    return max(_FEWEST_ROWS, facts(head.hidden).value.shape[1] // 2)


def _heads(program: Program) -> list[Head]:
    """Tensor parallelism splits the logits itself."""
    if program.mesh.size("tp") > 1:
        return []
    types = ((head, facts(head.hidden).value) for head in find_heads(program))
    # The weight's gradient is summed before the loss scale is known, so in fp16 no scale could cure an overflow.
    return [head for head, hidden in types if hidden.dtype is not torch.float16 and isinstance(hidden.shape[1], int)]


def _costs(head: Head, costs: CostModel) -> tuple[tuple[float, int], tuple[float, int]]:
    """The seconds and the temporary bytes of the head and its loss: whole, and in chunks."""
    hidden, weight, sizes = facts(head.hidden).value, facts(head.weight).value, costs.sizes
    nodes = (*head.chain, *head.scores, head.loss, *head.region, *head.terminals)
    scores = facts(head.scores[0]).value
    # The log-softmax, its gradient and the logits' own are alive together.
    whole = (sum(map(costs.node_seconds, nodes)), 3 * sizes(scores.nbytes))
    tokens, row_bytes = sizes(hidden.shape[0]), sizes(weight.shape[1]) * max(scores.dtype.itemsize, 4)
    flops = sum(map(op_table.flops, (head.chain[0], *head.terminals)))
    copied = hidden.nbytes + weight.nbytes
    kernels = (Work(flops, PASSES_OVER_SCORES * tokens * row_bytes, hidden.dtype), Work(0, 2 * copied))
    seconds = sum(compute.seconds(each, costs.cluster.device, sizes) for each in kernels)
    return whole, (seconds, 3 * min(tokens, _rows(head)) * row_bytes + sizes(copied + weight.nbytes))


def _pays(head: Head, costs: CostModel) -> bool:
    (whole_seconds, whole_bytes), (seconds, nbytes) = _costs(head, costs)
    return nbytes < whole_bytes and seconds <= whole_seconds * (1 + _SLOWDOWN)


class _Rewriter:
    def __init__(self, head: Head) -> None:
        self.head, self.builder = head, Builder()
        self.copies = self.builder.copies
        self.kept: dict[fx.Node, fx.Node] = {}
        """The copies of the product's operands."""

    def build(self, program: Program) -> fx.Graph:
        head = self.head
        for node in program.nodes:
            if node is head.chain[0]:
                self._keep_operands()
            elif node is head.loss:
                self._fuse()
            elif node.target is ops.result and node.args[0] in head.chain:
                value = facts(ops.operand(node)).value
                args = (*self._operands(), value.shape, value.dtype, ops.literal(node))
                self.builder.call(ops.lazy_result, args, facts(node))
            elif node in head.terminals:
                self._terminal(node)
            elif node in head.region:
                self._without_loss(node)
            elif node not in head.chain and node not in head.scores:
                self.builder.copy(node)
        return self.builder.finish()

    def _call(self, target: Any, args: Any, value: Any, like: fx.Node, **kwargs: Any) -> fx.Node:
        known = replace(facts(like), value=value, origin=None)
        return self.builder.call(target, args, known, kwargs, f"chunked_{target.__name__.partition('.')[0]}")

    def _keep_operands(self) -> None:
        for each in self.head.chain[0].all_input_nodes:
            self.kept[each] = self.copies[each]
            if any(user.target is ops.result for node in self.head.chain for user in node.users):
                self.kept[each] = self._call(
                    aten.clone.default, (self.copies[each],), facts(each).value, self.head.loss
                )

    def _operands(self) -> tuple[Any, ...]:
        return self.kept[self.head.hidden], self.kept[self.head.weight], self.head.bias and self.kept[self.head.bias]

    def _fuse(self) -> None:
        head, loss = self.head, self.head.loss
        hidden, (width, vocabulary) = facts(head.hidden).value, facts(head.weight).value.shape
        shapes = {"hidden": hidden.shape, "weight": (vocabulary, width), "bias": (vocabulary,)}
        wanted = [each in head.terminals.values() for each in _GRADIENTS]
        wide = torch.promote_types(hidden.dtype, torch.float32)
        gradients = [
            TensorType(shapes[each], wide) if on else None for each, on in zip(_GRADIENTS, wanted, strict=True)
        ]
        options = (ops.argument(loss, "reduction"), ops.argument(loss, "ignore_index"), facts(loss).value[0].dtype)
        # Torch's log-softmax and its backward work in fp32 inside, even on 16-bit logits.
        scores_dtype = torch.promote_types(facts(head.scores[0]).value.dtype, torch.float32)
        args = (*self._operands(), self._targets(), *options, scores_dtype, _rows(head), wanted)
        self.copies[loss] = self.builder.call(
            loss_kernels.chunked_cross_entropy,
            args,
            facts(head.chain[0]).laid_out("dp", "split", value=(*facts(loss).value, *gradients)),
        )
        self.units = {
            name: self._call(operator.getitem, (self.copies[loss], position), value, loss)
            for position, (name, value) in enumerate(zip(_GRADIENTS, gradients, strict=True), 2)
            if value
        }
        # What is left of backward reads the copies, so a sharded weight need not be gathered again.
        self.copies.update(self.kept)

    def _targets(self) -> fx.Node:
        """One for each row of the product. The rows that the model slices away are ignored."""
        head, loss, targets = self.head, self.head.loss, self.copies[ops.operand(self.head.loss, 1)]
        tokens = facts(head.hidden).value.shape[0]
        if facts(targets).value.shape == (tokens,):
            return targets
        rows = self._call(loss_kernels.row_numbers, (targets, tokens), TensorType((tokens, 1), torch.int64), loss)
        for node in head.chain[1:]:
            value = TensorType((*facts(node).value.shape[:-1], 1), torch.int64)
            if ops.is_reshape(node):
                rows = self._call(aten.reshape.default, (rows, list(value.shape)), value, loss)
            elif ops.name_of(node) == "slice":
                rows = self._call(node.target, (rows, *node.args[1:]), value, loss)
        args = (targets, rows, tokens, ops.argument(loss, "ignore_index"))
        return self._call(loss_kernels.spread_targets, args, TensorType((tokens,), torch.int64), loss)

    def _without_loss(self, node: fx.Node) -> None:
        """Keep what comes from the logits' own tangent. A node without any stays absent."""
        present = [each for each in node.all_input_nodes if each in self.copies and facts(each).feeds]
        if node is self.head.loss_backward or not present:
            return
        if node.target is aten.add.Tensor and len(present) == 1:
            self.copies[node] = self.copies[present[0]]
        else:
            self.builder.copy(node, feeds=frozenset().union(*(facts(self.copies[each]).feeds for each in present)))

    def _terminal(self, node: fx.Node) -> None:
        head, value, like = self.head, facts(node).value, self.head.loss_backward
        unit = self.units[head.terminals[node]]
        tangent, total = (self.copies[ops.argument(like, each)] for each in ("grad_output", "total_weight"))
        args = (unit, tangent, total, ops.argument(like, "reduction"), value.dtype)
        term = self._call(loss_kernels.scaled_gradient, args, replace(facts(unit).value, dtype=value.dtype), like)
        if head.terminals[node] == "bias":
            term = self._call(aten.view.default, (term, list(value.shape)), value, like)
        elif node.args[1] in head.region:
            term = self._call(aten.t.default, (term,), value, like)
        term.meta["facts"] = replace(facts(node), feeds=facts(like).feeds)
        self._without_loss(node)
        if rest := self.copies.get(node):
            term = self.builder.call(aten.add.Tensor, (term, rest), facts(node), name=f"{node.name}_sum")
        self.copies[node] = term
