"""Move gradients and weights between data-parallel ranks in flat buckets, behind compute.

Before:  y = mm(x, w1); ...; gradient(g2); gradient(g1); gradient(g0)
After:   start_gather(next); w1 = weight(wait(this)); y = mm(x, w1); ...     stage 3, and again in backward
         write(g2); write(g1); start_reduce([g1 g2] -> rank 1); ...; wait
         update: start_gather([w1 w2] from rank 1); wait                     stages 1 and 2

Afterwards every gradient is in exactly one bucket, and all ranks start buckets in one order, whatever they traced.
"""

from dataclasses import replace

from autopar.ir.listing import format_bytes
from autopar.ir.program import Program
from autopar.ir.sharding import Schedule
from autopar.passes.bucket_communication.placement import Timing, schedule_for
from autopar.passes.bucket_communication.rewrite import rewrite
from autopar.passes.bucket_sizes import candidate_sizes
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass


@compiler_pass(after="overlap", needs=("partition",), settles={"schedule": "kind of call"})
def bucket_communication(program: Program, context: Context) -> Program:
    timing = Timing(program)
    schedule = context.settled.schedule or _remembered_schedule(program, timing, context)
    weights, gradients = (tuple(map(program.refit, each)) for each in (schedule.weights, schedule.gradients))
    schedule = replace(schedule, weights=weights, gradients=gradients)
    return replace(program, graph=rewrite(program, schedule, timing), schedule=schedule, extremes=None)


def _remembered_schedule(program: Program, timing: Timing, context: Context) -> Schedule:
    """The candidates that earlier passes try out all have one."""
    if program.extremes is None:
        return _choose_schedule(program, timing, timing, context)
    if (key := ("schedule", id(program.extremes))) not in context.memo:
        plain, leanest = program.extremes
        priced = Timing(plain)
        schedule = _choose_schedule(plain, priced, priced if leanest is plain else Timing(leanest), context)
        context.memo[key] = (schedule, tuple(context.decisions), program.extremes)
    schedule, context.decisions[:], _ = context.memo[key]
    return schedule


def _choose_schedule(program: Program, timing: Timing, order: Timing, context: Context) -> Schedule:
    """The size is priced on `timing`, so that what is recomputed never changes how gradients are summed."""
    schedule = schedule_for(program, order, _choose_size(program, timing, context))
    if program.mesh.size("dp") == 1:
        return schedule
    regathers = sum(kind == "gather" for kind, _ in schedule.backward)
    gathers = f", {len(schedule.forward)} gathers in forward and {regathers} in backward" if schedule.forward else ""
    context.record("buckets", f"{len(schedule.gradients)} of gradients{gathers}")
    return schedule


def _choose_size(program: Program, timing: Timing, context: Context) -> int:
    assert program.partition
    if program.partition.bucket_bytes is not None:
        return program.partition.bucket_bytes
    if program.mesh.size("dp") == 1:
        return 0  # Nothing travels, and a buffer per tensor is allocated no earlier than eager would.
    sizes = candidate_sizes(program, context.strategy)
    if len(sizes) == 1:
        return context.choose("bucket size", {sizes[0]: 0.0}, {sizes[0]: format_bytes(sizes[0])})
    seconds = {each: timing.step_seconds(schedule_for(program, timing, each), context.costs) for each in sizes}
    if context.costs.cluster.backend == "gloo":
        # Each collective takes its time from the cores, so a tie is judged on what they add and not on the whole step.
        seconds = {each: total - timing.elapsed(context.costs)[-1] for each, total in seconds.items()}
    return context.choose("bucket size", seconds, {each: format_bytes(each) for each in sizes})
