"""The factors of the ops that pick positions by their values: indexing, gathering, sorting, routing to experts."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.factors import ROWS, Rule, aligned, broadcast, dim_of, dims_of, guess, with_factor
from autopar.ir.facts import facts, shape


def gather(node: fx.Node) -> Rule:
    factors = dims_of(node)
    source = with_factor(dims_of(node.args[0]), dim_of(node, node.args[0]), "picked")
    return Rule([(node.args[0], source), (ops.argument(node, "index"), factors)], [factors])


def scatter(node: fx.Node) -> Rule:
    factors, dim = dims_of(node), dim_of(node, node)
    updates = [(each, with_factor(factors, dim, "picked")) for each in node.all_input_nodes if each is not node.args[0]]
    return Rule([(node.args[0], factors), *updates], [factors], [dim])


def masked_scatter(node: fx.Node) -> Rule:
    return Rule([broadcast(each, dims_of(node)) for each in node.args[:2]], [dims_of(node)])


def selection(node: fx.Node) -> Rule:
    """`masked_select` and `nonzero`."""
    factors = list(range(max(len(shape(each)) for each in node.all_input_nodes)))
    inputs = [broadcast(each, factors) for each in node.all_input_nodes]
    return Rule(inputs, [[ROWS, None][: len(shape(node))]], selected=factors)


def sort(node: fx.Node) -> Rule:
    if not routes(node):
        return aligned(node, [ops.argument(node, "dim") % max(1, len(shape(node.args[0])))])
    return Rule([(node.args[0], ["token"])], [[ROWS], [ROWS]], selected=["token"])


def routes(sort: fx.Node) -> bool:
    """Whether it only puts each expert's tokens next to each other, for a grouped product."""

    def is_counted(node: fx.Node) -> bool:
        casts = (each for each in node.users if ops.name_of(each) in ("getitem", "_to_copy"))
        return any(map(counts_groups, node.users)) or any(map(is_counted, casts))

    return ops.name_of(sort) == "sort" and len(shape(sort.args[0])) == 1 and is_counted(sort)


def counts_groups(node: fx.Node) -> bool:
    """Whether it counts the rows of a grouped product's groups, which changes no row's result."""

    def only_delimits(each: fx.Node) -> bool:
        if ops.name_of(each) in ("cumsum", "_to_copy"):
            return all(map(only_delimits, each.users))
        return "grouped_" in ops.name_of(each)

    return ops.name_of(node) in ("histc", "bincount") and all(map(only_delimits, node.users))


def grouped_product(node: fx.Node) -> Rule:
    if len(shape(node)) != 2 or len(shape(node.args[0])) != 2:
        return guess(node)
    return Rule([(node.args[0], ["i", None])], [["i", None]])


def _counts_up(index: fx.Node, size: Any) -> int | None:
    """If `index` is `arange(size)` in some shape, the dimension in which it counts."""
    source = index
    while ops.is_reshape(source) or ops.name_of(source) in ("_to_copy", "clone", "expand"):
        if ops.name_of(source) == "expand" and source is not index:
            return None
        source = ops.operand(source)
    if ops.name_of(source) != "arange" or shape(source) != (size,) or source.args[:-1] not in ((), (0,), (0, size)):
        return None
    unexpanded = shape(index.args[0] if ops.name_of(index) == "expand" else index)
    dims = [dim for dim, each in enumerate(unexpanded) if each != 1]
    return dims[0] - len(unexpanded) if len(dims) == 1 else None


def _row_numbers(index: fx.Node) -> tuple[fx.Node, int] | None:
    """If `index` lists positions that `nonzero` or a router's sort found: in which tensor and dimension."""
    if index.target is operator.getitem and ops.literal(index) == 1 and routes(ops.operand(index)):
        return ops.operand(ops.operand(index)), 0
    column = 0
    if ops.name_of(index) == "select":
        index, column = ops.operand(index), ops.literal(index, 2)
    elif index.target is operator.getitem and ops.name_of(ops.operand(index)) == "unbind":
        index, column = ops.operand(ops.operand(index)), ops.literal(index)
    while ops.is_reshape(index) or ops.name_of(index) == "t":
        index = ops.operand(index)
    return (ops.operand(index), column) if ops.name_of(index) == "nonzero" else None


