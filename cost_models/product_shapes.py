"""The matrices that an op multiplies, on whose sizes a GPU's efficiency depends."""

import math
from typing import NamedTuple

from torch import fx

from autopar.cost_models.sizes import Sizes
from autopar.ir import op_table, ops
from autopar.ir.facts import Size, shape

_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "write_product": 1, "chunked_cross_entropy": 0}


class Product(NamedTuple):
    """`matrices` products of `rows` x `depth` by `depth` x `columns`. For attention: heads, queries, keys and width."""

    matrices: Size
    rows: Size
    columns: Size
    depth: Size
    shared: str = ""
    """The size that the experts of a grouped product divide among them, as evenly as the router lets them."""

    def at(self, sizes: Sizes) -> tuple[int, int, int, int]:
        matrices, rows, columns, depth = (max(1, sizes(each)) for each in self[:4])
        if self.shared:
            matrices = min(matrices, rows if self.shared == "rows" else depth)
            rows, depth = (rows // matrices, depth) if self.shared == "rows" else (rows, depth // matrices)
        return matrices, rows, columns, depth


def product_of(node: fx.Node) -> Product | None:
    name = ops.name_of(node)
    if op_table.is_attention(node):
        query, key = (shape(ops.argument(node, each)) for each in ("query", "key"))
        return Product(math.prod(query[:-2]), query[-2], key[-2], query[-1]) if len(query) == 4 else None
    if name in _FIRST_FACTOR:
        left, right = (shape(node.args[_FIRST_FACTOR[name] + each]) for each in range(2))
        return Product(math.prod(left[:-2]), left[-2], right[-1], left[-1])
    if name in ("grouped_product", "_grouped_mm", "grouped_mm_fallback"):
        left, right = (shape(each) for each in node.args[:2])
        if len(left) == 2 and len(right) == 3:
            return Product(right[0], left[0], right[2], left[1], "rows")
        if len(left) == len(right) == 2:
            return Product(shape(node)[0], left[0], right[1], left[1], "depth")
    return None
