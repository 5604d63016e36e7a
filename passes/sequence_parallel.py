"""Run what lies between tensor-parallel regions on a slice of the sequence.

Before:  y = all_reduce(p);      x = norm(r + dropout(y));  q = mm(x, w)
After:   y = reduce_scatter(p);  x = norm(r + dropout(y));  q = mm(all_gather(x), w)

Afterwards only slices are kept for backward, which gathers them again. The gradients of the weights that were applied
to slices are partial sums, completed together at the end of backward.
"""

from collections import deque
from dataclasses import replace
from typing import Any

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import TensorType, facts, is_tensor, output_types, shape
from autopar.ir.op_table import is_attention, is_heavy
from autopar.ir.program import Program
from autopar.ir.split import Split
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.passes.spmd.gradient_sums import gradient_sums
from autopar.passes.spmd.local_graph import LocalGraph
from autopar.passes.spmd.propagation import Propagation, propagate, upstream
from autopar.passes.spmd.rules import Rules, Sharding, reads_shape_only


@compiler_pass(
    after="context_parallel", needs=("splits",), reports={"sequence_parallel": "sequence parallelism"}, is_local=True
)
def sequence_parallel(program: Program, context: Context) -> Program:
    if context.strategy.sequence_parallel is not True:
        return program
    rules, lengths = Rules(program), _sequence_lengths(program)
    given: dict[fx.Node, Sharding] = {}
    of_gradients = gradient_sums(program.graph)
    for start in program.calls(ops.start_all_reduce):
        (done,) = start.users
        if (
            ops.axis_of(start) == "tp"
            and start not in of_gradients
            and (split := _sequence_split(done, rules, lengths))
        ):
            given[done] = Sharding({}, (split,))
    context.record("reduce-scatters", f"{len(given)} of {len(program.calls(ops.start_all_reduce))} all-reduces")
    layouts = propagate(program, "tp", rules, context.costs, given, _may_split)
    if program.trains and (entries := _entries(program, layouts)):
        layouts = propagate(program, "tp", rules, context.costs, given, _may_split, entries)
    return replace(program, graph=_Scattering(program, layouts, "tp").build())


def _entries(program: Program, layouts: Propagation) -> dict[fx.Node, Split]:
    """Whole activations that a residual connection slices. Their other readers should keep only the slice too."""
    return {
        source: split
        for node in program.phase("forward")
        if node in layouts.shardings and is_tensor(node)
        for source, split in layouts.shardings[node].inputs.items()
        if isinstance(split, Split)
        and source not in layouts.shardings
        and facts(source).layout("dp") == "split"
        and facts(source).value == facts(node).value
        and len(source.users) > 1
    }


def _may_split(node: fx.Node) -> bool:
    """Not inside a tensor-parallel region, and not a product: its operand is gathered anyway for its split siblings."""
    return all(facts(each).layout("tp") == "replicated" for each in (node, *node.all_input_nodes)) and not is_heavy(
        node
    )


def _sequence_lengths(program: Program) -> set[Any]:
    """A sequence is what attention runs over."""
    queries = [ops.argument(node, "query") for node in program.nodes if is_attention(node)]
    queries += [node for node in program.nodes if ops.name_of(node) in ("_softmax", "_safe_softmax")]
    return {shape(each)[-2] for each in queries if len(shape(each)) > 2}


def _sequence_split(done: fx.Node, rules: Rules, lengths: set[Any]) -> Split | None:
    """A product's rows are batch and sequence merged, so the sequence is found in a view that follows."""
    if len(shape(done)) < 2:
        return None
    rows, view = _unmerged(done)
    sizes = shape(view)
    dim = max(range(len(sizes) - 1), key=lambda each: (sizes[each] in lengths, sizes[each] != 1, each))
    if sizes[dim] == 1 or sizes[-1] == 1:
        return None
    (split,) = upstream(rules, view, Split(dim, 1, sizes[dim])).get(rows, Sharding({}, ("replicated",))).outputs
    readers = (each for each in done.users if _may_split(each) and not reads_shape_only(each))
    return split if isinstance(split, Split) and any(rules.sharding(each, done, split) for each in readers) else None


def _unmerged(done: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The nearest view with more dimensions, and the tensor that it is of: `done`, or one computed from it by rows."""
    pending, seen = deque([done] if len(shape(done)) == 2 else []), set()
    while pending:
        rows = pending.popleft()
        for user in filter(_may_split, rows.users):
            if ops.is_reshape(user) and len(shape(user)) > 2:
                return rows, user
            first = output_types(user)[0]
            if user not in seen and isinstance(first, TensorType) and first.shape == shape(done):
                seen.add(user)
                if ops.name_of(user) != "t" and facts(user).phase == facts(done).phase:
                    pending.append(user)
    return done, done


class _Scattering(LocalGraph):
    def write(self, node: fx.Node) -> None:
        sharding = self.layouts.shardings.get(node)
        if node.target is not ops.wait or sharding is None:
            return super().write(node)
        (split,) = sharding.outputs
        terms = self.form(ops.operand(ops.operand(node)), "replicated")
        self.forms[node][split] = self.communicate(
            ops.start_reduce_scatter, terms, self.known(node, split), tuple(split)
        )
        return None
