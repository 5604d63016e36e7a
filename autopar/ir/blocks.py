"""Find a model's repeated blocks in its graph."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.op_table import is_heavy
from autopar.ir.program import Program


@dataclass(frozen=True)
class Section:
    """Consecutive nodes of forward: one block, or what lies between two."""

    nodes: tuple[fx.Node, ...]
    is_block: bool


def sections_of(program: Program, among: Sequence[fx.Node] | None = None) -> list[Section]:
    """Of all that forward computes, or of those of its nodes that are given."""
    among = program.phase("forward") if among is None else among
    nodes = [node for node in among if node.op != "placeholder" and facts(node).value is not None]
    if not program.blocks:
        return find_blocks(nodes)
    runs = groupby(nodes, lambda node: program.blocks.get(node.name))
    return [Section(tuple(run), number is not None) for number, run in runs]


def find_blocks(nodes: Sequence[fx.Node]) -> list[Section]:
    """The outermost sibling modules that run the same heavy ops, or are numbered alongside such.

    A model without any, such as a flat chain of layers, is cut into about the square root of its heavy ops.
    """
    found = _among(nodes, 0)
    heavy = [position for position, node in enumerate(nodes) if is_heavy(node)]
    if any(each.is_block for each in found) or not heavy:
        merged = []
        for is_block, group in groupby(found, lambda each: each.is_block):
            run = list(group)
            merged += run if is_block else [Section(tuple(node for each in run for node in each.nodes), False)]
        return merged
    per_block = max(2, round(math.sqrt(len(heavy))))
    cuts = [0, *heavy[per_block::per_block]]
    return [Section(tuple(nodes[start:stop]), True) for start, stop in zip(cuts, [*cuts[1:], len(nodes)], strict=True)]


def _among(nodes: Sequence[fx.Node], depth: int) -> list[Section]:
    def child(node: fx.Node) -> str:
        return "".join(facts(node).module.split(".")[depth : depth + 1])

    runs = [(name, tuple(run)) for name, run in groupby(nodes, child)]
    kinds = [tuple(ops.name_of(node) for node in run if is_heavy(node)) for _, run in runs]
    counts = Counter(kind for (name, _), kind in zip(runs, kinds, strict=True) if name and len(kind) > 1)
    is_list = any(name.isdigit() and counts[kind] > 1 for (name, _), kind in zip(runs, kinds, strict=True))
    found = []
    for (name, run), kind in zip(runs, kinds, strict=True):
        if not name or len(kind) < 2:
            found.append(Section(run, False))
            continue
        inner = _among(run, depth + 1)
        repeats = counts[kind] > 1 or (name.isdigit() and is_list)
        # Two towers of the same depth are not blocks if they hold numbered ones themselves.
        is_tower = not name.isdigit() and any(each.is_block for each in inner)
        found += [Section(run, True)] if repeats and not is_tower else inner
    return found
