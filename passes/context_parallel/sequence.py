"""Lay a graph out along `cp`: from attention back to the embeddings, and from there through forward and backward."""

import operator
from collections.abc import Iterator

from torch import fx

from autopar.cost_models.costs import CostModel
from autopar.errors import StrategyError
from autopar.ir import ops
from autopar.ir.facts import Layout, facts, is_tensor, output_types, shape
from autopar.ir.op_table import is_attention
from autopar.ir.program import Program
from autopar.ir.split import Split
from autopar.passes.attention.blocks import is_square
from autopar.passes.attention.finding import Attention, bias_of, find_attentions, is_backward, learned_nodes
from autopar.passes.context_parallel.methods import splits_by_query
from autopar.passes.context_parallel.mixtures import local_mixtures
from autopar.passes.spmd.propagation import Propagation, propagate
from autopar.passes.spmd.rules import Rules, Sharding, regrouped
from autopar.passes.spmd.token_rules import TokenRules


def by_position(sizes: tuple[int, ...], dim: int) -> Split:
    return Split(dim, 1, sizes[dim], is_mirrored=True)


def lay_out(program: Program, by_heads: bool, costs: CostModel) -> Propagation:
    rules, attentions, ranks = TokenRules(program), list(find_attentions(program)), program.mesh.size("cp")
    if not attentions:
        raise StrategyError(
            f"cp={ranks} splits the sequence that attention runs over, and found no attention in this model. It knows "
            "scaled_dot_product_attention, and a softmax between two products of (batch, heads, length, size) tensors. "
            "A recurrence cannot be split. Use cp=1."
        )
    given = _upstream(program, rules, attentions)
    converted: dict[fx.Node, Layout] = {}
    for node in filter(is_attention, program.nodes):
        if sharding := _by_heads(rules, node, ranks) if by_heads else _by_query(node):
            given[node] = sharding
            for each in node.users:
                if ops.literal(each) < (3 if is_backward(node) else 1):
                    converted[each] = by_position(shape(each), 2)
    for attention in attentions:
        if not attention.fused:
            converted |= _unfused(attention)
    for sink in program.calls(ops.gradient):
        given[sink] = Sharding({ops.operand(sink): "partial"}, ("replicated",))
    layouts = propagate(program, "cp", rules, costs, given, converted=converted)
    _refuse_recurrences(program, layouts)
    given |= local_mixtures(program, rules, layouts.shardings)
    return propagate(program, "cp", rules, costs, given, converted=converted | _tangents(program, layouts))


def _tangents(program: Program, layouts: Propagation) -> dict[fx.Node, Layout]:
    """They come whole, and are split like their results."""
    found: dict[fx.Node, Layout] = {}
    tangents = program.placeholders("tangent")
    for result in (each for op in ops.RESULTS for each in program.calls(op)):
        value, tangent = ops.operand(result), tangents.get(ops.literal(result))
        split = layouts.shardings[value].outputs[0] if value in layouts.shardings else None
        if tangent and isinstance(split, Split):
            is_lazy = result.target is ops.lazy_result
            if own := regrouped(split, (shape(value)[0], shape(tangent)[-1]), shape(tangent)) if is_lazy else split:
                found[tangent] = own
    return found


def _upstream(program: Program, rules: Rules, attentions: list[Attention]) -> dict[fx.Node, Sharding]:
    """The ops that lead up to attention position by position. Those of the inputs alone stay whole, but for masks."""
    learned, given = learned_nodes(program), dict[fx.Node, Sharding]()
    inner = {node for each in attentions for node in (*each.inner, each.output)}
    pending = []
    for each in attentions:
        ends = ((each.query, 2), (each.key, each.key_positions), (each.value, 2))
        pending += [(node, by_position(shape(node), dim)) for node, dim in ends]
        biases = (bias for bias in each.biases if not each.fused and is_square(bias) and bias not in inner)
        pending += [(bias, by_position(shape(bias), len(shape(bias)) - 2)) for bias in biases]
    while pending:
        node, split = pending.pop()
        op, port = (ops.operand(node), ops.literal(node)) if node.target is operator.getitem else (node, 0)
        is_large = node in learned or (is_square(node) and facts(node).value.dtype.is_floating_point)
        is_new = op not in given and op not in inner and op.op != "placeholder"
        if is_new and is_large and split.units != 1 and (sharding := rules.sharding(op, port, split)):
            given[op] = sharding
            pending += [(each, own) for each, own in sharding.inputs.items() if isinstance(own, Split)]
    return given


def _by_heads(rules: Rules, fused: fx.Node, ranks: int) -> Sharding | None:
    key = ops.argument(fused, "key")
    return None if shape(key)[1] % ranks else rules.sharding(fused, key, Split(1, 1, ranks))


def _by_query(fused: fx.Node) -> Sharding | None:
    """Keys and values are whole, so a rank has one term of their gradients."""
    if not splits_by_query(fused):
        return None
    rows = by_position(shape(ops.argument(fused, "query")), 2)
    tensors = [ops.operand(fused), *(ops.argument(fused, name) for name in ("query", "out", "logsumexp"))]
    inputs: dict[fx.Node, Layout] = dict.fromkeys(filter(None, tensors), rows)
    if (bias := bias_of(fused)) and shape(bias)[-2] != 1:
        inputs[bias] = rows._replace(dim=len(shape(bias)) - 2)
    layouts: list[Layout] = [rows, "partial", "partial", rows] if is_backward(fused) else [rows, rows]
    results = output_types(fused)
    layouts += ["replicated"] * len(results)
    return Sharding(
        inputs, tuple(each if value else "replicated" for each, value in zip(layouts, results, strict=False))
    )


def _unfused(attention: Attention) -> dict[fx.Node, Layout]:
    """Its products see whole keys and values, and their gradients are scattered again."""
    converted: dict[fx.Node, Layout] = dict.fromkeys((attention.key, attention.value), "replicated")
    for product in (each for each in attention.inner if ops.name_of(each) in ("bmm", "baddbmm")):
        left, right = ops.operand(product, -2), ops.operand(product, -1)
        dim = 2 if attention.query in left.all_input_nodes else 1
        for gradient in _readers(left):
            if facts(gradient).feeds and ops.name_of(gradient) == "bmm" and shape(gradient) == shape(right):
                converted[gradient] = by_position(shape(gradient), dim)
    return converted


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if ops.is_view(user) else [user]


def _refuse_recurrences(program: Program, layouts: Propagation) -> None:
    for node in program.phase("forward"):
        split = layouts.shardings[node].outputs[0] if node in layouts.shardings and is_tensor(node) else None
        if isinstance(split, Split):
            stopped = [each for each in node.users if each not in layouts.shardings and facts(each).phase == "forward"]
            steps = [each for each in stopped if ops.name_of(each) == "select"]
            loops = [each for each in stopped if ops.name_of(each) == "unbind" or "rnn" in ops.name_of(each)]
            for each in loops or steps[2:]:
                raise StrategyError(
                    f"cp={program.mesh.size('cp')} cannot split the sequence: {facts(each).module or 'the model'} "
                    f"({facts(each).source}) goes through it position by position. Use cp=1."
                )
