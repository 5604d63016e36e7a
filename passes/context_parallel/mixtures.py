"""Let each rank route its own positions to the experts.

Sorting mixes all tokens, but a mixture sorts only to group them, and puts each result back in its place. So it runs as
it is on fewer tokens. Inside it, a split says how many rows a rank has and not which.
"""

from typing import Any

import sympy
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Layout, TensorType, facts, is_tensor, output_types, shape
from autopar.ir.index_factors import counts_groups, routes
from autopar.ir.program import Program
from autopar.ir.split import Split, quotient
from autopar.kernels.experts import GROUPED_PRODUCT
from autopar.passes.spmd.rules import Rules, Sharding

_INDEXING = {"index", "index_select", "index_copy", "index_put"}


def local_mixtures(program: Program, rules: Rules, before: dict[fx.Node, Sharding]) -> dict[fx.Node, Sharding]:
    """The shardings of the mixtures whose tokens are split in `before`, and that are known to treat them one by one."""
    given: dict[fx.Node, Sharding] = {}
    for module in {facts(each).module for each in program.calls(GROUPED_PRODUCT)} - {""}:
        inside = (each for each in program.nodes if f"{facts(each).module}.".startswith(f"{module}."))
        nodes = dict.fromkeys(each for each in inside if each.op != "placeholder" and each.target is not ops.gradient)
        sources = (source for node in nodes for source in node.all_input_nodes if source not in nodes)
        splits = (before[each].outputs[0] for each in sources if each in before and len(shape(each)) == 2)
        tokens = next((each for each in splits if isinstance(each, Split) and each.dim == 0), None)
        if tokens and isinstance(tokens.units, sympy.Basic):
            given |= _shardings(nodes, rules, tokens) or {}
    return given


def _shardings(nodes: dict[fx.Node, None], rules: Rules, tokens: Split) -> dict[fx.Node, Sharding] | None:
    count, found = tokens.outer * tokens.units, dict[fx.Node, Sharding]()

    def layout(value: Any) -> Layout:
        sizes = value.shape if isinstance(value, TensorType) else ()
        dims = [dim for dim, size in enumerate(sizes) if not isinstance(size, int) and quotient(size, count)]
        return tokens._replace(dim=dims[0]) if dims else "replicated"

    for node in nodes:
        inputs = {each: own for each in node.all_input_nodes if (own := layout(facts(each).value)) != "replicated"}
        outputs = tuple(map(layout, output_types(node)))
        if not inputs and set(outputs) == {"replicated"}:
            continue
        split, name = outputs[0], ops.name_of(node)
        leaves = is_tensor(node) and any(user not in nodes for user in node.users)
        if leaves and isinstance(split, Split) and shape(node)[split.dim] != count:
            return None
        if node.target is GROUPED_PRODUCT or (name in _INDEXING and _reads_own_indices(node, nodes)):
            found[node] = Sharding(inputs, (split if isinstance(split, Split) else "partial",))
        elif routes(node) or counts_groups(node) or ops.is_fill(node) or (name == "arange" and len(node.args) == 1):
            found[node] = Sharding(inputs, outputs)
        elif name != "getitem":
            port, own = next(iter(inputs.items()), (0, split))
            sharding = rules.sharding(node, port, own) if isinstance(own, Split) else None
            if sharding is None or sharding.outputs != outputs:
                return None
            found[node] = sharding
    return found


def _reads_own_indices(node: fx.Node, nodes: dict[fx.Node, None]) -> bool:
    """Those that the mixture's own sort has made, which count the rows that it was given."""
    indices = [each for each in node.all_input_nodes[1:] if not facts(each).value.dtype.is_floating_point]
    while indices:
        if (index := indices.pop()) not in nodes:
            return False
        indices += [] if routes(index) else index.all_input_nodes
    return True
