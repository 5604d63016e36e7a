"""Decide which ops of forward may leave padded tokens out, and which tokens their readers need all the same.

A padded token is one that attention hides from every query. An op may skip it if each reader skips it too, hands it to
the caller, or reads only tokens that the inputs name, as a loss does with its labels. Those are then kept.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts, is_tensor, shape
from autopar.ir.program import Program
from autopar.kernels.masks import NEGLIGIBLE
from autopar.passes.attention.blocks import Formula, formula_of
from autopar.passes.attention.finding import Attention, forward_users, hidden_by
from autopar.passes.skip_padding.tokens import TokenMap, results_of
from autopar.passes.spmd.token_rules import LOSSES, targets_of

aten = torch.ops.aten
_BY_ROW = {"clone", "_to_copy", "_log_softmax"}


@dataclass(frozen=True)
class Need:
    """The tokens of `source` that are left after `moves`, where `condition` differs from `unless`."""

    source: fx.Node
    moves: tuple[fx.Node, ...] = ()
    condition: fx.Node | None = None
    unless: int = 0
    is_per_row: bool = True
    """Whether the condition lacks the last dimension, as labels do. Otherwise it is broadcast."""


def mask_of(attention: Attention, learned: set[fx.Node]) -> Formula | None:
    """The sum of the bias's terms that the inputs give. A learned one beside them is too small to uncover a key."""
    pending, terms = [each for each in attention.biases if each not in attention.softened], []
    while pending:
        term = pending.pop()
        if term not in learned:
            terms.append(formula_of(term))
        elif (hidden := hidden_by(term)) and hidden[0] not in learned:
            flags, low = formula_of(hidden[0]), -math.inf if hidden[2] == -math.inf else -2 * NEGLIGIBLE
            sides = f"{low} 0.0" if hidden[1] else f"0.0 {low}"
            terms.append(Formula(f"{flags.text} {sides} where.Scalar/3", flags.leaves, False))
        elif ops.name_of(term) in ("add", "expand", "clone", "_to_copy") and "alpha" not in term.kwargs:
            pending += term.all_input_nodes
    return reduce(Formula.plus, terms) if terms else None


class Needs:
    def __init__(
        self, program: Program, found: TokenMap, attentions: Sequence[Attention], learned: set[fx.Node]
    ) -> None:
        self._found, self._learned = found, learned
        self.masked = {each: mask for each in attentions if (mask := mask_of(each, learned))}
        self.skipping: set[fx.Node] = set()
        """The ops that run on packed tensors, and the values that may have zeros for padded tokens."""
        self.exact: set[fx.Node] = set()
        """Those of the values whose zeros are right, and are read by ops that do not skip."""
        self.needs: dict[fx.Node, list[Need]] = defaultdict(list)
        """By sequence."""
        self._attending = {node: each for each in attentions for node in each.inner}
        outputs = {each.output for each in attentions}
        padded = {found.sequence(each.key) for each in self.masked}
        for node in reversed(program.phase("forward")):
            is_known = node in found.plans or node in outputs
            if is_known and (sequence := found.sequence(node)) in padded and (needs := self._of_op(node)) is not None:
                self.skipping.update((node, *(each for each, _ in results_of(node))))
                self.needs[sequence] += needs

    def _of_op(self, op: fx.Node) -> list[Need] | None:
        plan, needs = self._found.plans.get(op), list[Need]()
        if ops.name_of(op) in LOSSES and targets_of(op)[1]:
            return self._labelled(op)
        for value, index in results_of(op):
            if (
                plan
                and not plan.outputs[index]
                and plan.by_position.outputs[index] == "partial"
                and forward_users(value)
            ):
                return None
            for user in forward_users(value) if not plan or plan.outputs[index] else ():
                if (own := self._of_reader(value, user)) is None:
                    self.exact.update(each for each, _ in results_of(op))
                    return self._unless_zero(op)
                needs += own
        return needs

    def _labelled(self, loss: fx.Node) -> list[Need] | None:
        targets, _, ignored = targets_of(loss)
        return None if targets in self._learned else [Need(ops.operand(loss), (), targets, ignored)]

    def _unless_zero(self, op: fx.Node) -> list[Need] | None:
        """An op whose result is zero wherever an input says so is right for all tokens, once the others are kept."""
        if ops.name_of(op) in LOSSES:
            return self._labelled(op)
        factors = [each for each in op.all_input_nodes if each not in self._learned]
        return [Need(op, (), factors[0], is_per_row=False)] if op.target is aten.mul.Tensor and factors else None

    def _of_reader(self, value: fx.Node, user: fx.Node) -> list[Need] | None:
        if user.target is ops.result or (user.target is ops.lazy_result and user.args[0] is value):
            return []
        if attention := self._attending.get(user):
            as_query = value is not attention.query or attention.output in self.skipping
            as_key = value not in (attention.key, attention.value) or attention in self.masked
            return [] if as_query and as_key and value not in attention.biases else None
        if user in self.skipping and user.target is not operator.getitem:
            return [] if self._found.plans[user].inputs.get(value) == self._found.tokens[value] else None
        return self._picked(value, user)

    def _picked(self, value: fx.Node, user: fx.Node) -> list[Need] | None:
        """Follow ops that pick or move whole rows, such as the shift of the logits or the choice of a class token."""
        tokens, moves, rows = self._found.tokens[value], list[fx.Node](), value
        last = len(shape(value)) - 1
        if last in tokens.dims or any(
            size != 1 and dim not in tokens.dims for dim, size in enumerate(shape(value)[:-1])
        ):
            return None
        while self._moves_rows(user, rows):
            moves.append(rows := user)
            if len(users := forward_users(rows)) != 1:
                break
            user = users[0]
        else:
            is_loss = ops.name_of(user) == "nll_loss_forward" and user.args[0] is rows and len(shape(rows)) == 2
            if is_loss and user.args[1] not in self._learned:
                return [Need(value, tuple(moves), ops.operand(user, 1), targets_of(user)[2])]
        return [Need(value, tuple(moves))] if any(ops.name_of(each) not in _BY_ROW for each in moves) else None

    def _moves_rows(self, op: fx.Node, rows: fx.Node) -> bool:
        others = [each for each in op.all_input_nodes if each is not rows]
        if not is_tensor(op) or op.args[0] is not rows or not self._learned.isdisjoint(others):
            return False
        if shape(op)[-1:] != shape(rows)[-1:] or any(map(ops.depends_on_data, shape(op))):
            return False
        name, last = ops.name_of(op), len(shape(rows)) - 1
        if name in ("slice", "select", "index_select", "_log_softmax"):
            return (ops.argument(op, "dim") % (last + 1) == last) == (name == "_log_softmax")
        if name == "index":
            return len(ops.literal(op, 1)) <= last and all(facts(each).value.dtype is not torch.bool for each in others)
        return name in _BY_ROW or ops.is_reshape(op)
