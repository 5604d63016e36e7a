"""Which nodes belong to one stage, and which every stage that needs them makes for itself."""

import operator

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import COUNTED, facts
from autopar.ir.program import Program
from autopar.kernels import split as split_kernels

aten = torch.ops.aten
_WEIGHT_FORMS = (aten._to_copy.default, aten.clone.default, aten.zeros_like.default, split_kernels.take)
_FOLLOWERS = (operator.getitem, ops.wait, ops.start_all_reduce, ops.start_reduce_scatter, split_kernels.take)


class Dataflow:
    """A floating node is repeated wherever it is needed, so that it is never sent.

    Masks and rotary tables float because every rank has the batch. Reshapes and gathers float so that only a slice of
    the sequence travels. All other nodes are anchored.
    """

    def __init__(self, program: Program) -> None:
        self.written = {ops.operand(node) for node in program.calls(ops.write_back)}
        self.parameters = {node: index for index, node in program.placeholders("parameter").items()}
        self.floating: set[fx.Node] = set()
        self.roots: dict[fx.Node, frozenset[fx.Node]] = {}
        """Per node, the anchored nodes that it reads, directly or through floating ones."""
        self.state: dict[fx.Node, frozenset[fx.Node]] = {}
        """Likewise, the parameters and the buffers that forward updates. Only some stages have them."""
        for node in program.nodes:
            roots: set[fx.Node] = set()
            state = {node} if node in self.parameters or node in self.written else set()
            for each in node.all_input_nodes:
                roots |= self.roots[each] if each in self.floating else {each}
                state |= self.state[each] if each in self.floating else set()
            self.roots[node], self.state[node] = frozenset(roots), frozenset(state)
            if self._floats(node):
                self.floating.add(node)

    def _floats(self, node: fx.Node) -> bool:
        known = facts(node)
        if known.origin:
            return known.origin.kind != "tangent"
        if node.target is ops.wait or node.target is operator.getitem:
            return ops.operand(node) in self.floating
        is_counted = any(symbol.name.startswith(COUNTED) for symbol, _ in ops.defined_sizes(node))
        if (ops.has_effect(node) and not is_counted) or ops.is_random(node):
            return False
        if node.target is ops.start_all_gather or ops.name_of(node) in ops.REARRANGEMENTS:
            return not (known.feeds and not self.roots[node])
        if known.phase == "backward":
            return not known.feeds
        return not self.roots[node] and (not self.state[node] or ops.is_view(node) or node.target in _WEIGHT_FORMS)

    def follows(self, node: fx.Node) -> bool:
        """Whether the node only unpacks, completes or slices a value, and so stays with it."""
        return (node.target in _FOLLOWERS or node.target is ops.write_back) and bool(self.roots[node])

    def weights(self, node: fx.Node) -> list[int]:
        return sorted(self.parameters[each] for each in self.state[node] if each in self.parameters)
