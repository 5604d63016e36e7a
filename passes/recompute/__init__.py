"""Drop values after forward and compute them again in backward.

Before:  h = gelu(a); y = mm(h, w); ...; dw = mm(t(h), dy)
After:   h = gelu(a); y = mm(h, w); ...; h_again = gelu(a); dw = mm(t(h_again), dy)

Results stay the same to the bit: a repeated random op draws the same numbers, and buffers are updated once. The pass
does its best to meet the budget and never refuses; whoever runs the program checks its peak.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby

from torch import fx

from autopar.cost_models.compute import is_attention, is_heavy
from autopar.ir import ops
from autopar.ir.blocks import stretches_of
from autopar.ir.facts import facts
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.program import Program
from autopar.passes.bucket_communication import bucketed, choose_schedule
from autopar.passes.context import Context
from autopar.passes.offload import leanest_paging
from autopar.passes.recompute.budget import meet_budget
from autopar.passes.recompute.frontier import Option, Problem
from autopar.passes.recompute.rewrite import recomputing
from autopar.strategy import setting


def recompute(program: Program, context: Context) -> Program:
    if not program.trains or not program.is_traced:
        return program
    strategy, costs, budget = context.strategy, context.costs, context.budget_bytes
    modes = {strategy.recompute, *(each.get("recompute", "none") for each in strategy.overrides.values())}
    if modes == {"none"} or (modes <= {"none", "auto"} and _fits_easily(program, context)):
        context.record("recomputed", "nothing")
        return program
    fixed: set[str] = set()
    problems: list[Problem] = []
    stretches = list(_stretches(program, context))
    for mode, nodes in stretches:
        problem = Problem(program, nodes, costs, _is_cheap if mode == "selective" else lambda node: True)
        if mode == "auto":
            problems.append(problem)
        else:
            fixed |= problem.named(problem.leanest() if mode == "selective" else problem.everything())

    def names(options: list[Option]) -> frozenset[str]:
        return frozenset(fixed).union(*(problem.named(each) for problem, each in zip(problems, options, strict=True)))

    least, leanest = frozenset(fixed), names([problem.leanest() for problem in problems])
    # Other ranks and longer batches may recompute more, so weights are gathered early enough for the leanest choice.
    schedule = context.settled.schedule or choose_schedule(program, recomputing(program, leanest), context.for_later())
    program = replace(program, schedule=schedule)

    def finished(chosen: frozenset[str]) -> Program:
        return leanest_paging(bucketed(recomputing(program, chosen), schedule), strategy)

    @cache
    def peak(chosen: frozenset[str]) -> int:
        return costs.profile(finished(chosen)).peak_bytes

    chosen = least if context.settled.recomputed is None else context.settled.recomputed
    if context.settled.recomputed is None and problems and peak(least) > budget:
        baseline = costs.profile(finished(least))

        def within(limit: int) -> frozenset[str] | None:
            options = meet_budget(problems, baseline, limit, lambda options: peak(names(options)))
            return None if options is None else names(options)

        if (found := within(budget)) is None:
            # Dropping the most is not always the lowest peak, since a whole block then comes back at once.
            cheap = [Problem(program, nodes, costs, _is_cheap) for mode, nodes in stretches if mode == "auto"]
            found = min((least, leanest, least.union(*(each.named(each.leanest()) for each in cheap))), key=peak)
            while (lower := within(peak(found) - 1)) is not None:
                found = lower
        chosen = found
    _record(program, chosen, context)
    if problems:
        context.record(
            "memory",
            f"budget {format_bytes(budget)}, peak {format_bytes(peak(chosen))}",
            f"with the least recomputed {format_bytes(peak(least))}",
        )
    return replace(recomputing(program, chosen), recomputed=chosen)


def _fits_easily(program: Program, context: Context) -> bool:
    """Spares the work where no budget was given and twice the unsharded step would fit. Equal on all ranks."""
    unsharded = replace(program, partition=None)
    return (
        context.strategy.memory_budget is None
        and 2 * context.costs.profile(unsharded).peak_bytes <= context.budget_bytes
    )


def _is_cheap(node: fx.Node) -> bool:
    """Not a collective, a fused attention or a product with a weight. Unfused attention's scores are."""
    if node.target in ops.STARTS or is_attention(node):
        return False
    return not is_heavy(node) or ops.name_of(node) in ("bmm", "baddbmm")


def _stretches(program: Program, context: Context) -> Iterator[tuple[str, tuple[fx.Node, ...]]]:
    """The runs of forward that may recompute, each with its mode. An override's module is a block of its own."""
    strategy = context.strategy
    for stretch in stretches_of(program, is_heavy):
        for (mode, scope), run in groupby(
            stretch.nodes, lambda node: setting(strategy, "recompute", facts(node).module)
        ):
            if mode != "none" and (mode != "full" or stretch.is_block or scope is not None):
                yield mode, tuple(run)


def _record(program: Program, chosen: frozenset[str], context: Context) -> None:
    nodes = [node for node in program.phase("forward") if node.name in chosen and not ops.is_view(node)]
    seconds = sum(map(context.costs.node_seconds, nodes))
    summary = f"{len(nodes)} ops, {sum(map(is_heavy, nodes))} of them products, adding {format_seconds(seconds)}"
    context.record("recomputed", summary if nodes else "nothing")
