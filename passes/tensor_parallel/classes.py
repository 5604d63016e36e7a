"""Find the classes of dimensions that must be split together, and choose among them.

From one dimension of one weight, the rules lead to every dimension that is the same factor: one layer's heads, its
MLP width, the vocabulary. A class is usable if no op that reads it has to see it whole.
"""

import math
import operator
from dataclasses import dataclass, field

from torch import fx

from autopar.cost_models.compute import is_attention, work
from autopar.errors import StrategyError
from autopar.ir import ops
from autopar.ir.collectives import Collective
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.ir.split import Split, WeightSplit, quotient
from autopar.passes.context import Context
from autopar.passes.tensor_parallel.rules import Port, Rules
from autopar.passes.tensor_parallel.signatures import output_types, shape

_SLACK = 1.1
"""How far above its share of the matrices a rank may be before leftover ones are stored split."""


@dataclass
class DimensionClass:
    members: dict[fx.Node, Split] = field(default_factory=dict)
    weights: dict[int, Split] = field(default_factory=dict)
    sums: list[Collective] = field(default_factory=list)
    obstacles: list[fx.Node] = field(default_factory=list)
    """Ops that need a member whole."""
    attention: fx.Node | None = None
    """An op that takes the class as independent heads."""

    @property
    def units(self) -> int:
        """The most pieces into which every member can be cut."""
        extents = (each for node, split in self.members.items() for each in _extents(node, split))
        return math.gcd(*(each if isinstance(each, int) else 1 for each in extents))


def _extents(node: fx.Node, split: Split) -> tuple[int, ...]:
    return split.parts or (quotient(shape(node)[split.dim], split.outer),)


class Classes:
    def __init__(self, program: Program) -> None:
        self.program, self.rules = program, Rules(program)
        self.parameters = program.placeholders("parameter")
        self._indices = {node: index for index, node in self.parameters.items()}
        self._learned = set(self._indices)
        """What depends on a parameter. The rest, such as a mask, is cheap to slice where needed."""
        for node in program.phase("forward"):
            if not self._learned.isdisjoint(node.all_input_nodes):
                self._learned.add(node)

    def around(self, seed: fx.Node, split: Split) -> DimensionClass:
        found, pending = DimensionClass(), [(seed, split)]
        followed: set[fx.Node] = set()

        def follow(node: fx.Node, port: Port, split: Split) -> bool:
            way = self.rules.way(node, port, split)
            if way and node not in followed:
                followed.add(node)
                pending.extend((each, own) for each, own in way.inputs.items() if isinstance(own, Split))
                results = [node] if not isinstance(facts(node).value, tuple) else node.users
                for each in results:
                    index = 0 if each is node else ops.literal(each)
                    if isinstance(own := way.outputs[index], Split):
                        pending.append((each, own))
                    elif own == "partial":
                        found.sums.append(Collective("all_reduce", "tp", output_types(node)[index].nbytes))
                if is_attention(node) or (
                    "softmax" in ops.name_of(node) and len(shape(node)) > 2 and split.dim < len(shape(node)) - 2
                ):
                    found.attention = found.attention or node
            return way is not None

        while pending:
            node, split = pending.pop()
            if node in found.members and found.members[node] != split:
                found.obstacles.append(node)
            if node in found.members or node not in self._learned:
                continue
            if node in self._indices:
                found.weights[self._indices[node]] = split
            elif not (
                follow(ops.operand(node), ops.literal(node), split)
                if node.target is operator.getitem
                else follow(node, 0, split)
            ):
                continue  # It is computed whole, and each rank takes its slice.
            found.members[node] = split
            for user in node.users:
                reads = (
                    facts(user).phase == "forward"
                    and user.target is not ops.result
                    and not ops.name_of(user).startswith("new_")
                )
                if reads and not follow(user, node, split):
                    found.obstacles.append(user)
        return found


