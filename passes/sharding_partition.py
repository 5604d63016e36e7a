"""Give every parameter's gradient and optimizer state, and at stage 3 its weight, an owner.

Before:  w0 w1 w2 w3 w4, all on every rank
After:   [w0 w1] on rank 0; [w2 w3 w4] on rank 1          whole tensors
         [w0 w1 w2] [w3 w4], each cut into equal shares   "even"

Afterwards every parameter is in exactly one segment. The graph is unchanged.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from autopar.ir.collectives import Collective
from autopar.ir.listing import format_bytes
from autopar.ir.program import Program
from autopar.ir.sharding import EVERYONE, Partition, Segment, pack
from autopar.passes.bucket_sizes import candidate_sizes, runs_within
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.passes.offload.chunks import in_chunks, tier_of
from autopar.strategy import setting

UNBALANCED = 1.1
"""The heaviest rank's load over the mean, above which whole tensors balance badly."""


@compiler_pass(
    after="pipeline_split",
    needs=("splits", "cut"),
    settles={"partition": "model"},
    reports={"zero": "ZeRO stage", "chunks": "chunks cut to"},
)
def sharding_partition(program: Program, context: Context) -> Program:
    partition = context.settled.partition or in_chunks(_choose(program, context), program, context)
    if program.mesh.index("tp", program.rank):
        segments = tuple(replace(each, bucket=program.refit(each.bucket)) for each in partition.segments)
        partition = replace(partition, segments=segments)
    return replace(program, partition=partition)


def _choose(program: Program, context: Context) -> Partition:
    """Whole tensors spare any optimizer a gather, so they are cut only to lighten the heaviest rank by a tenth."""
    kind = context.strategy.partition
    if program.experts and program.mesh.size("expert_shard") > 1:
        context.record("partition", "even, since experts are sharded too")
        return _even(program, context)
    if program.mesh.size("shard") == 1:
        return _whole(program, context, "construction" if kind == "auto" else kind)
    kinds = dict.fromkeys(("construction" if kind in ("auto", "even") else kind, "construction", "greedy"))
    wholes = {each: _whole(program, context, each) for each in kinds}
    shares = {each.kind: each.imbalance for each in wholes.values()} | {"even": 1.0}
    if kind == "auto":
        kind = "construction" if shares["construction"] <= UNBALANCED * shares["even"] else "even"
    partition = _even(program, context) if kind == "even" else wholes[kind]
    if kind == "even" and context.strategy.partition == "auto":
        places = wholes["construction"].places
        partition = replace(partition, uncut_owners=tuple(places[each][0].bucket.owner for each in sorted(places)))
    mean_bytes = sum(_loads(program, context)) / (program.mesh.size("shard") * program.mesh.size("pp"))
    weighed = "; ".join(f"{name} {format_bytes(share * mean_bytes)}" for name, share in shares.items())
    summary = f"{kind}, {len(partition.segments)} segments, heaviest rank {partition.imbalance:.2f} x the mean"
    context.record("partition", summary, f"its sharded state: {weighed}")
    return partition


def _zeros(program: Program, context: Context) -> list[int]:
    """Experts are sharded over the ranks of the shard group that have the same ones, if there are several."""
    mesh, zeros = program.mesh, []
    for index, each in enumerate(program.parameters):
        zero = setting(context.strategy, "zero", each.name.rpartition(".")[0])[0]
        is_expert = index in program.experts
        zeros.append(max(zero, is_expert) if mesh.size("expert_shard" if is_expert else "shard") > 1 else 0)
    return [int(each) for each in zeros]


def _loads(program: Program, context: Context) -> list[int]:
    """The bytes that owning each parameter adds to a rank."""
    loads = []
    for parameter, zero in zip(program.parameters, _zeros(program, context), strict=True):
        state = context.costs.optimizer.state_numel(parameter.shape) * parameter.dtype.itemsize
        # A frozen weight counts a little, so that it too is spread in case it is unfrozen later.
        frozen = parameter.nbytes if zero == 3 else parameter.nbytes >> 16
        loads.append(frozen * (zero == 3) + parameter.nbytes + state if parameter.trainable else frozen)
        loads[-1] *= zero > 0
    return loads


