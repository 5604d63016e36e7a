"""Cut the segments of offloaded parameters into chunks. This belongs to the partition, since it fixes storages."""

from dataclasses import replace

from autopar.cost_models.model_state import model_state
from autopar.cost_models.offload import chunk_sizes, paging_seconds
from autopar.ir.listing import format_bytes
from autopar.ir.program import Program
from autopar.ir.sharding import Partition, Segment, pack
from autopar.passes.bucket_sizes import runs_within
from autopar.passes.context import Context
from autopar.strategy import setting


def tier_of(program: Program, context: Context, parameter: int) -> str | None:
    return setting(context.strategy, "offload", program.parameters[parameter].name.rpartition(".")[0])[0]


def in_chunks(partition: Partition, program: Program, context: Context) -> Partition:
    """Every chunk starts out offloaded. A segment that is cut among ranks is already of a bucket's size, and stays."""
    tiers = [tier_of(program, context, each.bucket.slots[0].parameter) for each in partition.segments]
    if not any(tiers):
        return partition
    is_free = any(tier and each.bucket.owner is not None for each, tier in zip(partition.segments, tiers, strict=True))
    tier = "disk" if "disk" in tiers else "cpu"
    limit_bytes = _choose_size(replace(program, partition=partition), context, tier) if is_free else 0
    segments: list[Segment] = []
    for segment, offload in zip(partition.segments, tiers, strict=True):
        bucket = segment.bucket
        if offload is None or bucket.owner is None:
            segments.append(replace(segment, offload=offload))
            continue
        for run in runs_within(program, bucket.parameters, limit_bytes):
            numels = {index: program.parameters[index].numel for index in run}
            chunk = pack(numels, bucket.dtype, bucket.owner, program.mesh.size("shard"), bucket.ep)
            segments.append(replace(segment, bucket=chunk, offload=offload))
    return replace(partition, segments=tuple(segments))


def _choose_size(program: Program, context: Context, tier: str) -> int:
    costs, strategy = context.costs, context.strategy
    state = model_state(program, costs.optimizer, 0)
    sizes = chunk_sizes(state, None if strategy.memory_budget is None else context.budget_bytes)
    seconds = {each: paging_seconds(state, costs.cluster, tier, strategy.micro_batches, each) for each in sizes}
    return context.choose("chunk size", seconds, {each: format_bytes(each) for each in sizes})
