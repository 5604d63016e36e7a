"""The rules for dividing a batch by its tokens, which losses allow only with a local form of their own."""

from collections.abc import Callable
from typing import Any

from torch import fx

from autopar.ir import ops
from autopar.ir.factors import Rule, dims_of, first_aligned
from autopar.ir.facts import is_tensor, shape
from autopar.passes.spmd.rules import Rules

LOSSES = {"nll_loss_forward", "split_nll_loss", "chunked_cross_entropy"}
_OPERANDS = {
    "nll_loss_forward": (0, 1, 3),
    "split_nll_loss": (1, 2, 4),
    "chunked_cross_entropy": (0, 3, 4),
    "nll_loss_backward": (1, 2, 4),
    "split_nll_loss_backward": (2, 3, 5),
}
"""Where each op has its rows, its targets and its reduction, which the ignored target follows."""


def reduction_position(loss: fx.Node) -> int:
    return _OPERANDS[ops.name_of(loss)][2]


def targets_of(loss: fx.Node) -> tuple[fx.Node, int, int]:
    """With the reduction, and the target that is ignored."""
    _, targets, reduction = _OPERANDS[ops.name_of(loss)]
    return ops.operand(loss, targets), ops.literal(loss, reduction), ops.literal(loss, reduction + 1)


def _of_loss(node: fx.Node) -> Rule | None:
    name, (targets, reduction, _) = ops.name_of(node), targets_of(node)
    position = _OPERANDS[name][0]
    if len(shape(node.args[position])) != 2:
        return None
    rows: list[Any] = [(node.args[position], ["t", None]), (targets, "t")]
    if name == "chunked_cross_entropy":
        by_hidden, *others = ops.literal(node)
        return Rule(
            rows, [(), (), ["t", None] if by_hidden else None, *(() if on else None for on in others)], summed="t"
        )
    if name in LOSSES:
        return Rule(rows, [() if reduction else "t", ()], summed="t")
    return Rule([*rows, *([] if reduction else [(node.args[position - 1], "t")])], [["t", None]])


def _of_lookup(node: fx.Node) -> Rule | None:
    """The gradient of an embedding, and the forms that `tp` gives the two."""
    first = int(ops.name_of(node).startswith("split"))
    indices, tokens = node.args[first + 1], dims_of(node.args[first + 1])
    if ops.name_of(node) == "split_embedding":
        return Rule([(indices, tokens)], [[*tokens, None]])
    rule = Rule([(node.args[first], [*tokens, None]), (indices, tokens)], [(None, None)], summed=tokens)
    return None if node.args[first + 4] else rule


def _of_another_axis(node: fx.Node) -> Rule | None:
    """What `tp` has added treats all dimensions alike but the one that it splits."""
    if node.target is ops.wait:
        return first_aligned(node) if is_tensor(node.args[0]) else None
    position = {"take": 1, "pad": 2, "start_all_gather": 2}.get(ops.name_of(node))
    factors = [None if position and dim == ops.literal(node, position)[0] else dim for dim in dims_of(node)]
    return Rule([(node.args[0], factors)], [factors])


_RULES: dict[str, Callable[[fx.Node], Rule | None]] = {
    "scaled_gradient": first_aligned,
    **dict.fromkeys(_OPERANDS, _of_loss),
    **dict.fromkeys(("embedding_dense_backward", "split_embedding", "split_embedding_backward"), _of_lookup),
    **dict.fromkeys(("start_all_reduce", "start_all_gather", "wait", "take", "pad"), _of_another_axis),
}


class TokenRules(Rules):
    by_index = frozenset[str]()

    def _rule(self, node: fx.Node) -> Rule | None:
        return rule(node) if (rule := _RULES.get(ops.name_of(node))) else super()._rule(node)
