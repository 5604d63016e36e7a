"""Reserve the space that offload needs, before the model is touched."""

from autopar.cost_models.offload import chunk_states
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.planner.resolution import Resolution
from autopar.runtime.comm.world import World
from autopar.runtime.offload.space import in_pages
from autopar.runtime.offload.store import Store, open_stores
from autopar.strategy import offload_tiers, timetable


def reserved_stores(resolution: Resolution, world: World, placed: Program, traced: list[Program]) -> dict[str, Store]:
    """With space for this rank's chunks and the block inputs of `traced`. If one rank has none, all raise."""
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
