"""Checks that hold for one rank's program after every pass.

Gloo forgives much that corrupts under NCCL, so the use of buffers in flight is checked here and not by running it.
Whether the ranks' programs fit each other is for `verification/deadlock.py`.
"""

from collections import Counter

from torch import fx

from autopar.errors import VerifierError
from autopar.ir import ops
from autopar.ir.facts import PHASES, Facts, facts
from autopar.ir.program import Program
from autopar.torch_private import is_mutating


def verify(program: Program) -> None:
    _check_nodes(program)
    _check_waits(program)
    _check_gradients(program)
    _check_messages(program)


def _check_nodes(program: Program) -> None:
    defined: set[fx.Node] = set()
    phase = 0
    for node in program.nodes:
        if not isinstance(node.meta.get("facts"), Facts):
            raise VerifierError(f"{node} has no facts.")
        if PHASES.index(facts(node).phase) < phase:
            raise VerifierError(f"{node} belongs to {facts(node).phase} but stands in {PHASES[phase]}.")
        phase = PHASES.index(facts(node).phase)
        if missing := [each for each in node.all_input_nodes if each not in defined]:
            raise VerifierError(f"{node} reads {missing[0]} before it is defined.")
        if is_mutating(node.target):
            raise VerifierError(f"{node} works in place, but a program is functional. Use the out-of-place op.")
        defined.add(node)


def _check_waits(program: Program) -> None:
    in_flight: dict[fx.Node, dict[fx.Node, None]] = {}
    for node in program.nodes:
        if node.target is ops.wait:
            in_flight.get(ops.view_base(ops.operand(ops.operand(node))), {}).pop(ops.operand(node), None)
            continue
        for read in node.all_input_nodes:
            for start in in_flight.get(ops.view_base(read), ()):
                if not _lie_apart(node if ops.is_view(node) else read, ops.operand(start)):
                    raise VerifierError(f"{node} touches {read} while {start} is using it.")
        if node.target in ops.STARTS:
            if [(user.target, facts(user).phase) for user in node.users] != [(ops.wait, facts(node).phase)]:
                raise VerifierError(f"{node} must be read by exactly one wait, in its own phase.")
            in_flight.setdefault(ops.view_base(ops.operand(node)), {})[node] = None


def _lie_apart(one: fx.Node, other: fx.Node) -> bool:
    """An offloaded chunk holds several buckets side by side, and they may travel at the same time."""
    first, second = ops.part_of_chunk(one), ops.part_of_chunk(other)
    if first is None or second is None:
        return False
    return max(first.start, second.start) >= min(first.stop, second.stop)


def _check_gradients(program: Program) -> None:
    written = Counter(ops.literal(node) for op in ops.WRITES for node in program.calls(op))
    if twice := [index for index, count in written.items() if count > 1]:
        raise VerifierError(f"The gradient of {program.parameters[twice[0]].name} is produced twice.")
    position = {node: index for index, node in enumerate(program.nodes)}
    for flat in (*program.calls(ops.open_bucket), *program.calls(ops.adopt_gradient)):
        *writes, last = sorted(flat.users, key=position.__getitem__)
        if last.target in ops.WRITES or any(each.target not in ops.WRITES for each in writes):
            raise VerifierError(f"{flat} must be written first and then handed on exactly once.")


def _check_messages(program: Program) -> None:
    """A stage has one message each way per phase, in which a value is found by its name."""
    for op in (ops.send, ops.receive):
        names = Counter((facts(node).phase, ops.literal(node)) for node in program.calls(op))
        if twice := [name for (_, name), count in names.items() if count > 1]:
            raise VerifierError(f"{twice[0]} is in two {op.__name__} nodes of one phase.")
        if names and not program.cut:
            raise VerifierError(f"A program without pipeline stages has a {op.__name__} node.")
