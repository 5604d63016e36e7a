"""Ranks that split one graph must draw alike where a value is replicated."""

from autopar.errors import CaptureError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.mesh import Axis
from autopar.ir.program import Program


def refuse_own_generators(program: Program, axis: Axis) -> None:
    for node in filter(ops.is_random, program.nodes):
        if ops.argument(node, "generator") is not None:
            raise CaptureError(
                f"The model draws from its own torch.Generator ({facts(node).source}), which may differ between "
                f"the ranks that take one batch. Use the default generator, or {axis}=1."
            )
