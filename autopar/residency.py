"""Decide for all ranks which chunks the budget lets stay on the device, and reserve space for the others."""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace

from autopar.agreement import Agreement
from autopar.cost_models.offload import chunk_states
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.ir.sharding import Partition, pack
from autopar.passes.bucket_communication import bucketed
from autopar.passes.offload import leanest_paging
from autopar.passes.offload.chunks import CHUNK_SIZE
from autopar.passes.order import Outcome
from autopar.planner.resolve import Resolution
from autopar.runtime.offload_space import in_pages
from autopar.runtime.offload_store import Store, open_stores
from autopar.strategy import offload_tiers, timetable

# Without a trace the activations are unknown, so model state may take only this share of the budget.
_STATE_SHARE_UNTRACED = 0.5


def wants_residency(resolution: Resolution) -> bool:
    partition = resolution.settled.partition
    return resolution.strategy.memory_budget is not None and partition is not None and partition.is_offloaded


def with_finest_chunks(resolution: Resolution) -> Resolution:
    """For a budget that the chosen chunk size does not meet: a chunk per tensor has the lowest peak."""
    partition, segments = resolution.settled.partition, []
    assert partition
    for segment in partition.segments:
        whole = segment.bucket
        singles = (pack({each.parameter: each.numel}, whole.dtype, whole.owner, 1) for each in whole.slots)
        is_split = segment.offload and whole.owner is not None
        segments += [replace(segment, bucket=each) for each in singles] if is_split else [segment]
    decisions = {
        name: tuple(
            replace(each, choice="one tensor, to meet the budget") if each.subject == CHUNK_SIZE else each
            for each in made
        )
        for name, made in resolution.decisions.items()
    }
    settled = replace(resolution.settled, partition=replace(partition, segments=tuple(segments)))
    return replace(resolution, settled=settled, decisions=decisions)


def with_resident_chunks(agreement: Agreement, stages: list[list[Outcome]]) -> Resolution:
    """`stages` has this rank's programs with every chunk offloaded: of the example inputs, or else the skeleton."""
    resolution, settled = agreement.resolution, agreement.resolution.settled
    assert settled.partition
    order = _keeping_order(settled.partition, stages[0][-1].program)

    def stage_fits(outcomes: list[Outcome], count: int) -> bool:
        bucketing = [each.name for each in outcomes].index("bucket_communication")
        program, schedule = outcomes[bucketing - 1].program, outcomes[bucketing].program.schedule
        assert program.partition and schedule
        kept = bucketed(replace(program, partition=_keeping(program.partition, order[:count])), schedule)
        peak_bytes = resolution.costs(program).profile(leanest_paging(kept, resolution.strategy)).peak_bytes
        return peak_bytes <= agreement.budget_bytes * (1 if program.is_traced else _STATE_SHARE_UNTRACED)

    def fits(count: int) -> bool:
        return all(stage_fits(each, count) for each in stages)

    def most() -> int:
        return len(order) if fits(len(order)) else bisect_left(range(1, len(order)), True, key=lambda n: not fits(n))

    count = -agreement.world.maximum("choosing what to offload", lambda: -most())
    return replace(resolution, settled=replace(settled, partition=_keeping(settled.partition, order[:count])))


def _keeping_order(partition: Partition, program: Program) -> list[int]:
    """The chunks, so that any leading run spares all ranks a like share. Nothing could hide the first ones' fetch."""
    teams = {
        chunk: (segment.bucket.owner, program.holders(segment.bucket.slots[0].parameter))
        for chunk, segment in enumerate(partition.segments)
        if segment.offload
    }
    totals, seen, shares = Counter[object](), Counter[object](), {}
    for chunk, team in teams.items():
        totals[team] += partition.segments[chunk].bucket.nbytes
    for chunk, team in teams.items():
        seen[team] += partition.segments[chunk].bucket.nbytes
        shares[chunk] = seen[team] / (totals[team] or 1)
    return sorted(shares, key=shares.__getitem__)


def _keeping(partition: Partition, chunks: list[int]) -> Partition:
    kept = set(chunks)
    segments = (replace(each, offload=None) if i in kept else each for i, each in enumerate(partition.segments))
    return replace(partition, segments=tuple(segments))


def reserved_stores(agreement: Agreement, placed: Program, traced: list[Program]) -> dict[str, Store]:
    """With space for this rank's chunks and the block inputs of `traced`. If one rank has none, all raise."""
    resolution, world = agreement.resolution, agreement.world
    needed = dict.fromkeys(sorted(offload_tiers(resolution.strategy)), 0)
    if not needed:
        return {}
    assert placed.partition
    optimizer = resolution.costs(placed).optimizer
    for chunk, state in chunk_states(placed, optimizer, world.index("shard")).items():
        segment = placed.partition.segments[chunk]
        assert segment.offload
        # Each block is padded to whole pages, and a gradient and each tensor of state may be one.
        blocks = 2 + (1 + optimizer.copies) * len(segment.bucket.slots)
        needed[segment.offload] += state.total_bytes + blocks * in_pages(1)
    in_flight = timetable(resolution.strategy).in_flight(world.mesh.index("pp", world.rank))
    for program in traced:
        sizes = resolution.costs(program).sizes
        for node in program.calls(ops.evict_input):
            needed[ops.literal(node)] += in_flight * in_pages(sizes(facts(ops.operand(node)).value.nbytes))
    stores: dict[str, Store] = {}
    folder = resolution.strategy.offload_dir
    world.together("reserving space for offload", lambda: stores.update(open_stores(needed, world.device, folder)))
    return stores