def _indexing(source: fx.Node, indices: Sequence[Any], picked: Any) -> tuple[list[Any], Rule]:
    """For `source[indices]`: the factors of `source`, and a rule over the indices whose output is what they pick."""
    factors, selected = dims_of(source), []
    inputs: list[Any] = []
    widths = [len(shape(each)) if each and facts(each).value.dtype is torch.bool else 1 for each in indices]
    starts = [sum(widths[:position]) for position in range(len(indices))]
    given = [(each, start, width) for each, start, width in zip(indices, starts, widths, strict=True) if each]
    used = [dim for _, start, width in given for dim in range(start, start + width)]
    count = max(1 if facts(each).value.dtype is torch.bool else len(shape(each)) for each, _, _ in given)
    common: list[Any] = [("index", dim) for dim in range(count)]
    for index, start, width in given:
        origin = _row_numbers(index)
        is_repeated = ops.name_of(index) == "floor_divide" and _row_numbers(ops.operand(index))
        if facts(index).value.dtype is torch.bool:
            inputs.append((index, factors[start : start + width]))
            selected += factors[start : start + width]
        elif origin or is_repeated:
            selected.append(start)
            inputs.append((index, [ROWS]))
            if origin:
                inputs.append(
                    (origin[0], with_factor([("found", dim) for dim in dims_of(origin[0])], origin[1], start))
                )
                selected += [("found", dim) for dim in dims_of(origin[0])]
        elif (dim := _counts_up(index, shape(source)[start])) is not None:
            factors[start] = common[dim]
        else:
            factors[start] = "picked"
            inputs.append(broadcast(index, common))
    if selected and common:
        renamed = {common[-1]: ROWS}
        inputs = [(each, [renamed.get(factor, factor) for factor in own]) for each, own in inputs]
        common[-1] = ROWS
    rest = [dim for dim in dims_of(source) if dim not in used]
    place = used[0] if used == list(range(used[0], used[-1] + 1)) else 0
    result = [*rest[:place], *common, *rest[place:]]
    return factors, Rule([*inputs, broadcast(picked, result)], [result], selected=selected)


def _indices(node: fx.Node) -> list[Any]:
    if ops.name_of(node) in ("index", "_unsafe_index", "index_put"):
        return ops.literal(node, 1)
    return [*[None] * dim_of(node, node.args[0]), ops.argument(node, "index")]


def indexed(node: fx.Node) -> Rule:
    factors, rule = _indexing(ops.operand(node), _indices(node), None)
    if len(rule.outputs[0] or ()) != len(shape(node)):
        return guess(node)
    return Rule([(node.args[0], factors), *rule.inputs], rule.outputs, selected=rule.selected)


def index_put(node: fx.Node) -> Rule:
    values = ops.argument(node, "values") or ops.argument(node, "source")
    factors, rule = _indexing(ops.operand(node), _indices(node), values)
    # What is filled and then overwritten, as `empty_like(rows)` is, has no order of its own.
    target = [] if ops.is_fill(ops.operand(node)) else [(node.args[0], factors)]
    return Rule([*target, *rule.inputs], [factors], ["picked"], rule.selected)


def split_grouped_product(node: fx.Node) -> Rule:
    """One matrix per expert; the rows are grouped by offsets, so they stay whole."""
    left, right = node.args[:2]
    experts = [None] * (len(shape(right)) - 2)
    if len(shape(node)) == 3 and not experts:
        return Rule([(left, ["i", None]), (right, [None, "j"])], [[None, "i", "j"]])
    if len(shape(node)) == 2 and len(shape(left)) == 2:
        return Rule([(left, [None, "k"]), (right, [None, "k", "j"])], [[None, "j"]], summed="k")
    return Rule([], [])


def split_index_select(node: fx.Node) -> Rule:
    factors = with_factor(dims_of(node), dim_of(node, node), None)
    return Rule([(each, factors) for each in (node.args[0], ops.argument(node, "source"))], [factors])


def split_index(node: fx.Node) -> Rule:
    """Only the dimensions after the last index tensor are sure to keep their place, counted from the end."""
    indices = ops.literal(node, 1)
    used = sum(len(shape(each)) if each and facts(each).value.dtype is torch.bool else 1 for each in indices)
    rest = list(range(len(shape(node.args[0])) - used))

    def factors(of: Any) -> list[Any]:
        return [None] * (len(shape(of)) - len(rest)) + rest

    values = [broadcast(each, [None] * len(shape(each)) + rest) for each in node.args[2:3]]
    return Rule([(node.args[0], factors(node.args[0])), *values], [factors(node)])
