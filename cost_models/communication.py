"""The bytes, time and scratch memory of one collective, as each backend runs it."""

from collections.abc import Hashable
from functools import lru_cache
from typing import get_args

import sympy

from autopar.cost_models.hardware import Cluster
from autopar.cost_models.timeline import Sharing
from autopar.ir.collectives import Collective, pairs_up
from autopar.ir.facts import Size
from autopar.ir.mesh import SPLITTING_AXES, Axis, Mesh


def sent_bytes(call: Collective, mesh: Mesh) -> sympy.Expr:
    """What a rank of the group sends, on average."""
    ranks = mesh.size(call.axis)
    return sympy.Rational((2 if call.kind == "all_reduce" else 1) * (ranks - 1), ranks) * call.nbytes


def _sent_share(call: Collective, ranks: int) -> float:
    return (2 if call.kind == "all_reduce" else 1) * (ranks - 1) / ranks


def seconds(call: Collective, mesh: Mesh, cluster: Cluster) -> float:
    """For a call of a known size."""
    ranks, link = mesh.size(call.axis), cluster.link(mesh, call.axis)
    if ranks == 1 or call.nbytes == 0:
        return 0.0
    if call.kind == "all_to_all":
        return _exchange_seconds(call, mesh, cluster)
    if call.root is None:
        busiest = call.nbytes * _sent_share(call, ranks)
    else:
        # All of it passes through the root's link: once along a ring, or once per peer.
        busiest = call.nbytes * (ranks - 1 if pairs_up(call, mesh, cluster.backend) else 1)
        if cluster.backend == "gloo" and cluster.nodes(mesh, call.axis) == 1:
            busiest /= 2  # Within a host the cores are the limit, and here each only sends or only receives.
    if cluster.backend == "nccl":
        stepping = _nccl_step_seconds(call, ranks, cluster.nodes(mesh, call.axis), cluster)
    else:
        stepping = (2 if call.kind == "all_reduce" else 1) * (ranks - 1) * link.hop_seconds
    return link.latency_seconds + stepping + busiest / link.bytes_per_second


def _exchange_seconds(call: Collective, mesh: Mesh, cluster: Cluster) -> float:
    """Ranks send each other their parts directly. With no ring to join the network cards, each has only its own."""
    ranks, nodes, link = mesh.size(call.axis), cluster.nodes(mesh, call.axis), cluster.link(mesh, call.axis)
    if nodes == 1:
        return link.latency_seconds + link.hop_seconds + call.nbytes * _sent_share(call, ranks) / link.bytes_per_second
    own_rate = cluster.between_nodes.bytes_per_second / cluster.devices_per_node
    slowest = max((1 - 1 / nodes) / own_rate, (1 / nodes - 1 / ranks) / cluster.within_node.bytes_per_second)
    return link.latency_seconds + (nodes - 1) * link.hop_seconds + call.nbytes * slowest


def _nccl_step_seconds(call: Collective, ranks: int, nodes: int, cluster: Cluster) -> float:
    """The latency of its steps, counted as NCCL's own tuner counts them."""
    inside, across = cluster.within_node.hop_seconds, cluster.between_nodes.hop_seconds
    levels = (nodes - 1).bit_length()
    if call.kind == "all_reduce":
        # Up and down a tree of nodes, each of which is a chain of its ranks.
        return 2 * ((ranks / nodes - 1) * inside + levels * across)
    if call.root is None and nodes == ranks:
        # With one rank to a node, gathers and scatters have trees too.
        return levels * across
    return (ranks - nodes) * inside + (nodes - 1) * across


@lru_cache(maxsize=256)
def sharing(mesh: Mesh, cluster: Cluster) -> Sharing:
    """Two axes that together ask more of a node's links, or of its network, than there is slow each other down."""
    axes = [axis for axis in get_args(Axis) if mesh.size(axis) > 1]
    stolen: dict[Hashable, float] = dict.fromkeys(axes, cluster.stolen_share)
    if cluster.backend == "gloo":
        return Sharing(stolen | {"offload": cluster.stolen_share}, {})

    def loads(axis: Axis) -> tuple[float, float]:
        nodes = cluster.nodes(mesh, axis)
        inside = cluster.link(mesh, axis).bytes_per_second / cluster.within_node.bytes_per_second
        return inside * (nodes < mesh.size(axis)), float(nodes > 1)

    def lost(one: Axis, other: Axis) -> float:
        return max(a + b - 1 for a, b in zip(loads(one), loads(other), strict=True))

    rivals = {one: {other: lost(one, other) for other in axes if other != one} for one in axes}
    return Sharing(stolen, {one: {k: v for k, v in own.items() if v > 0} for one, own in rivals.items()})


def scratch_bytes(call: Collective, mesh: Mesh, rank: int, backend: str) -> Size:
    """Buffers that live from start to wait: a sum made of paired sends receives each peer's part separately."""
    ranks = mesh.size(call.axis)
    # Activations are split along an inner dimension, so they are packed rank by rank first.
    packed = call.nbytes if call.axis in SPLITTING_AXES and call.kind != "all_reduce" else 0
    if not pairs_up(call, mesh, backend):
        return packed
    if call.root is None:
        return packed + (call.nbytes // ranks * (ranks - 2) if call.kind == "reduce_scatter" else 0)
    return call.nbytes * (ranks - 1) if call.kind == "reduce" and call.root == mesh.index(call.axis, rank) else 0
