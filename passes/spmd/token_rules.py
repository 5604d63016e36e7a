"""The rules for dividing a batch by its tokens, which losses allow only with a local form of their own."""

from torch import fx

from autopar.ir import ops
from autopar.ir.factors import Rule, dims_of, first_aligned
from autopar.ir.facts import shape
from autopar.passes.spmd.rules import Rules

LOSSES = {"nll_loss_forward", "chunked_cross_entropy"}


def targets_of(loss: fx.Node) -> tuple[fx.Node, int, int]:
    """With the reduction, and the target that is ignored."""
    if ops.name_of(loss) == "chunked_cross_entropy":
        return ops.operand(loss, 3), ops.literal(loss, 4), ops.literal(loss, 5)
    return ops.argument(loss, "target"), ops.argument(loss, "reduction"), ops.argument(loss, "ignore_index")


class TokenRules(Rules):
    by_index = frozenset[str]()

    def _rule(self, node: fx.Node) -> Rule | None:
        name = ops.name_of(node)
        if name == "scaled_gradient":
            return first_aligned(node)
        if name == "embedding_dense_backward" and not ops.argument(node, "scale_grad_by_freq"):
            tokens = dims_of(node.args[1])
            return Rule([(node.args[0], [*tokens, None]), (node.args[1], tokens)], [(None, None)], summed=tokens)
        if name == "chunked_cross_entropy":
            by_hidden = ["t", None] if ops.literal(node)[0] else None
            rows = [(node.args[0], ["t", None]), (node.args[3], "t")]
            return Rule(rows, [(), (), by_hidden, *(() if on else None for on in ops.literal(node)[1:])], summed="t")
        if name in ("nll_loss_forward", "nll_loss_backward") and len(shape(scores := ops.argument(node, "self"))) == 2:
            targets, reduction, _ = targets_of(node)
            rows = [(scores, ["t", None]), (targets, "t")]
            if name == "nll_loss_forward":
                return Rule(rows, [() if reduction else "t", ()], summed="t")
            return Rule([*rows, *([] if reduction else [(node.args[0], "t")])], [["t", None]])
        return super()._rule(node)
