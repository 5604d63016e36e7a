"""What each start node asks of the network, in terms that the verifier and the cost model share."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Size, TensorType, facts
from autopar.ir.mesh import SPLITTING_AXES, Axis, Mesh
from autopar.ir.program import Program
from autopar.ir.sharding import Bucket

Kind: TypeAlias = Literal["all_reduce", "reduce_scatter", "all_gather", "reduce", "broadcast", "all_to_all"]


@dataclass(frozen=True)
class Collective:
    kind: Kind
    axis: Axis
    nbytes: Size
    """Of the whole buffer: the input of a reduce-scatter, the output of an all-gather, one rank's in an all-to-all."""
    root: int | None = None


def gather_of(bucket: Bucket) -> Collective:
    return Collective(
        "all_gather" if bucket.owner is None else "broadcast", bucket.shard_axis, bucket.nbytes, bucket.owner
    )


def reduction_of(bucket: Bucket) -> Collective:
    return Collective(
        "reduce_scatter" if bucket.owner is None else "reduce", bucket.shard_axis, bucket.nbytes, bucket.owner
    )


def replica_sum_of(bucket: Bucket, mesh: Mesh, rank: int) -> Collective:
    share = bucket.share(*mesh.place("shard", rank))
    return Collective("all_reduce", bucket.replica_axis, len(share) * bucket.dtype.itemsize)


def collective(program: Program, start: fx.Node, rank: int) -> Collective:
    """What `rank` contributes to a start node. One of no bytes is skipped by its whole group."""
    if start.target is ops.start_resplit:
        nbytes = TensorType(tuple(ops.literal(start, 1)), facts(start).value.dtype).nbytes
        return Collective("all_to_all", ops.axis_of(start), nbytes // program.mesh.size(ops.axis_of(start)))
    if start.target not in ops.BUCKET_STARTS:
        whole = start if start.target is ops.start_all_gather else ops.operand(start)
        return Collective(ops.name_of(start).removeprefix("start_"), ops.axis_of(start), facts(whole).value.nbytes)  # type: ignore[arg-type]
    assert program.schedule
    if start.target is ops.start_gather:
        return gather_of(program.schedule.weights[ops.literal(start)])
    bucket = program.schedule.gradients[ops.literal(start)]
    return reduction_of(bucket) if start.target is ops.start_reduce else replica_sum_of(bucket, program.mesh, rank)


def pairs_up(call: Collective, mesh: Mesh, backend: str) -> bool:
    """Whether the collective is lowered to paired sends and receives.

    Gloo's reduce-scatter is an all-reduce underneath, twice the bytes, and its all-gather and reduce are slow. In a
    large group, though, a root that talks to every peer is slower still and needs a buffer for each.
    """
    if call.kind == "all_reduce":
        return backend == "gloo" and call.axis in SPLITTING_AXES and mesh.size(call.axis) == 2
    return backend == "gloo" and (call.root is None or mesh.size(call.axis) <= 4)
