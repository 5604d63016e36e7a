"""How much an op computes, and how many bytes it moves, as expressions of the symbolic sizes."""

import math
from collections.abc import Callable

from torch import fx

from autopar.errors import VerifierError
from autopar.ir import ops
from autopar.ir.facts import Size, TensorType, facts, shape, tensor_types

PASSES_OVER_SCORES = 8
"""About how often the chunked loss writes or reads each score."""


def tile_rows(is_cpu: bool) -> int:
    """How many queries share a tile of a mask that has no simpler form."""
    return 256 if is_cpu else 2048


def _input(node: fx.Node, name: str) -> TensorType:
    if (argument := ops.argument(node, name)) is None:
        raise VerifierError(
            f"The op table reads the argument {name!r} of {node.target}, whose schema has no such name."
        )
    return facts(argument).value


def product_flops(left: str) -> Callable[[fx.Node], Size]:
    return lambda node: 2 * facts(node).value.numel * _input(node, left).shape[-1]


def grouped_product_flops(node: fx.Node) -> Size:
    left, right = (facts(ops.operand(node, position)).value for position in (0, 1))
    return 2 * left.numel * right.shape[-1]


def convolution_flops(node: fx.Node) -> Size:
    forward = ops.name_of(node) == "convolution"
    output = facts(node).value if forward else _input(node, "grad_output")
    positions = _input(node, "input") if ops.argument(node, "transposed") else output
    products = 1 if forward else sum(ops.argument(node, "output_mask")[:2])
    return 2 * products * positions.numel * math.prod(_input(node, "weight").shape[1:])


def attention_flops(node: fx.Node, redoes_scores: bool = True) -> Size:
    """Two products forward and five backward, where the scores are redone; half of each if causal or in blocks.

    Values may be narrower than queries and keys, as in latent attention.
    """
    by_key, by_value = (2 + redoes_scores, 2) if ops.name_of(node).endswith("backward") else (1, 1)
    *rows, width = _input(node, "query").shape
    per_key = math.prod(rows) * (by_key * width + by_value * _input(node, "value").shape[-1])
    if reach := ops.argument(node, "reach"):
        return per_key * reach
    return per_key * _input(node, "key").shape[-2] * (1 if ops.argument(node, "is_causal") else 2)


def written_product_flops(node: fx.Node) -> Size:
    return 2 * facts(ops.operand(node, 1)).value.numel * shape(node.args[2])[1]


def chunked_loss_flops(node: fx.Node) -> Size:
    """The scores, and a product for each gradient that is wanted."""
    return 2 * (1 + sum(ops.literal(node)[:2])) * facts(ops.operand(node)).value.numel * shape(node.args[1])[1]


def no_bytes(node: fx.Node) -> Size:
    return 0


def output_bytes(node: fx.Node) -> Size:
    return sum(each.nbytes for each in tensor_types(facts(node).value))


def all_bytes(node: fx.Node) -> Size:
    return output_bytes(node) + sum(map(output_bytes, node.all_input_nodes))


def picked_bytes(node: fx.Node) -> Size:
    """It reads no more than it writes."""
    return 2 * output_bytes(node)


def stored_bytes(node: fx.Node) -> Size:
    """It copies its last input out of the graph."""
    return 2 * output_bytes(node.all_input_nodes[-1])


def written_product_bytes(node: fx.Node) -> Size:
    left, right = (facts(ops.operand(node, position)).value for position in (1, 2))
    groups = shape(node.kwargs["offsets"])[0] if node.kwargs else 1
    return left.nbytes + right.nbytes + groups * left.shape[0] * right.shape[1] * left.dtype.itemsize


def chunked_loss_bytes(node: fx.Node) -> Size:
    return PASSES_OVER_SCORES * shape(node.args[0])[0] * shape(node.args[1])[1] * ops.literal(node, -3).itemsize
