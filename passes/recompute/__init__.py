"""Drop values after forward and compute them again in backward.

Before:  h = gelu(a); y = mm(h, w); ...; dw = mm(t(h), dy)
After:   h = gelu(a); y = mm(h, w); ...; h_again = gelu(a); dw = mm(t(h_again), dy)

Results stay the same to the bit: a repeated random op draws the same numbers, and buffers are updated once. The pass
does its best to meet the budget and never refuses; whoever runs the program checks its peak.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from torch import fx

from autopar.cost_models.profile import Profile
from autopar.ir import ops
from autopar.ir.blocks import sections_of
from autopar.ir.facts import facts
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.op_table import is_attention, is_heavy
from autopar.ir.program import Program
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.passes.recompute.budget import meet_budget
from autopar.passes.recompute.frontier import Option, Problem
from autopar.passes.recompute.rewrite import recomputing
from autopar.strategy import setting


@compiler_pass(after="sharding_partition", needs=("partition",), settles={"recomputed": "group"})
def recompute(program: Program, context: Context) -> Program:
    if not program.trains or not program.is_traced:
        return program
    strategy, costs = context.strategy, context.costs
    modes = {strategy.recompute, *(each.get("recompute", "none") for each in strategy.overrides.values())}
    if modes == {"none"} or (modes <= {"none", "auto"} and _fits_easily(program, context)):
        context.record("recomputed", "nothing", *([] if modes == {"none"} else ["it adds no time, and the step fits"]))
        return program
    fixed: set[str] = set()
    open_sections: list[tuple[fx.Node, ...]] = []
    for mode, nodes in _sections(program, context):
        if mode == "auto":
            open_sections.append(nodes)
        elif mode == "selective":
            fixed |= (problem := Problem(program, nodes, costs, _is_cheap)).named(problem.leanest())
        else:
            fixed |= (problem := Problem(program, nodes, costs, lambda node: True)).named(problem.everything())
    choice = _Choice(program, frozenset(fixed), open_sections, context)
    chosen = context.settled.recomputed
    if chosen is None:
        chosen = choice.least if context.is_trial or not open_sections else choice.within_budget()
    nodes_again = [node for node in program.phase("forward") if node.name in chosen and not ops.is_view(node)]
    added = f"{sum(map(is_heavy, nodes_again))} of them products, adding {format_seconds(choice.seconds(chosen))}"
    context.record("recomputed", f"{len(nodes_again)} ops, {added}" if nodes_again else "nothing")
    if choice.peaks:
        summary = f"budget {format_bytes(context.budget_bytes)}, peak {format_bytes(choice.peak(chosen))}"
        tried = sorted((choice.seconds(names), peak) for names, peak in choice.peaks.items())
        context.record("memory", summary, ", ".join(f"+{format_seconds(s)} for {format_bytes(b)}" for s, b in tried))
    return choice.candidate(chosen)


class _Choice:
    """What to compute again in the sections that are left to `"auto"`. A choice is a set of names."""

    def __init__(
        self, program: Program, least: frozenset[str], sections: list[tuple[fx.Node, ...]], context: Context
    ) -> None:
        self.least, self._sections, self._context = least, sections, context
        self._problems = [Problem(program, nodes, context.costs, lambda node: True) for nodes in sections]
        self._leanest = self._names([problem.leanest() for problem in self._problems])
        self._graphs = {names: recomputing(program, names).graph for names in {least, self._leanest}}
        # Other ranks and longer batches may recompute more, so weights must arrive early enough for the leanest choice.
        self._program = replace(program, extremes=(program, replace(program, graph=self._graphs[self._leanest])))
        self.peaks: dict[frozenset[str], int] = {}

    def _names(self, options: list[Option]) -> frozenset[str]:
        return self.least.union(*(problem.named(each) for problem, each in zip(self._problems, options, strict=True)))

    def candidate(self, names: frozenset[str]) -> Program:
        graph = self._graphs.get(names) or recomputing(self._program, names).graph
        return replace(self._program, graph=graph, recomputed=names)

    def peak(self, names: frozenset[str]) -> int:
        if names not in self.peaks:
            self.peaks[names] = self._context.profile(self.candidate(names)).peak_bytes
        return self.peaks[names]

    def seconds(self, names: frozenset[str]) -> float:
        return sum(self._context.costs.node_seconds(node) for node in self._program.nodes if node.name in names)

    def within_budget(self) -> frozenset[str]:
        """The quickest choice found that fits, or else the one with the lowest peak."""
        baseline, budget = self._context.profile(self.candidate(self.least)), self._context.budget_bytes
        self.peaks[self.least] = baseline.peak_bytes
        if baseline.peak_bytes <= budget:
            return self.least

        def within(limit: int) -> frozenset[str] | None:
            options = meet_budget(self._problems, baseline, limit, lambda options: self.peak(self._names(options)))
            return None if options is None else self._names(options)

        if (found := within(budget)) is not None:
            return found
        # Dropping the most is not always the lowest peak, since a whole block then comes back at once.
        cheap = [Problem(self._program, nodes, self._context.costs, _is_cheap) for nodes in self._sections]
        selective = self.least.union(*(each.named(each.leanest()) for each in cheap))
        found = min((self.least, self._leanest, selective), key=self.peak)
        while (lower := within(self.peak(found) - 1)) is not None:
            found = lower
        return found


def _fits_easily(program: Program, context: Context) -> bool:
    """Spares the work where no budget was given and twice the unsharded step would fit. Equal on all ranks."""
    if context.strategy.memory_budget is not None:
        return False
    unsharded = replace(program, partition=None, expected_results=frozenset(program.placeholders("tangent")))
    return 2 * Profile(unsharded, context.costs).peak_bytes <= context.budget_bytes


def _is_cheap(node: fx.Node) -> bool:
    """Not a collective, a fused attention or a product with a weight. Unfused attention's scores are."""
    if node.target in ops.STARTS or is_attention(node):
        return False
    return not is_heavy(node) or ops.name_of(node) in ("bmm", "baddbmm")


def _sections(program: Program, context: Context) -> Iterator[tuple[str, tuple[fx.Node, ...]]]:
    """The runs of forward that may recompute, each with its mode. An override's module is a block of its own."""
    strategy = context.strategy
    for section in sections_of(program):
        for (mode, scope), run in groupby(
            section.nodes, lambda node: setting(strategy, "recompute", facts(node).module)
        ):
            if mode != "none" and (mode != "full" or section.is_block or scope is not None):
                yield mode, tuple(run)
