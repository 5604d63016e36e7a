"""The price of offload."""

import math

from torch import fx

from autopar.cost_models.hardware import Cluster, Link
from autopar.cost_models.model_state import ModelState, model_state
from autopar.cost_models.optimizers import OptimizerCost
from autopar.cost_models.sizes import Sizes
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program

CHUNKS_IN_FLIGHT = 2
"""The one in use and the one being fetched."""
_FEWEST_CHUNKS = 32
_LARGEST_CHUNK_BYTES = 2**28
_CANDIDATES = 6
_TRANSFERS = {ops.start_fetch, ops.start_fetch_input, ops.fetch_weights}
_TRANSFERS |= {ops.evict_input, ops.evict_gradients, ops.evict_weights}


def store_link(cluster: Cluster, tier: str) -> Link:
    """One device's way to the store of `"cpu"` or `"disk"`. A node's devices share its disk."""
    if tier == "cpu":
        return Link(20e-6, 0.0, cluster.device.host_bytes_per_second)
    share = cluster.device.disk_bytes_per_second / min(cluster.devices, cluster.devices_per_node)
    return Link(300e-6, 0.0, min(share, cluster.device.host_bytes_per_second))


def transfer_seconds(cluster: Cluster, tier: str, nbytes: float, transfers: int = 1) -> float:
    link = store_link(cluster, tier)
    return transfers * link.latency_seconds + nbytes / link.bytes_per_second


def chunk_sizes(state: ModelState, room_bytes: int | None) -> list[int]:
    """Bytes of weights per chunk that are worth pricing, ascending. Those in flight take at most half the room."""
    largest = min(_LARGEST_CHUNK_BYTES, state.weight_bytes // _FEWEST_CHUNKS)
    if room_bytes is not None:
        largest = min(largest, room_bytes * state.weight_bytes // (2 * CHUNKS_IN_FLIGHT * state.total_bytes or 1))
    return sorted({1 << max(0, largest.bit_length() - 1 - halvings) for halvings in range(_CANDIDATES)})


def paging_seconds(state: ModelState, cluster: Cluster, tier: str, micro_batches: int, chunk_bytes: int) -> float:
    """Of all transfers of a step in which `state` is offloaded, for choosing the chunks before there is a graph."""
    chunks = math.ceil(state.weight_bytes / chunk_bytes)
    # Each backward after the first reads the gradients that it adds to.
    in_graphs = 2 * micro_batches * state.weight_bytes + (2 * micro_batches - 1) * state.gradient_bytes
    in_optimizer = 3 * state.gradient_bytes + 2 * state.optimizer_bytes
    # Nothing hides the first fetch or the last eviction.
    ends = 2 * chunk_bytes * (micro_batches + state.total_bytes / max(state.weight_bytes, 1))
    return transfer_seconds(cluster, tier, in_graphs + in_optimizer + ends, (4 * micro_batches + 6) * chunks)


def chunk_states(program: Program, optimizer: OptimizerCost, index: int) -> dict[int, ModelState]:
    """By number, the offloaded chunks of which the rank at `index` in its shard group stores something."""
    segments = enumerate(program.partition.segments if program.partition else ())
    states = {number: model_state(program, optimizer, index, [each]) for number, each in segments if each.offload}
    return {number: state for number, state in states.items() if state.total_bytes}


def updated_bytes(chunk: ModelState) -> int:
    """What an optimizer step has on the device for a chunk: the weights that it owns, their gradients and state."""
    return 2 * chunk.gradient_bytes + chunk.optimizer_bytes


def optimizer_moved_bytes(chunk: ModelState) -> int:
    """All of that comes in, and all but the gradients goes out again."""
    return 2 * updated_bytes(chunk) - chunk.gradient_bytes


def node_transfer(program: Program, node: fx.Node, sizes: Sizes) -> tuple[str, int] | None:
    """The tier and the bytes of a node that fetches or evicts."""
    partition, schedule, target = program.partition, program.schedule, node.target
    if target not in _TRANSFERS or not partition or not schedule:
        return None
    moved = node if target in (ops.start_fetch, ops.start_fetch_input, ops.fetch_weights) else ops.operand(node)
    tier, nbytes = ops.literal(node), sizes(facts(moved).value.nbytes)
    if target is ops.start_fetch:
        tier = partition.segments[tier].offload
    elif target is ops.evict_gradients:
        tier = partition.offload(schedule.gradients[tier])
    elif target in (ops.fetch_weights, ops.evict_weights):
        bucket = schedule.weights[tier]
        is_sender = bucket.owner == program.mesh.index("shard", program.rank)
        # The owner of a whole bucket only reads it, and the other ranks only write it.
        tier, nbytes = partition.offload(bucket), nbytes * (bucket.owner is None or is_sender == (moved is node))
    return tier, nbytes
