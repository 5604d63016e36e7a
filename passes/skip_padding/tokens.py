"""Find the tokens in a graph's tensors, starting from attention, and the ops that treat each token by itself."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import networkx as nx
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Size, facts, output_types, shape
from autopar.ir.split import Split
from autopar.passes.attention.finding import Attention, forward_users
from autopar.passes.spmd.rules import Port, Rules, Sharding


class Tokens(NamedTuple):
    """Where a tensor has its samples and its positions. One that is broadcast may lack either."""

    samples: Split | None
    positions: Split | None

    @classmethod
    def at(cls, node: fx.Node, dim: int) -> "Tokens":
        """Of a tensor that has its samples first."""
        sizes = shape(node)
        return cls(Split(0, 1, sizes[0]) if sizes[0] != 1 else None, Split(dim, 1, sizes[dim]))

    @property
    def dims(self) -> tuple[int | None, ...]:
        return tuple(each.dim if each else None for each in self)

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(each.units if each else 1 for each in self)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """As `kernels/padding.py` takes them."""
        return list(self.dims), list(self.sizes), bool(self.samples and self.samples.outer != 1)

    def fill(self, sizes: Sequence[Size]) -> bool:
        """Whether their dimensions have nothing else in them."""
        if self.samples and self.dims[0] == self.dims[1]:
            return sizes[self.samples.dim] == self.sizes[0] * self.sizes[1]
        return all(sizes[each.dim] == each.units for each in self if each)

    def packed(self, sizes: Sequence[Size], count: Size) -> tuple[Size, ...]:
        changed = {self.dims[0]: 1, self.dims[1]: count}
        return tuple(changed.get(dim, size) for dim, size in enumerate(sizes))


@dataclass(frozen=True)
class ByToken:
    """How an op runs on packed tensors. A result without tokens is a sum over them, or does not depend on them."""

    inputs: dict[fx.Node, Tokens]
    outputs: tuple[Tokens | None, ...]
    by_position: Sharding


def by_token(rules: Rules, node: fx.Node, port: Port, tokens: Tokens) -> ByToken | None:
    """It must run on some of the samples, and on some of the positions."""
    if node.op == "placeholder" or not rules.knows(node) or node.target is operator.getitem:
        return None
    assert tokens.positions
    by_position = rules.sharding(node, port, tokens.positions)
    by_sample = rules.sharding(node, port, tokens.samples) if tokens.samples else by_position
    if not by_position or not by_sample or "partial" in by_position.inputs.values():
        return None

    def paired(sample: Any, position: Any) -> Tokens:
        sample = sample if tokens.samples else None
        return Tokens(*(each if isinstance(each, Split) else None for each in (sample, position)))

    sources = (each for each in node.all_input_nodes)
    inputs = {
        each: own for each in sources if any(own := paired(by_sample.inputs.get(each), by_position.inputs.get(each)))
    }
    outputs = tuple(
        own if any(own := paired(*pair)) else None for pair in zip(by_sample.outputs, by_position.outputs, strict=True)
    )
    results = [(own, value.shape) for own, value in zip(outputs, output_types(node), strict=True) if own]
    if any(own.sizes != tokens.sizes or not own.fill(sizes) for own, sizes in results):
        return None
    if not all(own.fill(shape(each)) for each, own in inputs.items()):
        return None
    is_broadcast = any(own.sizes != tokens.sizes for own in inputs.values())
    if is_broadcast and (len(results) != 1 or ops.is_view(node) or len(set(results[0][0].dims)) == 1):
        return None
    return None if ops.name_of(node) == "mean" and not results else ByToken(inputs, outputs, by_position)


class TokenMap:
    """Of forward. Tensors that an op relates token by token are of one sequence: an encoder's, or a decoder's."""

    def __init__(self, rules: Rules, attentions: Sequence[Attention], learned: set[fx.Node]) -> None:
        self.tokens: dict[fx.Node, Tokens] = {}
        self.plans: dict[fx.Node, ByToken] = {}
        self._sequences = nx.utils.UnionFind()
        inner = {node for each in attentions for node in each.inner} | {each.output for each in attentions}
        pending: list[tuple[fx.Node, Tokens]] = []
        for each in attentions:
            pending += [(node, Tokens.at(node, 2)) for node in (each.query, each.value, each.output)]
            pending.append((each.key, Tokens.at(each.key, each.key_positions)))
            self._sequences.union(each.query, each.output)
            self._sequences.union(each.key, each.value)
        while pending:
            node, tokens = pending.pop()
            if node in self.tokens or node not in learned:
                continue
            self.tokens[node] = tokens
            maker = (ops.operand(node), ops.literal(node)) if node.target is operator.getitem else (node, 0)
            for op, port in (maker, *((user, node) for user in forward_users(node))):
                if op not in self.plans and op not in inner and (plan := by_token(rules, op, port, tokens)):
                    self.plans[op] = plan
                    related = [(each, own) for each, own in plan.inputs.items() if own.sizes == tokens.sizes]
                    related += [(each, own) for each, index in results_of(op) if (own := plan.outputs[index])]
                    self._sequences.union(op, *(each for each, _ in related if each in learned))
                    pending += related

    def sequence(self, node: fx.Node) -> fx.Node:
        """The same for all its tensors."""
        return self._sequences[node]


def results_of(op: fx.Node) -> list[tuple[fx.Node, int]]:
    if isinstance(facts(op).value, tuple):
        return [(each, ops.literal(each)) for each in op.users]
    return [(op, 0)]