def _whole(program: Program, context: Context, kind: str) -> Partition:
    ranks = program.mesh.size("shard")
    order = first_use_order(program) if kind == "use" else list(range(len(program.parameters)))
    loads = _loads(program, context)
    held: dict[int, list[int]] = {}
    for index in order:
        for place in program.holders(index):
            held.setdefault(place, []).append(index)
    owners: dict[int, int] = {}
    imbalance = 1.0
    for _, indices in sorted(held.items()):
        proposed = (greedy_owners if kind == "greedy" else contiguous_owners)([loads[each] for each in indices], ranks)
        totals = [0] * ranks
        for index, owner in zip(indices, proposed, strict=True):
            # A weight that pipeline stages share has one owner on all of them, so that its gradients can be added.
            totals[owners.setdefault(index, owner)] += loads[index]
        imbalance = max(imbalance, max(totals) * ranks / (sum(totals) or 1))
    segments = [
        _segment(program, list(run), zero, owner)
        for zero, alike in _alike(program, context, order)
        for owner, run in (groupby(alike, owners.__getitem__) if zero else [(EVERYONE, iter(alike))])
    ]
    return Partition(kind, tuple(segments), imbalance)


def _even(program: Program, context: Context) -> Partition:
    """Cut each bucket, not the model as a whole: then one reduce-scatter or all-gather serves it in place."""

    groups = list(_alike(program, context, range(len(program.parameters))))

    def segments(limit: int) -> tuple[Segment, ...]:
        return tuple(
            _segment(program, run, zero, None) for zero, alike in groups for run in runs_within(program, alike, limit)
        )

    def seconds(limit: int) -> float:
        runs = (run for zero, alike in groups if zero for run in runs_within(program, alike, limit))
        calls = Counter(sum(program.parameters[index].nbytes for index in run) for run in runs)
        gathers = {Collective("all_gather", "shard", nbytes): count for nbytes, count in calls.items()}
        return sum(2 * count * context.costs.collective_seconds(call, program) for call, count in gathers.items())

    sizes = candidate_sizes(program, context.strategy, cuts=True)
    limit = context.choose(
        "bucket size", {each: seconds(each) for each in sizes}, {each: format_bytes(each) for each in sizes}
    )
    return Partition("even", segments(limit), 1.0, limit)


def _alike(program: Program, context: Context, order: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """The parameters that can share a buffer, with their stage."""
    groups: dict[tuple[object, ...], list[int]] = {}
    zeros = _zeros(program, context)
    for index in order:
        parameter = program.parameters[index]
        # The gradients of weights that tensor parallelism replicates may come last, and would hold up a mixed bucket.
        kind: tuple[object, ...] = (
            zeros[index],
            parameter.dtype,
            parameter.working_dtype,
            parameter.trainable,
            index in program.splits,
        )
        kind += (index in program.experts,)
        groups.setdefault(
            (*kind, tier_of(program, context, index), program.cut and program.cut.homes[index]), []
        ).append(index)
    return ((zeros[group[0]], group) for group in groups.values())


def _segment(program: Program, run: list[int], zero: int, owner: int | None) -> Segment:
    numels = {index: program.parameters[index].numel for index in run}
    first = program.parameters[run[0]]
    ep = program.mesh.size("ep") if run[0] in program.experts else 1
    bucket = pack(numels, first.dtype, owner if zero else EVERYONE, program.mesh.size("shard"), ep)
    return Segment(bucket, zero, first.working_dtype)


def first_use_order(program: Program) -> list[int]:
    indices = {node: index for index, node in program.placeholders("parameter").items()}
    used = (indices[each] for node in program.nodes for each in node.all_input_nodes if each in indices)
    return list(dict.fromkeys((*used, *range(len(program.parameters)))))


def contiguous_owners(loads: Sequence[int], ranks: int) -> list[int]:
    """One contiguous run per rank, the heaviest as light as possible, and no rank empty while another has two."""
    totals = [0, *accumulate(loads)]

    def cuts(limit: int) -> list[int]:
        stops = [0]
        for remaining in reversed(range(ranks)):
            fullest = bisect_right(totals, totals[stops[-1]] + limit) - 1
            stops.append(min(fullest, max(stops[-1] + 1, len(loads) - remaining)))
        return stops

    low, high = max(loads, default=0), totals[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if cuts(middle)[-1] == len(loads) else (middle + 1, high)
    stops = cuts(low)
    return [rank for rank in range(ranks) for _ in range(stops[rank], stops[rank + 1])]


def greedy_owners(loads: Sequence[int], ranks: int) -> list[int]:
    """Each tensor in turn to the least loaded rank. Neighbours end up apart, which breaks up buckets."""
    totals, owners = [0] * ranks, []
    for load in loads:
        owners.append(totals.index(min(totals)))
        totals[owners[-1]] += load
    return owners
