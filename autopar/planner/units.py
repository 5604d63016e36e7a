"""The pieces between which a pipeline may cut, as positions of a program's forward and backward."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import fx

from autopar.cost_models.compute import work
from autopar.ir.blocks import find_blocks
from autopar.ir.facts import facts
from autopar.ir.program import Program


@dataclass(frozen=True)
class Units:
    """Unit u is the positions from `forward[u]` to `forward[u + 1]`, and from `backward[u + 1]` to `backward[u]`."""

    forward: list[int]
    backward: list[int]
    is_block: list[bool]

    def __len__(self) -> int:
        return len(self.is_block)


def is_repeated(node: fx.Node) -> bool:
    return node.name.endswith("_again")


def find_units(local: Program, nodes: Sequence[fx.Node], forward_stop: int, between_blocks: bool) -> Units:
    """`nodes` are those of `local` with its buckets, which would hide the blocks."""
    positions = {node.name: position for position, node in enumerate(nodes[:forward_stop])}
    computed = [
        node
        for node in local.phase("forward")
        if node.op != "placeholder" and facts(node).value is not None and node.name in positions
    ]
    heavy = {node for node in computed if work(node).flops != 0 or not local.is_traced}
    if between_blocks:
        firsts = [(each.nodes[0], each.is_block) for each in find_blocks(computed, heavy.__contains__)]
    else:
        firsts = [(node, False) for node in computed if node in heavy]
    forward = [0, *(positions[node.name] for node, _ in firsts[1:]), forward_stop]
    is_block = [flag for _, flag in firsts] or [False]
    return Units(forward, _backward_bounds(nodes, forward), is_block)


def _backward_bounds(nodes: Sequence[fx.Node], forward: list[int]) -> list[int]:
    """A unit's backward ends after its last product, where the work of the unit before it begins."""
    units = [nodes[start:stop] for start, stop in pairwise(forward)]
    modules = [{facts(node).module for node in unit if node.op != "placeholder"} for unit in units]
    products: dict[str, list[int]] = defaultdict(list)
    for index, unit in enumerate(units):
        for node in (each for each in unit if work(each).flops != 0):
            products[facts(node).module].append(index)
    derived: dict[str, list[int]] = defaultdict(list)
    for position in range(forward[-1], len(nodes)):
        if work(node := nodes[position]).flops != 0 and not is_repeated(node):
            derived[facts(node).module].append(position)
    ends = [0] * len(units)
    for module, found in derived.items():
        # A module that runs in several units is differentiated in them in reverse.
        for count, position in enumerate(found) if module in products else ():
            index = products[module][-1 - count * len(products[module]) // len(found)]
            ends[index] = max(ends[index], position + 1)
    bounds = [forward[-1]]
    for index in range(len(units) - 1, 0, -1):
        position, earlier = max(bounds[-1], ends[index]), modules[index - 1] - modules[index]
        while position < len(nodes) and facts(nodes[position]).module not in earlier:
            if work(nodes[position]).flops != 0:
                break
            position += 1
        bounds.append(position)
    return [len(nodes), *reversed(bounds)]
