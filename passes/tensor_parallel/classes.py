"""Find the classes of dimensions that must be split together, and choose among them.

From one dimension of one weight, the rules lead to every dimension that is the same factor: one layer's heads, its
MLP width, the vocabulary. A class is usable if no op that reads it has to see it whole.
"""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import fx

from autopar.cost_models.compute import work
from autopar.errors import StrategyError
from autopar.ir import ops
from autopar.ir.collectives import Collective
from autopar.ir.facts import facts, output_types, shape
from autopar.ir.op_table import is_attention
from autopar.ir.program import Program
from autopar.ir.split import Split, WeightSplit, quotient
from autopar.passes.context import Context
from autopar.passes.spmd.rules import CUTS, Port, Rules, Sharding
from autopar.strategy import setting

_SLACK = 1.1
"""How far above its share of the matrices a rank may be before leftover ones are stored split."""
_LISTED = 6


@dataclass
class DimensionClass:
    members: dict[fx.Node, Split] = field(default_factory=dict)
    weights: dict[int, Split] = field(default_factory=dict)
    sums: list[Collective] = field(default_factory=list)
    obstacles: list[fx.Node] = field(default_factory=list)
    """Ops that need a member whole."""
    gathered: list[fx.Node] = field(default_factory=list)
    """Minor pieces of a fused product that are computed in parts but used whole, as a key head that ranks share is."""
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
        minor: list[fx.Node] = []

        def follow(node: fx.Node, port: Port, split: Split) -> bool:
            sharding = self.rules.sharding(node, port, split)
            if sharding and node not in followed:
                followed.add(node)
                pending.extend((each, own) for each, own in sharding.inputs.items() if isinstance(own, Split))
                results = [node] if not isinstance(facts(node).value, tuple) else node.users
                for each in results:
                    index = 0 if each is node else ops.literal(each)
                    if _is_minor_piece(node, sharding, index):
                        minor.append(each)
                    elif isinstance(own := sharding.outputs[index], Split):
                        pending.append((each, own))
                    elif own == "partial":
                        found.sums.append(Collective("all_reduce", "tp", output_types(node)[index].nbytes))
                if is_attention(node) or (
                    "softmax" in ops.name_of(node) and len(shape(node)) > 2 and split.dim < len(shape(node)) - 2
                ):
                    found.attention = found.attention or node
            return sharding is not None

        # Only a piece that is fused itself, as K and V beside Q, shows into how many parts the whole falls. So going
        # up through a cut waits until all of its pieces are known, and starts from such a piece.
        released: set[fx.Node] = set()
        waiting: list[tuple[fx.Node, Split]] = []
        while pending or waiting:
            if not pending:
                pending.extend(sorted(waiting, key=lambda each: each[1].outer != 1))
                released.update(node for node, _ in waiting)
                waiting.clear()
            node, split = pending.pop()
            if node.target is operator.getitem and ops.name_of(ops.operand(node)) in CUTS and node not in released:
                waiting.append((node, split))
                continue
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
        found.gathered = [each for each in minor if each not in found.members]
        return found


def _is_minor_piece(node: fx.Node, sharding: Sharding, index: int) -> bool:
    """Whether the result is one of the smaller pieces of a cut. It joins the class only if its readers lead to it."""
    whole = sharding.inputs.get(ops.operand(node)) if ops.name_of(node) in CUTS else None
    if not isinstance(whole, Split) or whole.dim != ops.argument(node, "dim") % len(shape(node.args[0])):
        return False
    sizes = [each.shape[whole.dim] for each in output_types(node)]
    return bool(whole.parts) and sizes[index] < max(sizes)


def gathered_pieces(program: Program, splits: Mapping[int, WeightSplit]) -> frozenset[fx.Node]:
    """The pieces of unequal fused products to gather at once, while they are small."""
    units = {each.split.parts: each.split.units for each in splits.values() if each.split.parts}
    if not units:
        return frozenset()
    classes, gathered = Classes(program), set()
    for node in program.phase("forward"):
        if ops.name_of(node) in CUTS:
            dim = ops.argument(node, "dim") % len(shape(node.args[0]))
            parts = tuple(each.shape[dim] for each in output_types(node))
            for piece in node.users:
                if parts in units and ops.literal(piece) == parts.index(max(parts)):
                    gathered.update(classes.around(piece, Split(dim, 1, units[parts])).gathered)
    return frozenset(gathered)


def choose_splits(program: Program, context: Context) -> dict[int, WeightSplit]:
    classes, parameters = Classes(program), program.parameters
    candidates, reasons = _candidates(classes)
    modules = (each.name.rpartition(".")[0] for each in parameters)
    kept_whole = {index for index, module in enumerate(modules) if setting(context.strategy, "tp", module)[0] == 1}
    candidates = [each for each in candidates if kept_whole.isdisjoint(each.weights)]
    reasons |= dict.fromkeys(kept_whole, "an override keeps it whole")
    matrices = [{index for index in each.weights if len(parameters[index].shape) > 1} for each in candidates]

    def rank(found: DimensionClass, own: set[int]) -> tuple[bool, bool, float]:
        # The hidden dimension runs through the same pairs of matrices as the widths do. Splitting it instead would put
        # a collective into every norm and leave no room for sequence parallelism.
        spans_a_width = any(len(own & other) > 1 and len(other) < len(own) for other in matrices)
        seconds = sum(context.costs.collective_seconds(call, program) for call in found.sums)
        return found.attention is None, spans_a_width, seconds / sum(parameters[each].nbytes for each in found.weights)

    chosen: list[DimensionClass] = []
    taken: set[fx.Node] = set()
    for found, _ in sorted(zip(candidates, matrices, strict=True), key=lambda each: rank(*each)):
        if taken.isdisjoint(found.members):
            taken.update(found.members)
            chosen.append(found)
    splits = {index: WeightSplit(split) for found in chosen for index, split in found.weights.items()}
    _store_leftovers_split(program, splits, kept_whole)
    if not splits:
        raise StrategyError(f"tp={program.mesh.size('tp')} finds no weight matrix to split in this model. Use tp=1.")
    _record(classes, context, chosen, splits, reasons)
    return splits


