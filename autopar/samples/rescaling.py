"""Make a piece's graph estimate the loss of the whole batch, where one weight for the piece cannot.

Before:  n = sum(mask); a = sum(x * mask) / n; b = nll(scores, labels); loss = a + b
After:   a = (sum(x * mask) * k0) / n_of_batch; b = nll(scores, labels) * k1; loss = a + b

The factors and the batch's totals become inputs of the graph. Backward gets the same factors where it enters each term.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Facts, Origin, TensorType, facts, shape, tensor_types
from autopar.ir.program import Builder, Program
from autopar.samples.reading import Obstacle
from autopar.samples.weighting import InexactError, trained_values

aten = torch.ops.aten
_SUMS = ("sum", "mean", "nansum")


def factor_dtype(term: fx.Node) -> torch.dtype:
    return tensor_types(facts(term).value)[0].dtype


def rescaled(program: Program, terms: Sequence[fx.Node], totals: Sequence[fx.Node], first_input: int) -> Program:
    """The tensors from `first_input` on are a factor for each of `terms`, and then the values of `totals`."""
    for total in totals:
        _refuse_if_repeated(program, total)
    entries = {_entry(program, term): term for term in terms}
    builder = Builder()
    copies = builder.copies

    def new_input(name: str, value: TensorType, position: int) -> fx.Node:
        return builder.placeholder(name, Facts(value, origin=Origin("tensor", first_input + position)))

    factors = {each: new_input("term_factor", TensorType((), factor_dtype(each)), i) for i, each in enumerate(terms)}
    given = {each: new_input("batch_total", facts(each).value, len(terms) + i) for i, each in enumerate(totals)}

    def call(target: Any, args: tuple[Any, ...], like: fx.Node, **changes: Any) -> fx.Node:
        return builder.call(target, args, replace(facts(like), origin=None, **changes))

    def unless_empty(value: fx.Node, term: fx.Node, otherwise: float, phase: Any) -> fx.Node:
        """A mean over nothing is NaN, which a factor of zero would not cure."""
        is_empty = call(aten.eq.Scalar, (factors[term], 0), value, value=TensorType((), torch.bool), phase=phase)
        return call(aten.masked_fill.Scalar, (value, is_empty, otherwise), value, phase=phase)

    for node in program.nodes:
        if node in given:
            copies[node] = given[node]
        elif node in entries:
            term, gradient = entries[node], copies[ops.operand(node)]
            place = {"module": facts(node).module, "source": facts(node).source}
            changed = {0: call(aten.mul.Tensor, (gradient, factors[term]), gradient, **place)}
            if ops.name_of(term) in ops.NLL_LOSSES and ops.argument(term, "weight") is not None:
                changed[6] = unless_empty(copies[ops.argument(node, "total_weight")], term, 1.0, "backward")
            builder.copy(node)
            for position, argument in changed.items():
                copies[node].update_arg(position, argument)
        else:
            builder.copy(node)
            if (term := _term_of(node)) in factors:
                value = unless_empty(copies[node], term, 0.0, "forward")
                copies[node] = call(aten.mul.Tensor, (value, factors[term]), value)
    return replace(program, graph=builder.finish())


def _term_of(node: fx.Node) -> Any:
    """The op whose first result the node is."""
    if node.target is operator.getitem:
        return node.args[0] if ops.literal(node) == 0 else None
    return node if isinstance(facts(node).value, TensorType) else None


def _entry(program: Program, term: fx.Node) -> fx.Node:
    """The op of backward that takes the term's gradient as its first argument."""
    name = ops.name_of(term)
    if name in _SUMS:
        # Autograd goes through the sums of one line from the last to the first, and begins each with an `expand`.
        place = (facts(term).module, facts(term).source, shape(term.args[0]))
        trained = trained_values(program)
        forward = [
            node
            for node in program.phase("forward")
            if node in trained
            and ops.name_of(node) in _SUMS
            and (facts(node).module, facts(node).source, shape(node.args[0])) == place
        ]
        backward = [
            node
            for node in program.calls(aten.expand.default)
            if facts(node).feeds and (facts(node).module, facts(node).source, shape(node)) == place
        ]
        found = [backward[-1 - forward.index(term)]] if term in forward and len(forward) == len(backward) else []
    else:
        found = [
            node
            for node in ops.operand(term).users
            if ops.name_of(node) == f"{name.removesuffix('_forward')}_backward"
            and node.args[1:3] == term.args[:2]
            and ops.argument(node, "reduction") == ops.argument(term, "reduction")
        ]
    if len(found) != 1:
        raise InexactError(Obstacle(term, "needs another weight than the rest of the loss, and its gradient has none"))
    return found[0]


def _refuse_if_repeated(program: Program, total: fx.Node) -> None:
    for node in program.calls(total.target):  # type: ignore[arg-type]
        known = facts(node)
        if known.phase == "backward" and not known.feeds and known.value == facts(total).value:
            raise InexactError(Obstacle(total, "counts over the batch, and a checkpoint repeats it in backward"))
