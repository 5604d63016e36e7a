"""Which chunks the budget lets stay on the device. That is the same on all ranks, so it is part of the partition."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

from autopar.ir.pipeline import Cut
from autopar.ir.sharding import Partition, pack


def with_finest_chunks(partition: Partition) -> Partition:
    """For a budget that the chosen chunk size does not meet: a chunk per tensor has the lowest peak."""
    segments = []
    for segment in partition.segments:
        whole = segment.bucket
        if segment.offload and whole.owner is not None:
            singles = (pack({slot.parameter: slot.numel}, whole.dtype, whole.owner, 1) for slot in whole.slots)
            segments += [replace(segment, bucket=single) for single in singles]
        else:
            segments.append(segment)
    return replace(partition, segments=tuple(segments))


def with_resident_chunks(
    partition: Partition, cut: Cut | None, fits: Callable[[Partition], bool], lowest: Callable[[Callable[[], int]], int]
) -> Partition:
    """`partition` has every chunk offloaded. `lowest` runs a search, and takes the lowest of the ranks' results."""
    order = _keeping_order(partition, cut)

    def keeping(count: int) -> Partition:
        kept = set(order[:count])
        segments = (replace(each, offload=None) if i in kept else each for i, each in enumerate(partition.segments))
        return replace(partition, segments=tuple(segments))

    def most() -> int:
        if fits(keeping(len(order))):
            return len(order)
        return bisect_left(range(1, len(order)), True, key=lambda count: not fits(keeping(count)))

    return keeping(lowest(most))


def _keeping_order(partition: Partition, cut: Cut | None) -> list[int]:
    """The chunks, so that any leading run spares all ranks a like share. Nothing could hide the first ones' fetch."""
    teams = {
        chunk: (segment.bucket.owner, cut and cut.homes[segment.bucket.slots[0].parameter])
        for chunk, segment in enumerate(partition.segments)
        if segment.offload
    }
    totals, seen, shares = Counter[Hashable](), Counter[Hashable](), {}
    for chunk, team in teams.items():
        totals[team] += partition.segments[chunk].bucket.nbytes
    for chunk, team in teams.items():
        seen[team] += partition.segments[chunk].bucket.nbytes
        shares[chunk] = seen[team] / (totals[team] or 1)
    return sorted(shares, key=shares.__getitem__)
