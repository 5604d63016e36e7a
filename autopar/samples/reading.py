"""Read from a forward whether its samples interact, and how its loss adds them up.

A loss can be computed in pieces if it is affine in its *terms*, the sums and means over the samples, with
coefficients that no sample's weights-dependent value enters. The coefficients may depend on *totals*: values of the
whole batch that need the inputs alone, such as `mask.sum()`.
"""

import operator
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import sympy
import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts, is_tensor, shape
from autopar.ir.index_factors import counts_groups
from autopar.ir.program import Program
from autopar.samples.axes import Axes, Axis, Relation, Wiring
from autopar.samples.backward import obstacles_in_backward
from autopar.samples.values import selecting_mask, size_definitions

Kind: TypeAlias = Literal["shared", "sample", "total", "sum", "mixed"]
"""A value is the same for any batch, has a part per sample, is a total, is affine in terms, or is none of these."""

_PRODUCTS = ("mm", "bmm", "mv", "dot")
_LINEAR = ops.RESHAPES | {
    "getitem",
    "alias",
    "clone",
    "_to_copy",
    "neg",
    "sum",
    "mean",
    "select",
    "expand",
    "t",
    "slice",
}
_LINEAR |= {"nan_to_num"}  # It guards against a batch without labels, and changes no other.
_ADDITIONS = ("add", "sub", "rsub", "stack", "cat", "where", "masked_fill")


@dataclass(frozen=True)
class Obstacle:
    node: fx.Node
    what: str
    """Completes a sentence whose subject is the op."""

    def __str__(self) -> str:
        known, name = facts(self.node), ops.name_of(self.node)
        if self.node.op == "placeholder":
            return f"{self.node.name} {self.what}"
        name = "copy_" if self.node.target is ops.write_back else name
        module, line = f" in {known.module}" if known.module else "", f" ({known.source})" if known.source else ""
        return f"{name}{module}{line} {self.what}"


@dataclass
class Reading:
    conflicts: list[Obstacle] = field(default_factory=list)
    """Why the pieces would make no sense."""
    interactions: list[Obstacle] = field(default_factory=list)
    """What each piece would compute on its own samples only."""
    terms: dict[fx.Node, set[frozenset[fx.Node]]] = field(default_factory=dict)
    """The loss's, each with its ways there. A way is the products and quotients on it."""
    totals: list[fx.Node] = field(default_factory=list)
    """Those that the rest of the forward reads."""
    has_addend: bool = False
    """Whether the loss has a part that is no multiple of a term, such as a weight penalty."""
    has_learned_scale: bool = False
    """Whether a term is multiplied by something that has a gradient of its own."""
    size_free: list[fx.Node] = field(default_factory=list)
    """The ops whose numbers must be the same for a piece as for the batch."""
    even_masks: list[tuple[fx.Node, Axis]] = field(default_factory=list)
    """Masks that must be true equally often in each sample, since `masked_scatter` deals out samples by them."""
    reaches_results: bool = False

    @property
    def scalings(self) -> set[fx.Node]:
        return {node for ways in self.terms.values() for way in ways for node in way}


