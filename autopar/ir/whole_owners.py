"""Which rank updates a tensor whole, for an optimizer that cannot work on pieces.

The runtime and the cost model both derive it from here, so the predicted bytes of state are the real ones.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import TypeAlias

from autopar.ir.mesh import Axis, Mesh
from autopar.ir.sharding import Partition, Segment

Owner: TypeAlias = tuple[tuple[Axis, int], ...]
"""A rank's index along each axis that divides the work. Along the others, every rank repeats it."""

_BALANCED = 1.02
_ROUNDS = 8


def needs_owner(segment: Segment, mesh: Mesh) -> bool:
    """Weights that `tp` replicates get an owner too, so that their state is held once."""
    return mesh.size("tp") > 1 or segment.bucket.owner is None or segment.bucket.ep > 1


def state_load(shape: Sequence[int], factored: bool) -> int:
    """The elements of one copy of a tensor's state. A factored optimizer keeps only row and column statistics."""
    if factored and len(shape) > 1:
        return math.prod(shape[:-2]) * (shape[-1] + shape[-2])
    return math.prod(shape)


def round_bytes(owned_bytes: int, largest_bytes: int) -> int:
    """How much of the weights that it owns a rank holds whole at a time."""
    return max(owned_bytes // _ROUNDS, largest_bytes)


def assign_owners(
    loads: Mapping[int, int], partition: Partition, mesh: Mesh, taken: Mapping[Owner, int]
) -> dict[int, Owner]:
    """Spread the parameters in `loads` over the ranks of one replica, which already carry `taken`."""
    owners: dict[int, Owner] = {}
    for is_sharded in (False, True):
        buckets = {index: partition.places[index][0].bucket for index in sorted(loads)}
        indices = [index for index, each in buckets.items() if (each.is_sharded or each.ep > 1) == is_sharded]
        if not indices:
            continue
        axes: list[Axis] = ["shard"] if is_sharded else []
        if mesh.size("tp") > 1:
            axes.append("tp")
        ranks = list(product(*([(axis, index) for index in range(mesh.size(axis))] for axis in axes)))
        chosen = _balanced(tuple(loads[index] for index in indices), tuple(taken.get(rank, 0) for rank in ranks))
        owners |= {index: ranks[number] for index, number in zip(indices, chosen, strict=True)}
    return owners


@lru_cache(maxsize=64)
def _balanced(loads: tuple[int, ...], taken: tuple[int, ...]) -> tuple[int, ...]:
    """The largest load first, each to the lightest rank. That can be a third off, so trades then mend it."""
    totals, held = list(taken), [list[int]() for _ in taken]
    lightest = sorted((total, rank) for rank, total in enumerate(totals))
    for item in sorted(range(len(loads)), key=lambda item: -loads[item]):
        rank = lightest[0][1]
        held[rank].append(item)
        totals[rank] += loads[item]
        heapq.heapreplace(lightest, (totals[rank], rank))
    goal = max(_BALANCED * sum(totals) / len(totals), *loads)
    while max(totals) > goal:
        heavy = totals.index(max(totals))
        peak, other, given, received = min(_trades(loads, held, totals, heavy), default=(totals[heavy], 0, (), ()))
        if peak >= totals[heavy]:
            break
        for source, target, items in ((heavy, other, given), (other, heavy, received)):
            for item in items:
                held[source].remove(item)
                held[target].append(item)
                totals[source] -= loads[item]
                totals[target] += loads[item]
    ranks = {item: rank for rank, items in enumerate(held) for item in items}
    return tuple(ranks[item] for item in range(len(loads)))


def _trades(
    loads: Sequence[int], held: list[list[int]], totals: list[int], heavy: int
) -> Iterator[tuple[int, int, tuple[int, ...], tuple[int, ...]]]:
    """Each move or swap from the heaviest rank: the larger of the two new totals, the other rank, and the items."""

    def offers(rank: int) -> dict[int, tuple[int, ...]]:
        return {0: ()} | {loads[item]: (item,) for item in held[rank]}

    own = offers(heavy)
    for other, total in enumerate(totals):
        for (out, given), (back, received) in product(own.items(), offers(other).items()):
            if 0 < out - back < totals[heavy] - total:
                yield max(totals[heavy] - out + back, total + out - back), other, given, received