def choose_splits(program: Program, context: Context) -> dict[int, WeightSplit]:
    ranks, parameters = program.mesh.tp, program.parameters
    classes = Classes(program)
    matrices = {index: each for index, each in enumerate(parameters) if len(each.shape) > 1}
    candidates: list[DimensionClass] = []
    reasons: dict[int, str] = {}
    seen: set[tuple[int, int]] = set()
    for index, dim in ((index, dim) for index, each in matrices.items() for dim in range(len(each.shape))):
        if (index, dim) in seen or not classes.parameters[index].users:
            continue
        seed = classes.parameters[index]
        found = classes.around(seed, Split(dim, 1, 1))
        seen.update((each, split.dim) for each, split in found.weights.items() if split.outer == 1 and not split.parts)
        if found.attention and not found.obstacles:
            candidates.append(_by_heads(classes, found, ranks))
        elif found.obstacles:
            obstacle = found.obstacles[0]
            verdict = "needs the dimension whole" if classes.rules.knows(obstacle) else "has no sharding rule"
            reasons.setdefault(index, f"{ops.name_of(obstacle)} {verdict}")
        elif found.units >= ranks and _is_worthwhile(found, program):
            found.weights = {each: split._replace(units=found.units) for each, split in found.weights.items()}
            candidates.append(found)
        else:
            reasons[index] = "too small to be worth a collective"

    def seconds_per_byte(found: DimensionClass) -> float:
        seconds = sum(context.costs.collective_seconds(call, program) for call in found.sums)
        return seconds / sum(parameters[each].nbytes for each in found.weights)

    splits: dict[int, WeightSplit] = {}
    taken: set[fx.Node] = set()
    kinds = {"attention": 0, "other": 0}
    for found in sorted(
        candidates, key=lambda each: (each.attention is None, len(each.weights) > 16, seconds_per_byte(each))
    ):
        if taken.isdisjoint(found.members):
            taken.update(found.members)
            splits |= {each: WeightSplit(split) for each, split in found.weights.items()}
            kinds["attention" if found.attention else "other"] += 1
    _store_leftovers_split(program, splits)
    if not splits:
        raise StrategyError(f"tp={ranks} finds no weight matrix to split in this model. Use tp=1.")
    _record(program, context, splits, reasons, kinds)
    return splits


def _is_worthwhile(found: DimensionClass, program: Program) -> bool:
    """A pair of matrices needs one sum. A lone one does too, so it must be a vocabulary: split on its longer side."""
    shapes = [(program.parameters[each].shape, split.dim) for each, split in found.weights.items()]
    matrices = [(sizes, dim) for sizes, dim in shapes if len(sizes) > 1]
    contracts = any(
        work(user).flops != 0 and user not in found.members
        for each in found.members
        for user in each.users
        if facts(user).phase == "forward"
    )
    return len(matrices) > 1 or (not contracts and all(sizes[dim] == max(sizes) for sizes, dim in matrices))


def _by_heads(classes: Classes, found: DimensionClass, ranks: int) -> DimensionClass:
    """Heads are split evenly. Where the key heads are too few for that, they stay out of the class."""
    assert found.attention
    node = found.attention
    query = ops.argument(node, "query") or ops.operand(node)
    split = found.members[query]
    heads = _extents(query, split)[0]
    if heads % ranks:
        degrees = ", ".join(str(each) for each in range(1, heads + 1) if heads % each == 0)
        raise StrategyError(
            f"tp={ranks} does not divide the {heads} attention heads of {facts(node).module or 'the model'}. "
            f"Use tp={degrees}."
        )
    return classes.around(query, split._replace(units=ranks))


def _store_leftovers_split(program: Program, splits: dict[int, WeightSplit]) -> None:
    """Matrices that cannot be computed with in parts can still be stored so, with their optimizer state."""
    ranks = program.mesh.tp
    matrices = {index: each for index, each in enumerate(program.parameters) if len(each.shape) > 1}
    total = sum(each.nbytes for each in matrices.values())
    for index in sorted(matrices.keys() - splits.keys(), key=lambda each: (-matrices[each].nbytes, each)):
        held = sum(
            each.local(splits[i].split if i in splits else None, 0, ranks).nbytes for i, each in matrices.items()
        )
        if held <= _SLACK * total / ranks:
            return
        sizes = matrices[index].shape
        if max(sizes) >= ranks:
            splits[index] = WeightSplit(Split(sizes.index(max(sizes)), 1, max(sizes)), stored_only=True)


def _record(
    program: Program, context: Context, splits: dict[int, WeightSplit], reasons: dict[int, str], kinds: dict[str, int]
) -> None:
    parameters = program.parameters
    held = sum(
        each.local(splits[i].split if i in splits else None, 0, program.mesh.tp).nbytes
        for i, each in enumerate(parameters)
    )
    share = held / sum(each.nbytes for each in parameters)
    context.record(
        "split",
        f"{kinds['attention']} classes of heads and {kinds['other']} of widths or vocabularies; "
        f"a rank holds {share:.0%} of the weights",
    )
    groups: dict[tuple[str, str], list[str]] = {}
    for index, each in enumerate(parameters):
        if index not in splits or splits[index].stored_only:
            reason = (
                reasons.get(index, "no usable class holds it")
                if len(each.shape) > 1
                else "vectors outside the split regions"
            )
            groups.setdefault(("stored split, used whole" if index in splits else "replicated", reason), []).append(
                each.name
            )
    for (subject, reason), names in groups.items():
        patterns = list(
            dict.fromkeys(".".join("*" if part.isdigit() else part for part in name.split(".")) for name in names)
        )
        more = f" and {len(patterns) - 6} more" if len(patterns) > 6 else ""
        context.record(subject, f"{', '.join(patterns[:6])}{more} ({reason})")
