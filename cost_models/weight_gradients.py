"""The part of a pipeline stage's backward that the stage before it does not wait for."""

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.op_table import is_heavy
from autopar.ir.program import Program

_OF_BUCKETS = {*ops.WRITES, *ops.KEEPS, ops.open_bucket, ops.start_reduce, ops.start_replica_sum}


def postponable(program: Program) -> set[fx.Node]:
    """The products that only make weights' gradients, all that follows from them, and the gradients' buckets.

    The other ops stay, since they would have to keep more than they make. The first stage sends nothing, and keeps all.
    """
    nodes = program.phase("backward")
    if not program.stage:
        return set()
    urgent: set[fx.Node] = set()
    for node in reversed(nodes):
        start = ops.operand(node) if node.target is ops.wait else node
        is_exchange = start.target in ops.STARTS and ops.axis_of(start) == "ep"
        if (
            is_exchange
            or not urgent.isdisjoint(node.users)
            or (ops.has_effect(node) and start.target not in _OF_BUCKETS)
        ):
            urgent.add(node)
    later: set[fx.Node] = set()
    for node in nodes:
        follows = node.target in _OF_BUCKETS or is_heavy(node) or not later.isdisjoint(node.all_input_nodes)
        if follows and node not in urgent:
            later.add(node)
    return later


def kept_for(later: set[fx.Node]) -> set[fx.Node]:
    """The tensors that wait with these nodes."""
    bases = {ops.storage_of(source) for node in later for source in node.all_input_nodes if source not in later}
    return {each for each in bases if each.op != "placeholder" and facts(each).value is not None}
