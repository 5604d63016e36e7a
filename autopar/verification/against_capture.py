"""Compare the program after a pass with the captured one, node by node.

A pass is wrong if what leaves the graph differs. The nodes in between, which keep their names through the passes, then
show where it went wrong. On their own they prove nothing: a right pass may compute other intermediate values.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import sympy
import torch
import torch.distributed as dist
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.ir.split import Split
from autopar.runtime.comm.world import World
from autopar.verification.closeness import describe, error, outlet_errors, tolerance
from autopar.verification.observed import Observed, Outlet
from autopar.verification.outlets import outlet_name, sinks
from autopar.verification.report import Check, Difference
from autopar.verification.run_program import has_buckets


class Baseline:
    """The captured program and its values. Every rank checks the same passes against it, in order."""

    def __init__(self, program: Program, seen: Observed, world: World, masks: Mapping[int, Any]) -> None:
        """`masks` say, by result, which elements count."""
        self._seen, self._world, self._masks = seen, world, masks
        self._places = {node.name: _place(node) for node in program.nodes if node.name in seen.values}
        self._positions = {node.name: position for position, node in enumerate(program.nodes)}
        self._captured, self._previous = program, [program]
        self._tolerance = tolerance(program)

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._places)

    def check(self, name: str, stages: Sequence[Program], seen: Observed) -> Check:
        stages = list(stages if stages[0].cut else stages[:1])
        allowed = self._tolerance = max(self._tolerance, *map(tolerance, stages))
        sides = self._comparable(stages[0], seen.outlets), self._expected(stages[0])
        for outlets, (index, mask) in product(sides, self._masks.items()):
            outlets["result", index] = outlets["result", index] * mask
        at_outlets = outlet_errors(*sides)
        at_nodes = {node: found for each in stages for node, found in self._node_errors(each, seen).items()}
        if wrong := {outlet: found for outlet, found in at_outlets.items() if found > allowed}:
            differences = (self._locate(each, wrong, at_nodes) for each in stages)
            return Check(name, "DIFFERS", min(differences, key=lambda each: each.position))
        # These names now mean something else, and must not be held against a later pass.
        changed = [node.name for node, found in at_nodes.items() if found > allowed]
        for each in changed:
            self._places.pop(each, None)
        self._previous = stages
        gradients, largest = sum(kind == "gradient" for kind, _ in at_outlets), max(at_outlets.values(), default=0.0)
        return Check(
            name, f"ok: {len(at_nodes) - len(changed)} values and {gradients} gradients, largest error {largest:.0e}"
        )

    def _is_averaged(self, program: Program) -> bool:
        """Under `cp` and `ep` a rank's gradient means nothing by itself."""
        return has_buckets(program, self._world) or self._world.mesh.cp * self._world.mesh.ep > 1

    def _comparable(self, program: Program, outlets: dict[Outlet, Any]) -> dict[Outlet, Any]:
        """With the gradients that the buckets will make of these."""
        outlets, world = dict(outlets), self._world
        if not has_buckets(program, world) and self._is_averaged(program):
            for kind, index in sorted(each for each in outlets if each[0] == "gradient"):
                own, (group, groups) = outlets[kind, index], world.place("ep")
                parts = [own * (each == group) for each in range(groups)] if index in program.experts else [own]
                world.all_reduce(total := torch.cat([each[None] for each in parts]).contiguous(), "dp")
                outlets[kind, index] = total.flatten(0, 1) if own.ndim else total[0]
                outlets[kind, index] /= world.mesh.size("dp")
        return outlets

    def _expected(self, program: Program) -> dict[Outlet, Any]:
        expected, world = dict(self._seen.outlets), self._world
        is_whole, is_averaged = has_buckets(program, world), self._is_averaged(program)
        for (kind, index), value in sorted(self._seen.outlets.items()):
            if kind == "gradient" and is_averaged:
                total = value.clone(memory_format=torch.contiguous_format)
                world.all_reduce(total, "dp")
                value = expected[kind, index] = total / world.mesh.size("dp")
            if kind == "gradient" and index in program.splits and not is_whole:
                expected[kind, index] = program.splits[index].split.take(value, *world.place("tp"))
        return expected

    def _node_errors(self, program: Program, seen: Observed) -> dict[fx.Node, float]:
        nodes = [node for node in program.nodes if node.name in seen.values and self._places[node.name] == _place(node)]
        nodes = [node for node in nodes if all(facts(node).layout(axis) == "replicated" for axis in ("cp", "ep"))]
        sums = self._summed(
            {node.name: seen.values[node.name] for node in nodes if facts(node).layout("tp") == "partial"}
        )
        errors = {}
        expected: torch.Tensor | None
        for node in nodes:
            actual, expected = sums.get(node.name, seen.values[node.name]), self._seen.values[node.name]
            if isinstance(split := facts(node).layout("tp"), Split):
                expected = self._part(expected, split, program)
            if expected is not None and actual.shape == expected.shape:
                errors[node] = error(actual, expected)
        return errors

    def _summed(self, terms: dict[str, torch.Tensor]) -> dict[str, Any]:
        if self._world.mesh.size("tp") == 1:
            return terms
        gathered: list[Any] = [None] * self._world.mesh.size("tp")
        dist.all_gather_object(gathered, terms, self._world.group("tp"))
        return {name: sum(each.get(name, 0) for each in gathered) for name in terms}

    def _part(self, whole: torch.Tensor, split: Split, program: Program) -> torch.Tensor | None:
        """None where the split does not describe `whole`, or has a size that only the data reveals."""
        sizes = [sympy.sympify(each).subs(program.hints) for each in (split.outer, split.units, *split.parts)]
        if not all(each.is_Integer for each in sizes) or split.dim >= whole.ndim:
            return None
        outer, units, *parts = map(int, sizes)
        if whole.shape[split.dim] % (outer * units) or (parts and outer * sum(parts) != whole.shape[split.dim]):
            return None
        return Split(split.dim, outer, units, tuple(parts)).take(whole, *self._world.place("tp"))

    def _locate(self, program: Program, wrong: dict[Outlet, float], errors: dict[fx.Node, float]) -> Difference:
        """The first differing value that a wrong outlet comes from, with no agreeing value in between."""
        order = {node: position for position, node in enumerate(program.nodes)}
        exits: dict[fx.Node, Any] = {sink: outlet for outlet, sink in sinks(program).items() if outlet in wrong}
        if program.cut:
            # What a stage sends may spoil the others' outlets, and the stages compare places in the uncut graph.
            sent = (ops.operand(each) for each in program.calls(ops.send))
            exits |= {each: None for each in sent if errors.get(each, 0.0) > self._tolerance}
        if not exits:
            outlet, found = next(iter(wrong.items()))
            phase = "backward" if "gradient" in outlet[0] else "forward"
            subject, last = outlet_name(self._captured, outlet), len(order) + len(self._positions)
            return Difference(last, phase, "", "", subject, describe(found, self._tolerance))
        reached = _upstream(exits, lambda node: node not in errors or errors[node] > self._tolerance)
        first = min((node for node in reached if node in errors or node in exits), key=order.__getitem__)
        subject = outlet_name(program, exits[first]) if exits.get(first) else f"{first} = {ops.name_of(first)}(...)"
        blamed, before = first, {node.name: node for each in self._previous for node in each.nodes}
        if first.name in before and before[first.name].target == first.target:
            added = [each for each in first.all_input_nodes if each.name not in before and facts(each).source]
            if added := [each for each in added if each in reached and each.target is not ops.weight]:
                blamed = max(added, key=order.__getitem__)
                subject += f", which reads the new {blamed}"
        found = wrong[exits[first]] if exits.get(first) else errors[first]
        position = self._positions.get(first.name, len(self._positions)) if program.cut else order[first]
        return Difference(position, *_place(blamed), subject, describe(found, self._tolerance))


def _place(node: fx.Node) -> tuple[str, str, str]:
    known = facts(node)
    return known.phase, known.module, known.source


def _upstream(starts: Iterable[fx.Node], follows: Callable[[fx.Node], bool]) -> set[fx.Node]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        sources = [each for each in pending.pop().all_input_nodes if each not in reached and follows(each)]
        reached.update(sources)
        pending += sources
    return reached
