"""Find what hooks and hand-written backwards do to a batch as a whole, which its forward does not show."""

from collections.abc import Iterator

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts, tensor_types
from autopar.ir.program import Program

_NOT_LINEAR = {"abs", "sign", "pow", "sqrt", "rsqrt", "reciprocal", "tanh", "clamp", "clamp_min", "clamp_max"}
_NOT_LINEAR |= {"linalg_vector_norm", "max", "min", "amax", "amin", "std", "var", "median", "topk", "sort"}


def obstacles_in_backward(program: Program) -> Iterator[tuple[fx.Node, str]]:
    """Each op with what it does. A function of each sample's own gradient is the same in a piece, and is none."""
    gradients = set(program.placeholders("tangent").values())
    for node in program.phase("backward"):
        if ops.is_fill(node):
            continue
        if not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
            if _is_not_linear(node, gradients) and not _has_samples(node, program):
                yield node, "computes with the gradient of all samples together, in backward"
        elif node.target is torch.ops.aten.alias.default and facts(node).feeds:
            gradients.add(node)
            if "zeros" not in ops.name_of(ops.operand(node)):
                yield node, "starts a gradient of its own in backward, as an auxiliary loss does"


def _is_not_linear(node: fx.Node, gradients: set[fx.Node]) -> bool:
    name, given = ops.name_of(node), [isinstance(each, fx.Node) and each in gradients for each in node.args]
    return name in _NOT_LINEAR or (name == "div" and given[1]) or (name == "mul" and all(given))


def _has_samples(node: fx.Node, program: Program) -> bool:
    sizes = [size for each in tensor_types(facts(node).value) for size in each.shape]
    return any(not isinstance(each, int) for each in sizes) if program.symbols else any(each != 1 for each in sizes)
