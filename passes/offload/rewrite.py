"""Write fetches and evictions into a bucketed graph."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Facts, Phase, facts
from autopar.ir.program import Builder, Program
from autopar.passes.offload.uses import Uses, Visit, chunk_type


def rewrite(program: Program, uses: Uses, visits: Sequence[Visit]) -> Program:
    """A block input without a visit stays on the device."""
    assert program.partition
    if not visits and not program.partition.is_offloaded:
        return program
    writer = _Writer(program, uses, visits)
    writer.copy_nodes()
    for node in program.phase("finish"):
        writer.builder.copy(node)
    writer.exchange_weights()
    return replace(program, graph=writer.builder.finish())


class _Writer:
    def __init__(self, program: Program, uses: Uses, visits: Sequence[Visit]) -> None:
        assert program.partition and program.schedule
        self.program, self.partition, self.schedule = program, program.partition, program.schedule
        self.uses, self.visits, self.builder = uses, visits, Builder()
        self.paged = {each.subject for each in visits}
        self.phase: Phase = "forward"
        self.stashes: dict[fx.Node, fx.Node] = {}
        self.fetches: dict[int | fx.Node, fx.Node] = {}
        self.present: dict[int | fx.Node, fx.Node] = {}
        self.views: dict[tuple[fx.Node, fx.Node, Phase], fx.Node] = {}

    def _call(self, target: Any, *args: Any, module: str, value: Any = None) -> fx.Node:
        return self.builder.call(target, args, Facts(value, self.phase, module, layouts={"dp": "split"}))

    def _module(self, subject: int | fx.Node) -> str:
        if isinstance(subject, fx.Node):
            return facts(subject).module
        return self.program.module_of(self.partition.segments[subject].bucket.parameters)

    def copy_nodes(self) -> None:
        before, after = defaultdict(list), defaultdict(list)
        for visit in self.visits:
            before[visit.start].append((visit.first, False, visit.subject))
            before[visit.first].append((visit.first, True, visit.subject))
            after[visit.last].append((self._evict, visit.subject))
        for block_input, position in self.uses.idle_from.items():
            if block_input in self.paged:
                after[position].append((self._stash, block_input))
        for position, node in enumerate(self.uses.nodes):
            self.phase = facts(node).phase
            for _, arrives, subject in sorted(before[position], key=lambda each: (each[0], each[1])):
                (self._arrive if arrives else self._fetch)(subject)
            if node.op == "placeholder" or not self._is_paged(node):
                self._copy(node)
            for action, subject in after[position]:
                action(subject)

    def _copy(self, node: fx.Node) -> None:
        if node.target is ops.write_back:
            # An update of a weight goes to its home, not to the fetched copy.
            written = ops.operand(node)
            self.builder.copy(node, lambda each: self.builder.copies[each] if each is written else self._lookup(each))
            return
        copy = self.builder.copy(node, self._lookup)
        if node.target is ops.keep_gradients and self.partition.offload(self.schedule.gradients[ops.literal(node)]):
            self.builder.graph.erase_node(copy)
            self._call(
                ops.evict_gradients, self._lookup(ops.operand(node)), ops.literal(node), module=facts(node).module
            )

    def _is_paged(self, node: fx.Node) -> bool:
        subject = self.uses.shown.get(node)
        return subject in self.paged and (isinstance(subject, int) or self.phase == "backward")

    def _lookup(self, node: fx.Node) -> fx.Node:
        """Views are taken anew from each fetch and in each phase, so that none keeps an earlier fetch alive."""
        if not self._is_paged(node):
            return self.builder.copies[node]
        whole = self.present[self.uses.shown[node]]
        if (key := (node, whole, self.phase)) not in self.views:
            self.views[key] = self._view(node, whole)
        return self.views[key]

    def _view(self, node: fx.Node, whole: fx.Node) -> fx.Node:
        known = replace(facts(node), phase=self.phase, origin=None)
        if self.uses.shown[node] is node:
            return whole
        if known_origin := facts(node).origin:
            slot = self.partition.places[known_origin.index][1]
            arguments = (whole, slot.start, slot.stop, known.value.shape, slot.parameter)
            return self.builder.call(ops.chunk_weight, arguments, known, name=node.name)
        if node.target is ops.stored_weights:
            bucket = self.schedule.weights[ops.literal(node)]
            start = self.partition.places[bucket.slots[0].parameter][1].start
            return self.builder.call(torch.ops.aten.slice.Tensor, (whole, 0, start, start + known.value.numel), known)
        return self.builder.clone(node, self._lookup, phase=self.phase)

    def _fetch(self, subject: int | fx.Node) -> None:
        if isinstance(subject, int):
            self.fetches[subject] = self._call(
                ops.start_fetch, subject, module=self._module(subject), value=chunk_type(self.program, subject)
            )
        else:
            known = replace(facts(subject), phase=self.phase)
            arguments = (self.stashes[subject], self.uses.tiers[subject])
            self.fetches[subject] = self.builder.call(ops.start_fetch_input, arguments, known)

    def _arrive(self, subject: int | fx.Node) -> None:
        start = self.fetches.pop(subject)
        self.present[subject] = self.builder.call(ops.fetched, (start,), facts(start))

    def _evict(self, subject: int | fx.Node) -> None:
        self._call(ops.evict, self.present.pop(subject), self.uses.tiers[subject], module=self._module(subject))

    def _stash(self, subject: Any) -> None:
        self.stashes[subject] = self._call(
            ops.evict_input, self.builder.copies[subject], self.uses.tiers[subject], module=self._module(subject)
        )

    def exchange_weights(self) -> None:
        """Offloaded buckets travel one after another, once the others are done."""
        self.phase, offloaded = "update", []
        for node in self.program.phase("update"):
            index = ops.literal(ops.operand(node) if node.target is ops.wait else node)
            if not self.partition.offload(self.schedule.weights[index]):
                self.builder.copy(node)
            elif node.target is ops.keep_weights:
                offloaded.append((index, ops.operand(node)))
        for index, wait in offloaded:
            start = ops.operand(wait)
            stored = ops.operand(start)
            self.builder.copies[stored] = self._call(
                ops.fetch_weights, index, module=facts(stored).module, value=facts(stored).value
            )
            self.builder.copy(start)
            self._call(ops.evict_weights, self.builder.copy(wait), index, module=facts(wait).module)
