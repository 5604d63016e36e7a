"""Bring offloaded chunks to the device just before they are needed, and send away what is not needed soon.

Before:  h = mm(x, w0); y = mm(h, w1); ...; dh = mm(dy, t(w1)); ...; keep_gradients(g1)
After:   start_fetch(1); h = mm(x, chunk_weight(fetched(0))); evict(0); ...; evict_input(h); ...
         start_fetch(0); start_fetch_input(h); dh = mm(dy, t(chunk_weight(fetched(1)))); evict(1); evict_gradients(g1)

Afterwards no op reads an offloaded weight but through a fetch. The collectives of forward and backward stay as they
are, so each rank and each trace may page in its own way.
"""

from dataclasses import replace

import numpy as np

from autopar.cost_models.offload import chunk_states
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.listing import format_bytes
from autopar.ir.program import Program
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.passes.offload.rewrite import rewrite
from autopar.passes.offload.uses import Uses, Visit, chunk_type, find_uses
from autopar.strategy import offload_tiers


@compiler_pass(after="bucket_communication", needs=("partition", "schedule"))
def offload(program: Program, context: Context) -> Program:
    if not offload_tiers(context.strategy):
        return program
    uses = find_uses(program, context.strategy)
    paged = rewrite(program, uses, uses.visits)
    # A pipeline has several forwards outstanding, and each would hold what it keeps for its backward.
    has_room = context.strategy.memory_budget is not None and not context.is_trial
    if has_room and program.mesh.size("pp") == 1 and uses.visits and not program.repeats:
        roomier = rewrite(program, uses, _within_budget(program, paged, uses, context))
        paged = roomier if context.profile(roomier).peak_bytes <= context.budget_bytes else paged
    _record(paged, context)
    return paged


def _within_budget(program: Program, leanest: Program, uses: Uses, context: Context) -> list[Visit]:
    """Keep a tensor between two uses wherever there is room, nearest next use first.

    What is left out is thus what Belady's rule would evict: of all that compete for room, the farthest next use.
    """
    profile, sizes = context.profile(leanest), context.costs.sizes
    room = context.budget_bytes - profile.live_bytes
    # The profile leaves out views and what the loss does not need, so those take the place of the node before.
    places = (profile.positions.get(node.name, 0) if node not in uses.shown else 0 for node in uses.nodes)
    place = np.maximum.accumulate(np.fromiter(places, np.int64))
    visits: list[Visit] = []
    latest: dict[object, Visit] = {}
    for visit in sorted(uses.visits, key=lambda each: each.first):
        subject, earlier = visit.subject, latest.get(visit.subject)
        if isinstance(subject, int):
            nbytes, since = sizes(chunk_type(program, subject).nbytes), earlier.last if earlier else None
        else:
            nbytes, since = sizes(facts(subject).value.nbytes), earlier.last if earlier else uses.idle_from[subject]
        idle = room[:0] if since is None else room[place[since] : place[visit.start] + 1]
        if since is None or (idle < nbytes).any():
            latest[subject] = replace(visit)
            visits.append(latest[subject])
        else:
            idle -= nbytes
            if earlier:
                earlier.last = visit.last
    return visits


def _record(program: Program, context: Context) -> None:
    assert program.partition
    index = program.mesh.index("shard", program.rank)
    states = chunk_states(program, context.costs.optimizer, index)
    for tier in sorted(offload_tiers(context.strategy)):
        own = [state for chunk, state in states.items() if program.partition.segments[chunk].offload == tier]
        largest = format_bytes(max((each.weight_bytes for each in own), default=0))
        total = format_bytes(sum(each.total_bytes for each in own))
        summary = f"{total} of model state in {len(own)} chunks with up to {largest} of weights"
        context.record(tier, summary if own else "no model state")
    fetches, inputs = (len(program.calls(op)) for op in (ops.start_fetch, ops.evict_input))
    context.record("paging", f"{fetches} fetches of chunks, {inputs} saved block inputs")
