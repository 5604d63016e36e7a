"""The bytes, time and scratch memory of one collective, as each backend runs it."""

import sympy

from autopar.cost_models.hardware import Cluster
from autopar.ir.collectives import Collective, pairs_up
from autopar.ir.facts import Size
from autopar.ir.mesh import Mesh


def sent_bytes(call: Collective, mesh: Mesh) -> sympy.Expr:
    """What a rank of the group sends, on average."""
    ranks = mesh.size(call.axis)
    return sympy.Rational((2 if call.kind == "all_reduce" else 1) * (ranks - 1), ranks) * call.nbytes


def seconds(call: Collective, mesh: Mesh, cluster: Cluster) -> sympy.Expr:
    ranks, link = mesh.size(call.axis), cluster.link(mesh, call.axis)
    if ranks == 1 or call.nbytes == 0:
        return sympy.Integer(0)
    if call.root is None:
        busiest = sent_bytes(call, mesh)
    else:
        # All of it passes through the root's link: once along a ring, or once per peer.
        busiest = sympy.sympify(call.nbytes) * (ranks - 1 if pairs_up(call, mesh, cluster.backend) else 1)
    # NCCL turns to trees where a ring's latency would show, so only gloo pays for every rank.
    depth = (ranks - 1).bit_length() if cluster.backend == "nccl" else ranks - 1
    hops = (2 if call.kind == "all_reduce" else 1) * depth
    return link.latency_seconds + hops * link.hop_seconds + busiest / link.bytes_per_second


def scratch_bytes(call: Collective, mesh: Mesh, rank: int, backend: str) -> Size:
    """Buffers that live from start to wait: a sum made of paired sends receives each peer's part separately."""
    ranks = mesh.size(call.axis)
    # Activations are split along an inner dimension, so they are packed rank by rank first.
    packed = call.nbytes if call.axis == "tp" and call.kind != "all_reduce" else 0
    if not pairs_up(call, mesh, backend):
        return packed
    if call.root is None:
        return packed + (call.nbytes // ranks * (ranks - 2) if call.kind == "reduce_scatter" else 0)
    return call.nbytes * (ranks - 1) if call.kind == "reduce" and call.root == mesh.index(call.axis, rank) else 0
