"""Lay a graph out along `ep`: weights by expert, and the rows between the grouped products by their expert's rank.

The ranks have different batches, so here "replicated" means this rank's own value, as the original graph has it.
"""

import operator
from dataclasses import replace

from torch import fx

from autopar.cost_models.costs import CostModel
from autopar.ir import ops
from autopar.ir.factors import Rule
from autopar.ir.facts import counted, facts, is_tensor, shape
from autopar.ir.program import Program
from autopar.ir.split import Split
from autopar.kernels.experts import GROUPED_PRODUCT
from autopar.passes.spmd.propagation import Propagation, propagate
from autopar.passes.spmd.rules import Port, Rules, Sharding


class ExpertRules(Rules):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._own = {*program.placeholders("tensor").values(), *program.placeholders("tangent").values()}
        """The values that may differ between the ranks."""
        for node in program.nodes:
            if facts(node).draw is not None or not self._own.isdisjoint(node.all_input_nodes):
                self._own.add(node)
        self._own -= {node for node in self._own if ops.is_fill(node) and ops.name_of(node).startswith("new_")}

    def looks_up(self, node: fx.Node) -> bool:
        """Whether it reads a table of the model's, such as the experts' biases, with an index per row."""
        is_by_row = ops.name_of(node) == "index" and [len(shape(each)) for each in ops.literal(node, 1) if each] == [1]
        return is_by_row and len(ops.literal(node, 1)) == 1 and node.args[0] not in self._own

    def _rule(self, node: fx.Node) -> Rule | None:
        if self.looks_up(node):
            return Rule([(ops.literal(node, 1)[0], "r")], [["r", *[None] * (len(shape(node)) - 1)]])
        return super()._rule(node)

    def sharding(self, node: fx.Node, port: Port, split: Split) -> Sharding | None:
        """No op may add up the rows of several batches, or apply one rank's value to another's rows."""
        found = self._table_gradient(node, port, split) or super().sharding(node, port, split)
        if found is None or "partial" in found.outputs:
            return None
        others = (each for each in node.all_input_nodes if not isinstance(found.inputs.get(each), Split))
        is_of_a_batch = not facts(node).feeds and node in self._own
        return found if self._own.isdisjoint(others) and (split.counted is not None or not is_of_a_batch) else None

    def _table_gradient(self, node: fx.Node, port: Port, split: Split) -> Sharding | None:
        """Any rank may add a row's term, since the gradient is summed over all of them."""
        if ops.name_of(node) != "index_put" or port is not node.args[2] or not ops.argument(node, "accumulate"):
            return None
        indices, is_rows = ops.literal(node, 1), split.counted is not None and split.dim == 0
        if is_rows and len(indices) == 1 and ops.is_fill(ops.operand(node)) and _only_reaches_gradients(node):
            return Sharding({indices[0]: split, ops.operand(node, 2): split}, ("replicated",))
        return None


def _only_reaches_gradients(node: fx.Node) -> bool:
    return all(each.target is ops.gradient for each in node.users)


def _by_expert(count: int) -> Split:
    return Split(0, 1, count)


def expert_weights(program: Program, rules: Rules) -> frozenset[int]:
    """The parameters that have a matrix per expert of some grouped product."""
    indices = {node: index for index, node in program.placeholders("parameter").items()}
    operands = (ops.operand(each, 1) for each in program.calls(GROUPED_PRODUCT))
    pending = [(each, _by_expert(shape(each)[0])) for each in operands if len(shape(each)) == 3]
    found = set()
    while pending:
        node, split = pending.pop()
        if node in indices and split == _by_expert(shape(node)[0]) and len(shape(node)) == 3:
            found.add(indices[node])
        elif node.op != "placeholder" and (sharding := rules.sharding(node, 0, split)):
            pending += [(each, own) for each, own in sharding.inputs.items() if isinstance(own, Split)]
    return frozenset(found)


def lay_out(program: Program, rules: ExpertRules, experts: frozenset[int], costs: CostModel) -> Propagation:
    weights, given = program.placeholders("parameter"), dict[fx.Node, Sharding]()
    for index in experts.intersection(weights):
        given[weights[index]] = Sharding({}, (_by_expert(shape(weights[index])[0]),))
    for sink in program.calls(ops.gradient):
        if ops.literal(sink) in experts:
            given[sink] = Sharding({ops.operand(sink): _by_expert(shape(sink.args[0])[0])}, ("replicated",))
    routes: dict[fx.Node, Split] = {}
    products = [node for node in program.nodes if node.target is GROUPED_PRODUCT]
    for product in products:
        left, right, offsets = (ops.operand(product, position) for position in range(3))
        is_by_row, each_expert = len(shape(right)) == 3, _by_expert(shape(offsets)[0])
        count = shape(left)[0 if is_by_row else 1]
        rows = routes.setdefault(offsets, Split(0, 1, count, counted=counted(f"rows_{len(routes)}", count)))
        if is_by_row:
            given[product] = Sharding({left: rows, right: each_expert}, (rows,))
        else:
            given[product] = Sharding({left: rows._replace(dim=1), right: rows}, (each_expert,))
    modules = {facts(each).module for each in products}

    def may_split(node: fx.Node) -> bool:
        is_inside = any(f"{facts(node).module}.".startswith(f"{each}.") for each in modules if each) or "" in modules
        return is_inside and not ops.is_fill(node)

    layouts = propagate(program, "ep", rules, costs, given, may_split)
    return replace(layouts, shardings=_trimmed(program, rules, layouts.shardings))


def _trimmed(program: Program, rules: ExpertRules, shardings: dict[fx.Node, Sharding]) -> dict[fx.Node, Sharding]:
    """Send the fewest bytes: an index in place of what it looks up, and a result before it is widened."""
    for node in reversed(list(program.nodes)):
        wanted = [shardings[user].inputs.get(node) for user in node.users if user in shardings]
        is_leaving = not wanted and node in shardings and node.users
        if node.target in ops.RESULTS:
            shardings.pop(node, None)
        elif is_leaving and ops.name_of(node) == "_to_copy" and getattr(shardings[node].outputs[0], "counted", None):
            if facts(node).value.dtype.itemsize > facts(ops.operand(node)).value.dtype.itemsize:
                del shardings[node]
        elif node not in shardings and is_tensor(node) and node.target is not operator.getitem:
            split = next((each for each in wanted if isinstance(each, Split) and each.counted is not None), None)
            is_cheap = node.op != "placeholder" and (ops.is_view(node) or rules.looks_up(node))
            if split and is_cheap and len(wanted) == len(node.users) and (found := rules.sharding(node, 0, split)):
                shardings[node] = found
    return shardings
