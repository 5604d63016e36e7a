"""Run what lies between tensor-parallel regions on a slice of the sequence.

Before:  y = all_reduce(p);      x = norm(r + dropout(y));  q = mm(x, w)
After:   y = reduce_scatter(p);  x = norm(r + dropout(y));  q = mm(all_gather(x), w)

Afterwards only slices are kept for backward, which gathers them again. The gradients of the weights that were applied
to slices are partial sums, completed together at the end of backward.
"""

from dataclasses import replace
from typing import Any

from torch import fx

from autopar.cost_models.compute import is_attention, work
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.ir.split import Split
from autopar.passes.context import Context
from autopar.passes.tensor_parallel.local_graph import LocalGraph
from autopar.passes.tensor_parallel.propagation import propagate, upstream
from autopar.passes.tensor_parallel.rules import Rules, Way
from autopar.passes.tensor_parallel.signatures import is_tensor, shape


def sequence_parallel(program: Program, context: Context) -> Program:
    if context.strategy.sequence_parallel is not True:
        return program
    rules, lengths = Rules(program), _sequence_lengths(program)
    given: dict[fx.Node, Way] = {}
    for start in program.calls(ops.start_all_reduce):
        (done,) = start.users
        if split := _sequence_split(done, rules, lengths, context):
            given[done] = Way({}, (split,))
    context.record("reduce-scatters", f"{len(given)} of {len(program.calls(ops.start_all_reduce))} all-reduces")
    return replace(
        program, graph=_Scattering(program, propagate(program, rules, context.costs, given, _may_split)).build()
    )


def _may_split(node: fx.Node) -> bool:
    """Not inside a tensor-parallel region, and not a product: its operand is gathered anyway for its split siblings."""
    return all(facts(each).tp == "replicated" for each in (node, *node.all_input_nodes)) and work(node).flops == 0


def _sequence_lengths(program: Program) -> set[Any]:
    """A sequence is what attention runs over."""
    queries = [ops.argument(node, "query") for node in program.nodes if is_attention(node)]
    queries += [node for node in program.nodes if ops.name_of(node) in ("_softmax", "_safe_softmax")]
    return {shape(each)[-2] for each in queries if len(shape(each)) > 2}


def _sequence_split(done: fx.Node, rules: Rules, lengths: set[Any], context: Context) -> Split | None:
    """A product's rows are batch and sequence merged, so the sequence is found in a view that follows."""
    view = done
    while len(shape(view)) < 3 and (
        following := [each for each in view.users if ops.is_view(each) and is_tensor(each)]
    ):
        view = following[0]
    sizes = shape(view)
    if len(sizes) < 2 or sizes[-1] == 1 or not any(map(_may_split, done.users)):
        return None
    dim = max(range(len(sizes) - 1), key=lambda each: (sizes[each] in lengths, sizes[each] != 1, each))
    if sizes[dim] == 1:
        return None
    way = upstream(rules, view, Split(dim, 1, sizes[dim])).get(done)
    return way.outputs[0] if way and isinstance(way.outputs[0], Split) else None


class _Scattering(LocalGraph):
    def write(self, node: fx.Node) -> None:
        way = self.layouts.ways.get(node)
        if node.target is not ops.wait or way is None:
            return super().write(node)
        (split,) = way.outputs
        terms = self.form(ops.operand(ops.operand(node)), "replicated")
        self.forms[node][split] = self.communicate(
            ops.start_reduce_scatter, terms, self.known(node, split), tuple(split)
        )
        return None