class Forward:
    """The ops that `results` need, and those that update the model's state."""

    def __init__(
        self, program: Program, results: Collection[int], stored: Collection[int], sizes: dict[sympy.Symbol, int]
    ) -> None:
        """`stored` are the results that the model keeps in its attributes."""
        self._definitions = {symbol: node for symbol, (node, _) in size_definitions(program).items()}
        sinks: dict[int, Any] = {ops.literal(each): each.args[0] for each in program.calls(ops.result)}
        self.results = [node for index in results if isinstance(node := sinks[index], fx.Node)]
        writes = [each for each in program.calls(ops.write_back) if facts(each).phase == "forward"]
        kept = (sinks[index] for index in stored)
        self.updates = writes + [each for each in kept if is_tensor(each) and self._is_running_value(each)]
        needed = self.ancestors([*self.results, *self.updates])
        self.nodes = [node for node in program.phase("forward") if node in needed]
        self.wiring, self.in_backward = Wiring(self.nodes, sizes), list(obstacles_in_backward(program))
        changing = {ops.operand(each) for each in writes if facts(ops.operand(each)).layout("dp") != "split"}
        self.known: set[fx.Node] = set()
        """The nodes that can be computed ahead of the graph."""
        for node in self.nodes:
            origin = facts(node).origin
            if origin and (origin.kind != "tensor" or node in changing):
                continue
            needs = [*self.sources(node), *self._size_sources((node.args, node.kwargs))]
            if ops.name_of(node).endswith("_like"):
                needs += self._size_sources(shape(node))
            if not ops.is_random(node) and self.known.issuperset(needs):
                self.known.add(node)

    def sources(self, node: fx.Node) -> list[fx.Node]:
        """The nodes whose values it reads, as tensors or through `item()`."""
        tensors = [] if ops.is_fill(node) else node.all_input_nodes
        return tensors + [each for each in self._definers((node.args, node.kwargs)) if not is_tensor(each)]

    def is_size_known(self, size: Any) -> bool:
        return self.known.issuperset(self._size_sources(size))

    def _definers(self, value: Any) -> list[fx.Node]:
        if not self._definitions:
            return []
        leaves: list[Any] = []
        fx.node.map_aggregate(value, leaves.append)
        symbols = (symbol for each in leaves if isinstance(each, sympy.Basic) for symbol in each.free_symbols)
        return [self._definitions[each] for each in symbols if each in self._definitions]

    def _size_sources(self, value: Any) -> list[fx.Node]:
        return [selecting_mask(each) or each for each in self._definers(value)]

    def ancestors(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        found, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [*node.all_input_nodes, *self._definers((node.args, node.kwargs))]
        return found

    def _is_running_value(self, stored: fx.Node) -> bool:
        """Whether it looks like the next value of a tensor of the model's, and not like something kept for a log."""
        state = (
            each for each in self.ancestors([stored]) if (origin := facts(each).origin) and origin.kind == "tensor"
        )
        return any(facts(each).layout("dp") != "split" and shape(each) == shape(stored) for each in state)


def read(forward: Forward, axes: Axes, has_totals: bool) -> Reading:
    """`has_totals` says whether the pieces will be given the batch's totals, or compute their own."""
    return _Reader(forward, axes, has_totals).read()


def is_mean(term: fx.Node) -> bool:
    return ops.name_of(term) == "mean" or ops.argument(term, "reduction") == ops.MEAN


def counts_labels(term: fx.Node) -> bool:
    """Whether it divides by the number or the weight of its labels. Labels that `argmax` made are never ignored."""
    if ops.name_of(term) not in ops.NLL_LOSSES or not is_mean(term):
        return False
    labels = ops.operand(term, 1)
    while ops.is_reshape(labels) or labels.target is operator.getitem:
        labels = ops.operand(labels)
    ignored = ops.argument(term, "ignore_index")
    are_predicted = ops.name_of(labels) in ("argmax", "argmin", "max", "min")
    return not (are_predicted and isinstance(ignored, int) and ignored < 0 and ops.argument(term, "weight") is None)


def averaged_size(term: fx.Node) -> Any:
    """A number that is proportional to what a mean divides by, unless that counts labels."""
    return facts(ops.operand(term)).value.numel


class _Reader:
    def __init__(self, forward: Forward, axes: Axes, has_totals: bool) -> None:
        self.forward, self.axes, self.has_totals, self.reading = forward, axes, has_totals, Reading()
        self.kinds: dict[fx.Node, Kind] = {}
        self.terms: dict[fx.Node, dict[fx.Node, set[frozenset[fx.Node]]]] = {}
        self.with_addend: set[fx.Node] = set()
        self.paired: set[fx.Node] = set()
        """What follows from a table of all samples against all, where their dimension means nothing any more."""

    def read(self) -> Reading:
        forward, reading = self.forward, self.reading
        for node in forward.nodes:
            self.kinds[node] = self._kind(node)
        for node in forward.updates:
            if not self.axes.of(ops.operand(node) if node.target is ops.write_back else node):
                reading.interactions.append(Obstacle(node, "updates the model's state in each forward"))
        for node in forward.results:
            if self.kinds[node] in ("sum", "total") and is_tensor(node) and shape(node):
                self._interacts(node, "hands out a sum over the samples")
        reading.interactions += [Obstacle(*each) for each in forward.in_backward]
        # What a loss across samples reads stays the piece's own.
        pieces_own = forward.ancestors(node for node, kind in self.kinds.items() if kind == "mixed")
        loss = forward.results[0] if forward.results else None
        found = self.terms.get(loss, {}) if loss else {}
        reading.terms = {term: ways for term, ways in found.items() if term not in pieces_own}
        reading.has_addend = loss in self.with_addend or len(reading.terms) < len(found)
        readers = (node for node, kind in self.kinds.items() if kind != "total")
        totals = (each for node in readers for each in forward.sources(node) if self.kinds[each] == "total")
        reading.totals = [each for each in dict.fromkeys(totals) if each not in pieces_own and is_tensor(each)]
        reading.size_free = [
            node
            for node, kind in self.kinds.items()
            if kind in ("shared", "sample") or (node in self.with_addend and node not in pieces_own)
        ]
        reading.reaches_results = any(self.kinds[each] != "shared" for each in forward.results)
        return reading

    def _conflicts(self, node: fx.Node, what: str) -> Kind:
        self.reading.conflicts.append(Obstacle(node, what))
        self.paired.add(node)
        return "mixed"

    def _interacts(self, node: fx.Node, what: str = "works across the samples") -> Kind:
        self.reading.interactions.append(Obstacle(node, what))
        return "mixed"

    def _kind(self, node: fx.Node) -> Kind:
        if node.op == "placeholder":
            if self.axes.of(node) and facts(node).layout("dp") != "split":
                self._conflicts(node, "would have to be cut too, but is no tensor of the batch")
                self.paired.remove(node)
            return "sample" if self.axes.of(node) else "shared"
        sources = self.forward.sources(node)
        if not self.paired.isdisjoint(sources):
            self.paired.add(node)
            return "mixed"
        if node.target is ops.write_back or counts_groups(node):
            return "shared"
        if node.target is operator.getitem:
            if self.kinds[sources[0]] == "sum":
                self._inherit(node, sources, None)
            if self.kinds[sources[0]] == "sample" and not self.axes.of(node):
                return self._interacts(sources[0])
            return self.kinds[sources[0]]
        if ops.name_of(node) == "masked_scatter" and self.axes.of(node):
            return self._deals_out(node)
        relation = self.axes.relation(node)
        is_fill = ops.is_fill(node)
        strays = not is_fill and self.axes.strays_into(node) and not self._overwrites_fill(node)
        if relation == "conflict" or strays or self._picks_given_rows(node, relation):
            return self._conflicts(node, "does not treat the positions along that dimension alike")
        if relation == "pairs":
            self.paired.add(node)
            return self._interacts(node, "compares the samples with each other")
        if relation == "none":
            return self._without_samples(node, sources)
        if self.forward.wiring.rules[node].is_guess:
            what = "may work across the samples" if sources else "gives each sample a value by its place in the batch"
            self._interacts(node, what)
            return "sample" if relation == "across" else "mixed"
        if relation == "reduces":
            return self._reduction(node, sources)
        if relation == "across":
            self._interacts(node)
        else:
            self._check_operands(node, sources)
        return "sample"

    def _deals_out(self, node: fx.Node) -> Kind:
        """Such as the features of each sample's image, to the places that its tokens keep for them."""
        mask, source = ops.operand(node, 1), ops.operand(node, 2)
        places, values = self.axes.of(mask), self.axes.of(source)
        if not (places and values and places.dim == values.dim == 0 and places.run and mask in self.forward.known):
            return self._conflicts(node, "hands the samples rows that are not cut with them")
        self.reading.even_masks.append((mask, places))
        return "sample"

    def _overwrites_fill(self, node: fx.Node) -> bool:
        listed = [each for each, _ in self.forward.wiring.rules[node].inputs]
        strays = (each for each in node.all_input_nodes if self.axes.of(each) and each not in listed)
        return all(ops.is_fill(each) for each in strays)

    def _picks_given_rows(self, node: fx.Node, relation: Relation) -> bool:
        """Row numbers that came with the batch, such as a graph's edges, do not hold for a piece."""
        if relation in ("none", "apart") or not ops.name_of(node).startswith(("index", "gather", "scatter")):
            return False
        indices = [each for each in node.all_input_nodes[1:] if facts(each).value.dtype is torch.int64]
        rows = node.args[0] if relation == "reduces" else node
        are_given = any(each in self.forward.known and facts(each).layout("dp") == "split" for each in indices)
        return are_given and self.axes.of(rows) is not None  # type: ignore[arg-type]

    def _check_operands(self, node: fx.Node, sources: list[fx.Node]) -> None:
        """A sample's value may be scaled by a total, and take nothing else from the other samples."""
        is_scaled = self.has_totals and ops.name_of(node) in ("mul", "div")
        for each in sources:
            if self.kinds[each] == "sum" or (self.kinds[each] == "total" and not (is_scaled and is_tensor(each))):
                self._interacts(next(self._reductions(each), each))
                self.kinds[each] = "mixed"

    def _reductions(self, node: fx.Node) -> Iterator[fx.Node]:
        """The ops over the samples that a total or a sum comes from."""
        inner = [each for each in self.forward.sources(node) if self.kinds[each] in ("sum", "total")]
        for each in inner:
            yield from self._reductions(each)
        if not inner:
            yield node

    def _reduction(self, node: fx.Node, sources: list[fx.Node]) -> Kind:
        self._check_operands(node, sources)
        if node in self.forward.known:
            return "total"
        name = ops.name_of(node)
        is_loss = ops.argument(node, "reduction") in (ops.MEAN, ops.SUM)
        if not (is_loss or name in ("sum", "nansum", "mean", *_PRODUCTS)):
            return self._interacts(node)
        if name in ops.NLL_LOSSES and self.axes.of(ops.operand(node, 1)) is None:
            return self._interacts(node)
        if counts_labels(node):
            is_known = self.forward.known.issuperset(node.all_input_nodes[1:])
        else:
            is_known = not is_mean(node) or self.forward.is_size_known(averaged_size(node))
        if not is_known:
            return self._interacts(node, "divides by a count that depends on the weights or on chance")
        self.terms[node] = {node: {frozenset()}}
        return "sum"

    def _without_samples(self, node: fx.Node, sources: list[fx.Node]) -> Kind:
        kinds = {self.kinds[each] for each in sources}
        sums = [each for each in sources if self.kinds[each] == "sum"]
        if not sums:
            if "mixed" in kinds:
                return "mixed"
            return "total" if "total" in kinds and node in self.forward.known else "shared"
        name = ops.name_of(node)
        if name in _LINEAR and (not is_tensor(node) or facts(node).value.dtype.is_floating_point):
            self._inherit(node, sums, None)
        elif name in _ADDITIONS:
            self._inherit(node, sums, None)
            operands = ops.literal(node, 0) if name in ("stack", "cat") else node.args
            if any(each not in sums for each in operands):
                self.with_addend.add(node)
        elif self._is_scaling(node, sums) and "mixed" not in kinds:
            if not self.forward.is_size_known(node.args):
                return self._interacts(node, "divides by a count that depends on the weights or on chance")
            self._inherit(node, sums, node)
            self.reading.has_learned_scale |= not self.forward.known.issuperset(set(sources) - set(sums))
        else:
            return self._interacts(
                node, f"is not linear in the {ops.name_of(next(self._reductions(sums[-1])))} over the samples"
            )
        return "sum"

    def _is_scaling(self, node: fx.Node, sums: list[fx.Node]) -> bool:
        positions = [position for position, each in enumerate(node.args) if each in sums]
        if ops.name_of(node) == "div":
            return positions == [0] and ops.argument(node, "rounding_mode") is None
        return ops.name_of(node) in ("mul", *_PRODUCTS) and len(positions) == 1

    def _inherit(self, node: fx.Node, sums: list[fx.Node], factor: fx.Node | None) -> None:
        terms = self.terms[node] = {}
        for source in sums:
            for term, ways in self.terms[source].items():
                terms.setdefault(term, set()).update(way | {factor} if factor else way for way in ways)
        if not self.with_addend.isdisjoint(sums):
            self.with_addend.add(node)
