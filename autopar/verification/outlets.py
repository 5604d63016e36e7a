"""Find and name the nodes through which values leave a program."""

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.verification.observed import Outlet


def sinks(program: Program) -> dict[Outlet, fx.Node]:
    found: dict[Outlet, fx.Node] = {}
    for node in program.nodes:
        if node.target in ops.RESULTS:
            found["result", ops.literal(node)] = node
        elif node.target in ops.WRITES:
            found["gradient", ops.literal(node)] = node
        elif node.target is ops.input_gradient:
            found["input gradient", ops.literal(node)] = node
        elif node.target is ops.write_back and (origin := facts(ops.operand(node)).origin) and origin.kind == "tensor":
            found["update", origin.index] = node
    return found


def outlet_name(program: Program, outlet: Outlet) -> str:
    kind, index = outlet
    if kind == "result":
        return f"output {index}"
    if kind == "gradient":
        return f"the gradient of {program.parameters[index].name}"
    return f"the {'update' if kind == 'update' else 'gradient'} of {program.placeholders('tensor')[index].name}"
