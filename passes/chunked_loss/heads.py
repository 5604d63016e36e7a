"""Find a projection whose output goes to a cross-entropy, and otherwise only to the caller."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program

aten = torch.ops.aten
_ROW_OPS = ops.RESHAPES | {"_to_copy", "clone", "slice"}
_LINEAR = ops.RESHAPES | {"_to_copy", "clone", "slice_backward", "t"}


@dataclass(frozen=True)
class Head:
    chain: tuple[fx.Node, ...]
    """From the product to the input of the log-softmax. Each keeps the vocabulary as its last dimension."""
    scores: tuple[fx.Node, ...]
    """The log-softmax, and its cast if there is one."""
    loss: fx.Node
    loss_backward: fx.Node
    region: frozenset[fx.Node]
    """The nodes of backward that hold the logits' gradient."""
    terminals: dict[fx.Node, str]
    """Those that read it, and whose gradient each makes: `hidden`, `weight` or `bias`."""

    @property
    def hidden(self) -> fx.Node:
        return ops.operand(self.chain[0], -2)

    @property
    def weight(self) -> fx.Node:
        """Of shape (hidden size, vocabulary)."""
        return ops.operand(self.chain[0], -1)

    @property
    def bias(self) -> fx.Node | None:
        return ops.operand(self.chain[0]) if self.chain[0].target is aten.addmm.default else None


def find_heads(program: Program) -> Iterator[Head]:
    for loss in program.calls(aten.nll_loss_forward.default):
        is_plain = ops.argument(loss, "weight") is None and ops.argument(loss, "reduction") != 0
        if facts(loss).phase != "forward" or not is_plain or not (scores := _scores(loss)):
            continue
        if not (backward := _backward(loss, scores)) or not (chain := _chain(scores[0])):
            continue
        if found := _gradient(backward[-1], chain[0]):
            yield Head(chain, scores, loss, backward[0], frozenset({*backward, *found[0]}), found[1])


def _scores(loss: fx.Node) -> tuple[fx.Node, ...]:
    """The log-softmax by rows that the loss reads, and the cast that CUDA's autocast puts between the two."""
    last = ops.operand(loss)
    scores = (ops.operand(last), last) if last.target is aten._to_copy.default else (last,)
    if scores[0].target is not aten._log_softmax.default:
        return ()
    by_row = len(facts(last).value.shape) == 2 and ops.literal(scores[0], 1) in (1, -1)
    return scores if by_row else ()


def _backward(loss: fx.Node, scores: tuple[fx.Node, ...]) -> list[fx.Node]:
    """The backward of the loss and of each of `scores`, provided that nothing else reads any of these values."""
    nodes = [each for each in scores[-1].users if each.target is aten.nll_loss_backward.default]
    if len(nodes) != 1:
        return []
    for target in [aten._to_copy.default] * (len(scores) - 1) + [aten._log_softmax_backward_data.default]:
        if [each.target for each in nodes[-1].users] != [target]:
            return []
        nodes += nodes[-1].users
    readers = {user for each in scores for user in each.users}
    return nodes if readers == {*scores[1:], loss, nodes[0], nodes[-1]} else []


def _chain(scores: fx.Node) -> tuple[fx.Node, ...]:
    reader, node, chain = scores, ops.operand(scores), []
    vocabulary = facts(scores).value.shape[-1]
    while True:
        others = [each for each in node.users if each is not reader]
        if facts(node).value.shape[-1:] != (vocabulary,) or any(each.target is not ops.result for each in others):
            return ()
        chain.append(node)
        if ops.name_of(node) not in _ROW_OPS:
            break
        reader, node = node, ops.operand(node)
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs or not isinstance(vocabulary, int):
        return ()
    has_plain_bias = node.target is aten.mm.default or facts(ops.operand(node)).value.shape == (vocabulary,)
    shown_whole = all(len(each.users) == 1 or facts(each).value.numel == facts(node).value.numel for each in chain)
    is_oblong = facts(node).value.shape[0] != vocabulary
    return tuple(reversed(chain)) if has_plain_bias and shown_whole and is_oblong else ()


def _gradient(start: fx.Node, product: fx.Node) -> tuple[set[fx.Node], dict[fx.Node, str]] | None:
    region, terminals, pending = {start}, {}, [start]
    tokens, vocabulary = facts(product).value.shape
    while pending:
        node = pending.pop()
        for user in node.users:
            is_sum = user.target is aten.add.Tensor and not user.kwargs and len(user.all_input_nodes) == 2
            if is_sum or ops.name_of(user) in _LINEAR:
                pending += [] if user in region else [user]
                region.add(user)
            elif user.target is aten.mm.default:
                inner = facts(ops.operand(user)).value.shape[1]
                terminals[user] = "hidden" if inner == vocabulary else "weight"
            elif user.target is aten.sum.dim_IntList and facts(node).value.shape == (tokens, vocabulary):
                terminals[user] = "bias"
            else:
                return None
    return (region, terminals) if len(set(terminals.values())) == len(terminals) else None
