"""Write the graph in which the chosen ops, and their backward, run on packed tensors."""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Phase, facts, is_tensor, output_types, shape
from autopar.ir.op_table import is_attention
from autopar.ir.program import Builder, Program
from autopar.kernels import padding
from autopar.passes.attention.blocks import BlockWriter, can_run_in_blocks, formula_of, is_square
from autopar.passes.attention.finding import bias_of, is_backward
from autopar.passes.skip_padding.kept import KeptTokens
from autopar.passes.skip_padding.needs import Needs
from autopar.passes.skip_padding.tokens import ByToken, TokenMap, Tokens, by_token
from autopar.passes.spmd.local_ops import local_call
from autopar.passes.spmd.rules import Rules, regrouped

aten = torch.ops.aten


class Form(NamedTuple):
    sequence: fx.Node
    tokens: Tokens


class MixesTokens(Exception):
    """Backward computes something again from all tokens of a tensor that has lost some."""


class Packer:
    def __init__(self, program: Program, rules: Rules, found: TokenMap, needs: Needs) -> None:
        self._program, self._rules, self._found, self._needs = program, rules, found, needs
        self._builder = Builder()
        self._blocks = BlockWriter(self._builder)
        self._phase: Phase = "forward"
        self._kept: dict[fx.Node, fx.Node] = {}
        """By sequence, the list of its tokens."""
        self.forms: dict[fx.Node, Any] = {}
        """Of the values that are computed packed. An op with several results has a tuple."""
        self._converted: dict[Any, fx.Node] = {}
        self._in_blocks: set[fx.Node] = set()
        self._sparse = self._zero_where_padded()

    def build(self) -> fx.Graph:
        nodes, writer = list(self._program.nodes), KeptTokens(self._builder, self._early, self._found, self._needs)
        for node in nodes:
            if node.op == "placeholder" and facts(node).phase == "forward":
                self._builder.copy(node)
        for number, sequence in enumerate(reversed(self._needs.needs)):
            self._kept[sequence] = writer.write(sequence, number)
        for node in nodes:
            self._phase = facts(node).phase
            if node not in self._builder.copies:
                self._write(node)
            if node in self._needs.exact and self.forms.get(node):
                self._builder.copies[node] = self._padded(node)
                del self.forms[node]
        return self._builder.finish()

    def _early(self, node: fx.Node) -> fx.Node:
        return self._builder.copies.get(node) or self._builder.copy(node, self._early, module="")

    def _zero_where_padded(self) -> dict[fx.Node, Form]:
        """The gradients that meet a packed activation token by token, and so belong to an op that skips."""
        sparse: dict[fx.Node, Form] = {}
        for node in self._program.phase("backward"):
            for source in node.all_input_nodes:
                form = self._forward_form(source)
                plan = form and by_token(self._rules, node, source, form.tokens)
                for gradient, tokens in plan.inputs.items() if form and plan else ():
                    while form and facts(gradient).feeds and tokens.sizes == form.tokens.sizes:
                        sparse[gradient] = Form(form.sequence, tokens)
                        if not ops.is_alias(gradient) or not (view := by_token(self._rules, gradient, 0, tokens)):
                            break
                        gradient, tokens = ops.operand(gradient), view.inputs[ops.operand(gradient)]
        return sparse

    def _forward_form(self, node: fx.Node) -> Form | None:
        is_packed = node in self._needs.skipping and node not in self._needs.exact and node in self._found.tokens
        return Form(self._found.sequence(node), self._found.tokens[node]) if is_packed else None

    def _added(self, node: fx.Node, target: Any, args: tuple[Any, ...], sizes: Any, name: str) -> fx.Node:
        value = replace(facts(node).value, shape=tuple(sizes))
        known = replace(facts(node), value=value, phase=self._phase, origin=None, draw=None).laid_out("dp", "split")
        return self._builder.call(target, args, known, name=f"{node.name}_{name}")

    def _padded(self, node: fx.Node) -> fx.Node:
        if not isinstance(form := self.forms.get(node), Form):
            return self._builder.copies[node]
        if (key := (node, self._phase)) not in self._converted:
            args = (self._builder.copies[node], self._kept[form.sequence], *form.tokens.arguments)
            self._converted[key] = self._added(node, padding.unpack, args, shape(node), "padded")
        return self._converted[key]

    def _packed(self, node: fx.Node, form: Form, ndim: int = 0, kernel: Any = padding.pack) -> fx.Node:
        """A tensor that is broadcast gets `ndim` dimensions first."""
        if self.forms.get(node) == form:
            return self._builder.copies[node]
        if (key := (node, form)) not in self._converted:
            source, sizes = self._padded(node), (1,) * (ndim - len(shape(node))) + shape(node)
            if sizes != shape(node):
                source = self._added(node, aten.view.default, (source, list(sizes)), sizes, "aligned")
            kept = self._kept[form.sequence]
            sizes = form.tokens.packed(sizes, shape(kept)[0])
            self._converted[key] = self._added(node, kernel, (source, kept, *form.tokens.arguments), sizes, "packed")
        return self._converted[key]

    def _write(self, node: fx.Node) -> None:
        copies = self._builder.copies
        if node.target is operator.getitem and (source := ops.operand(node)) in self.forms:
            if source not in self._in_blocks:
                self._builder.copy(node, value=facts(copies[source]).value[ops.literal(node)])
            elif result := self._blocks.result(node, copies[source]):
                copies[node] = result
            self.forms[node] = (*self.forms[source], *[None] * ops.literal(node))[ops.literal(node)]
        elif node.op == "placeholder":
            self._write_tangent(node)
        elif node.target is ops.lazy_result and self.forms.get(ops.operand(node)):
            hidden, form = ops.operand(node), self.forms[ops.operand(node)]
            kept = {"tokens": (self._kept[form.sequence], *form.tokens.arguments)}
            args = (copies[hidden], *fx.map_arg(node.args[1:], self._padded))
            self._builder.call(ops.lazy_result, args, facts(node), kept, node.name)
        elif is_attention(node) and self._write_attention(node):
            self._in_blocks.add(node)
        elif chosen := self._plan(node):
            self._write_packed(node, *chosen)
        else:
            reads_packed = any(self.forms.get(each) for each in node.all_input_nodes)
            if reads_packed and self._phase == "backward" and not facts(node).feeds and self._mixes(node):
                raise MixesTokens(facts(node).source)
            self._builder.copy(node, self._padded)

    def _mixes(self, node: fx.Node) -> bool:
        return not (ops.is_view(node) or ops.is_fill(node) or is_attention(node))

    def _write_tangent(self, node: fx.Node) -> None:
        self._builder.copy(node)
        origin = facts(node).origin
        for result in (each for op in ops.RESULTS for each in self._program.calls(op)):
            value = ops.operand(result)
            if origin and ops.literal(result) == origin.index and (form := self._forward_form(value)):
                if result.target is ops.lazy_result:
                    rows = (shape(value)[0], shape(node)[-1])
                    tokens = Tokens(*(each and regrouped(each, rows, shape(node)) for each in form.tokens))
                    form = form._replace(tokens=tokens)
                self._builder.copies[node] = self._packed(node, form, kernel=padding.pack_tangent)
                self.forms[node] = form

    def _plan(self, node: fx.Node) -> tuple[fx.Node, ByToken] | None:
        """In backward an op skips if it reads an activation that is packed, or only gradients that are."""
        if self._phase == "forward":
            plan = self._found.plans.get(node) if node in self._needs.skipping else None
            return (self._found.sequence(node), plan) if plan else None
        forms = {
            each: form for each in node.all_input_nodes if (form := self.forms.get(each) or self._sparse.get(each))
        }
        for source, form in forms.items():
            if not (plan := by_token(self._rules, node, source, form.tokens)):
                return None
            gradients = [each for each in plan.inputs if facts(each).feeds]
            is_sparse = bool(gradients) and all(each in forms for each in gradients)
            if is_sparse or any(not facts(each).feeds for each in forms):
                return form.sequence, plan
        return None

    def _write_packed(self, node: fx.Node, sequence: fx.Node, plan: ByToken) -> None:
        count, first = shape(self._kept[sequence])[0], next(filter(None, plan.outputs), None)

        def lookup(source: fx.Node) -> fx.Node:
            if (tokens := plan.inputs.get(source)) is None:
                return self._padded(source)
            if first and tokens.sizes != first.sizes:
                return self._packed(source, Form(sequence, first), len(output_types(node)[0].shape))
            return self._packed(source, Form(sequence, tokens))

        types = tuple(
            replace(value, shape=tokens.packed(value.shape, count)) if tokens else value
            for value, tokens in zip(output_types(node), plan.outputs, strict=True)
        )
        forms = tuple(tokens and Form(sequence, tokens) for tokens in plan.outputs)
        value, self.forms[node] = (types[0], forms[0]) if is_tensor(node) else (types, forms)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lookup)
        target, args = local_call(node, plan.by_position, tuple(args), value, (0, 1))
        self._builder.copies[node] = self._builder.call(
            target, args, replace(facts(node), value=value), kwargs, node.name
        )

    def _write_attention(self, node: fx.Node) -> bool:
        """On packed tensors, the samples are like documents in one row. False if it must see them padded."""
        query, key, bias = ops.argument(node, "query"), ops.argument(node, "key"), bias_of(node)
        rows, columns = self.forms.get(query), self.forms.get(key)
        if not (rows and columns and bias and can_run_in_blocks(node)) or ops.argument(node, "is_causal"):
            return False
        mask = formula_of(bias)
        if any(map(is_square, mask.leaves)) or any(map(self.forms.get, mask.leaves)):
            return False
        if is_backward(node) and ops.operand(ops.argument(node, "logsumexp")) not in self._in_blocks:
            return False
        by_key = columns._replace(tokens=Tokens(columns.tokens.samples, columns.tokens.positions._replace(dim=3)))
        operands = [
            self._packed(each, by_key if shape(each)[-1] != 1 else rows, 4) if shape(each) else self._padded(each)
            for each in mask.leaves
        ]
        operands += [self._samples(rows), self._samples(by_key)]
        text = mask.only_where(f"${len(mask.leaves)} ${len(mask.leaves) + 1} eq.Tensor/2")

        def lookup(source: fx.Node) -> fx.Node:
            return self._packed(source, columns if source in (key, ops.argument(node, "value")) else rows)

        self._builder.copies[node] = self._blocks.write(node, lookup, text, operands, shape(key)[2])
        self.forms[node] = (rows, columns, columns) if is_backward(node) else (rows, rows)
        return True

    def _samples(self, form: Form) -> fx.Node:
        """The sample of each token, as an operand of a mask."""
        if form not in self._converted:
            kept = self._kept[form.sequence]
            column = self._added(kept, aten.select.int, (kept, 1, 0), shape(kept)[:1], "samples")
            sizes = form.tokens.packed((1, 1, 1, 1), shape(kept)[0])
            self._converted[form] = self._added(kept, aten.view.default, (column, list(sizes)), sizes, "samples")
        return self._converted[form]
