"""Give every node a sharding to run, from the layouts of its inputs, and decide where partial sums are completed."""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import networkx as nx
from torch import fx

from autopar.cost_models.costs import CostModel
from autopar.ir import ops
from autopar.ir.collectives import Collective
from autopar.ir.facts import Layout, facts, is_tensor, output_types
from autopar.ir.mesh import Axis
from autopar.ir.program import Program
from autopar.ir.split import Split
from autopar.passes.spmd.rules import Rules, Sharding, keeps_partial, needs_total, reads_shape_only


@dataclass(frozen=True)
class Propagation:
    shardings: dict[fx.Node, Sharding]
    """A node without one runs replicated."""
    completed: frozenset[fx.Node]
    """The partial sums that are all-reduced as soon as they exist."""
    converted: Mapping[fx.Node, Layout]
    """Nodes that their readers see in another layout than they are computed in."""


def propagate(
    program: Program,
    axis: Axis,
    rules: Rules,
    costs: CostModel,
    given: Mapping[fx.Node, Sharding],
    may_split: Callable[[fx.Node], bool] = lambda node: True,
    converted: Mapping[fx.Node, Layout] | None = None,
) -> Propagation:
    """Spread the `given` shardings along `axis` down the graph.

    A partial sum may pass through linear ops, and it should where several then merge, as the input gradients of Q, K
    and V do. So a first sweep lets them run as far as they can, and a minimum cut picks the cheapest places to stop.
    """
    first = _Sweep(rules, costs, given, may_split, converted or {})
    completed, carrying = _cheapest_cut(program, axis, first.run(program), costs)
    return Propagation(replace(first, completed=completed, carrying=carrying).run(program), completed, first.converted)


def upstream(rules: Rules, node: fx.Node, split: Split) -> dict[fx.Node, Sharding]:
    """The shardings with which `node` comes out split so, following views and sums back to where they start."""
    found: dict[fx.Node, Sharding] = {}
    pending = [(node, split)]
    while pending:
        node, split = pending.pop()
        if node not in found:
            sharding = rules.sharding(node, 0, split) if is_tensor(node) else None
            found[node] = sharding or Sharding({}, (split,))
            if sharding and (ops.is_view(node) or ops.name_of(node) in ("add", "clone", "_to_copy")):
                pending.extend((each, own) for each, own in sharding.inputs.items() if isinstance(own, Split))
    return found


@dataclass
class _Sweep:
    rules: Rules
    costs: CostModel
    given: Mapping[fx.Node, Sharding]
    may_split: Callable[[fx.Node], bool]
    converted: Mapping[fx.Node, Layout]
    completed: Collection[fx.Node] = ()
    carrying: Mapping[fx.Node, Sharding] | None = None
    """In the second sweep, the ops that work on partial sums."""

    def run(self, program: Program) -> dict[fx.Node, Sharding]:
        self.shardings: dict[fx.Node, Sharding] = {}
        for node in program.nodes:
            if sharding := self.given.get(node) or self._sharding(node):
                self.shardings[node] = sharding
        return self.shardings

    def _layout(self, node: fx.Node) -> Layout:
        if node in self.converted:
            return self.converted[node]
        layout = (
            self.shardings[node].outputs[0] if node in self.shardings and node not in self.completed else "replicated"
        )
        # If one reader needs the total, all of them may as well have it.
        is_total = layout == "partial" and self.carrying is None and any(needs_total(each, node) for each in node.users)
        return "replicated" if is_total else layout

    def _sharding(self, node: fx.Node) -> Sharding | None:
        if node.target is operator.getitem:
            source = self.shardings.get(ops.operand(node))
            return source and Sharding({}, (source.outputs[ops.literal(node)],))
        if self.carrying and node in self.carrying:
            return self.carrying[node]
        layouts = {each: own for each in node.all_input_nodes if (own := self._layout(each)) != "replicated"}
        name = ops.name_of(node)
        splits = {each: own for each, own in layouts.items() if isinstance(own, Split)}
        if not layouts:
            return None
        if name.startswith("new_") or (reads_shape_only(node) and not splits) or (node.target is ops.result and splits):
            return Sharding(layouts, tuple("replicated" for _ in output_types(node)))
        if not self.may_split(node):
            return None
        if not splits:
            terms: Mapping[fx.Node, Layout] = (
                dict.fromkeys(node.all_input_nodes, "partial") if name == "add" else layouts
            )
            return (
                Sharding(terms, ("partial",)) if self.carrying is None and keeps_partial(node, list(layouts)) else None
            )
        options = [sharding for each, own in splits.items() if (sharding := self.rules.sharding(node, each, own))]
        joins_terms = name == "cat" and len(splits) < len(layouts)
        if not options and (name in ops.RESHAPES or joins_terms) and facts(node).phase == "backward":
            # The gradient of something that each rank read a slice of, such as a key head shared by several ranks.
            is_partial = self.carrying is None and keeps_partial(node, list(layouts))
            return Sharding(dict.fromkeys(layouts, "partial"), ("partial",)) if is_partial else None

        def gathered_bytes(sharding: Sharding) -> int:
            return sum(
                self.costs.sizes(facts(each).value.nbytes)
                for each, own in splits.items()
                if sharding.inputs.get(each) != own
            )

        return min(options, key=gathered_bytes, default=None)


def _cheapest_cut(
    program: Program, axis: Axis, shardings: dict[fx.Node, Sharding], costs: CostModel
) -> tuple[frozenset[fx.Node], dict[fx.Node, Sharding]]:
    """The partial sums to complete, and the ops before them that pass partial sums on."""
    partial = [node for node, sharding in shardings.items() if sharding.outputs == ("partial",) and is_tensor(node)]
    passing = {node: shardings[node] for node in partial if set(shardings[node].inputs.values()) == {"partial"}}
    members = set(partial)
    # Edges run backwards, because of the equal cuts networkx returns the one nearest its sink, and we want the first.
    network = nx.DiGraph()
    network.add_nodes_from(("end", "start"))
    for node in partial:
        nbytes = costs.sizes(facts(node).value.nbytes)
        seconds = costs.collective_seconds(Collective("all_reduce", axis, nbytes), program)
        if all(user.target is ops.gradient for user in node.users):
            seconds -= 0.99 * costs.collective_seconds(Collective("all_reduce", axis, 1), program)  # These share one.
        network.add_edge((node, "out"), (node, "in"), capacity=max(1, round(seconds * 1e12)))
        if node not in passing or members.isdisjoint(node.all_input_nodes):
            network.add_edge((node, "in"), "start")
        for user in node.users:
            if user in passing and node in passing[user].inputs:
                network.add_edge((user, "in"), (node, "out"))
            elif user not in shardings or shardings[user].inputs.get(node) != "partial":
                network.add_edge("end", (node, "out"))
    _, (_, before) = nx.minimum_cut(network, "end", "start")
    completed = frozenset(node for node in partial if (node, "in") in before and (node, "out") not in before)
    return completed, {node: sharding for node, sharding in passing.items() if (node, "in") in before}
