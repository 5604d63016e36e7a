"""Put the work of a mixture that needs no exchange, such as its shared experts, between each start and its wait.

The order depends on no size, since ranks with other batches must interleave their collectives alike.
"""

from itertools import groupby

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Builder


def with_exchanges_hidden(graph: fx.Graph) -> fx.Graph:
    modules = (facts(each).module for each in graph.find_nodes(op="call_function", target=ops.route))
    mixtures = {module.rpartition(".")[0] or module for module in modules}

    def mixture(node: fx.Node) -> tuple[str, str | None]:
        known = facts(node)
        inside = (each for each in mixtures if each and f"{known.module}.".startswith(f"{each}."))
        return known.phase, None if node.op == "placeholder" else min(inside, default=None)

    builder = Builder()
    for (_, name), run in groupby(list(graph.nodes), mixture):
        for node in _reordered(list(run)) if name else run:
            builder.copy(node)
    return builder.graph


def _reordered(nodes: list[fx.Node]) -> list[fx.Node]:
    """The program's own ops keep their order, and what they do not need waits for the next exchange."""
    pending, order = dict.fromkeys(nodes), list[fx.Node]()

    def place(node: fx.Node) -> None:
        needed, stack = set(), [node]
        while stack:
            if (each := stack.pop()) in pending and each not in needed:
                needed.add(each)
                stack += each.all_input_nodes
        order.extend(each for each in pending if each in needed)
        for each in needed:
            del pending[each]

    for node in (each for each in nodes if _is_fixed(each)):
        place(node)
        if node.target is ops.start_all_to_all:
            buffer = ops.view_base(ops.operand(node))
            for each in list(pending):
                sources = each.all_input_nodes
                is_ready = not _is_fixed(each) and pending.keys().isdisjoint(sources)
                if is_ready and buffer not in map(ops.view_base, sources) and not _awaits_size(each, pending):
                    place(each)
    return [*order, *pending]


def _is_fixed(node: fx.Node) -> bool:
    return ops.is_abstract(node) or ops.has_effect(node)


def _awaits_size(node: fx.Node, pending: dict[fx.Node, None]) -> bool:
    """A size in an argument is no edge of the graph."""
    sizes: list[object] = []
    fx.node.map_aggregate((node.args, node.kwargs), sizes.append)
    return any(map(ops.depends_on_data, sizes)) and any(map(ops.defined_sizes, pending))