def _candidates(classes: Classes) -> tuple[list[DimensionClass], dict[int, str]]:
    """The usable classes, and for the matrices that were tried in vain, why."""
    program, ranks = classes.program, classes.program.mesh.size("tp")
    attentions: list[DimensionClass] = []
    others: list[DimensionClass] = []
    reasons: dict[int, str] = {}
    seen: set[tuple[int, int]] = set()
    shapes = {index: each.shape for index, each in enumerate(program.parameters) if len(each.shape) > 1}
    for index, dim in ((index, dim) for index, sizes in shapes.items() for dim in range(len(sizes))):
        if not classes.parameters[index].users:
            reasons[index] = "the example inputs do not use it"
        if (index, dim) in seen or not classes.parameters[index].users:
            continue
        found = classes.around(classes.parameters[index], Split(dim, 1, 1))
        seen.update((each, split.dim) for each, split in found.weights.items() if split.outer == 1 and not split.parts)
        if found.obstacles:
            reasons.setdefault(index, _objection(classes, found.obstacles[0]))
        elif found.attention:
            attentions.append(found)
        elif found.units >= ranks and _is_worthwhile(found, program):
            found.weights = {each: split._replace(units=found.units) for each, split in found.weights.items()}
            others.append(found)
        else:
            reasons.setdefault(index, "splitting it alone would not repay the collective")
    _require_whole_heads(attentions, ranks)
    # Heads are split evenly. Where the key heads are too few for that, they stay out of the class. An obstacle that
    # only this finer split meets costs one gather, which is less than running the attention on every rank.
    by_heads = (classes.around(query, split._replace(units=ranks)) for query, split in map(_query, attentions))
    return [each for each in by_heads if each.weights] + others, reasons


def _objection(classes: Classes, node: fx.Node) -> str:
    verdict = "needs the dimension whole" if classes.rules.knows(node) else "has no sharding rule"
    return f"{ops.name_of(node)} {verdict}"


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


def _query(found: DimensionClass) -> tuple[fx.Node, Split]:
    """A member that has one unit per query head."""
    assert found.attention
    query = ops.argument(found.attention, "query") or ops.operand(found.attention)
    return query, found.members[query]


def _require_whole_heads(attentions: list[DimensionClass], ranks: int) -> None:
    counts = [_extents(*_query(each))[0] for each in attentions]
    for found, heads in zip(attentions, counts, strict=True):
        if heads % ranks:
            assert found.attention
            common = math.gcd(*counts)
            *lower, highest = (str(each) for each in range(1, common + 1) if common % each == 0)
            degrees = f"{', '.join(lower)} or {highest}" if lower else highest
            raise StrategyError(
                f"tp={ranks} does not divide the {heads} attention heads of "
                f"{facts(found.attention).module or 'the model'}. Use tp={degrees}."
            )


def _store_leftovers_split(program: Program, splits: dict[int, WeightSplit], kept_whole: set[int]) -> None:
    """Matrices that cannot be computed with in parts can still be stored so, with their optimizer state."""
    ranks = program.mesh.size("tp")
    matrices = {i: each for i, each in enumerate(program.parameters) if len(each.shape) > 1 and i not in kept_whole}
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
    classes: Classes,
    context: Context,
    chosen: list[DimensionClass],
    splits: dict[int, WeightSplit],
    reasons: dict[int, str],
) -> None:
    parameters, ranks = classes.program.parameters, classes.program.mesh.size("tp")
    held = sum(
        each.local(splits[i].split if i in splits else None, 0, ranks).nbytes for i, each in enumerate(parameters)
    )
    heads = sum(each.attention is not None for each in chosen)
    context.record(
        "split",
        f"{heads} classes of heads and {len(chosen) - heads} of widths or vocabularies; "
        f"a rank holds {held / sum(each.nbytes for each in parameters):.0%} of the weights",
    )
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for index, each in enumerate(parameters):
        if index not in splits or splits[index].stored_only:
            usual = "no usable class holds it" if len(each.shape) > 1 else "vectors outside the split regions"
            subject = "stored split, used whole" if index in splits else "replicated"
            groups[subject, reasons.get(index, usual)].append(each.name)
    for found in chosen:
        causes = [(each, _objection(classes, each)) for each in found.obstacles]
        causes += [(each, "a piece of a fused product that the ranks share") for each in found.gathered]
        for node, reason in causes:
            groups["activations gathered", reason].append(facts(node).module or "the model")
    for (subject, reason), names in groups.items():
        patterns = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names))
        more = f" and {len(patterns) - _LISTED} more" if len(patterns) > _LISTED else ""
        context.record(subject, f"{', '.join(patterns[:_LISTED])}{more} ({reason})")
