"""What single ops, collectives and the optimizer cost on one cluster."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import cast

import sympy
from torch import fx

from autopar.cost_models import communication, compute, offload
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.memory import gradient_bytes
from autopar.cost_models.model_state import ModelState, model_state
from autopar.cost_models.optimizers import OptimizerCost
from autopar.cost_models.pipeline import message_seconds
from autopar.cost_models.sizes import Sizes
from autopar.cost_models.timeline import Sharing
from autopar.ir import ops
from autopar.ir.collectives import Collective
from autopar.ir.facts import Size, facts, shape
from autopar.ir.pipeline import Timetable
from autopar.ir.program import Example, Program
from autopar.ir.work import tile_rows

_OPS_PER_PARAMETER = 12
"""What guards, autograd, `.grad` and the optimizer's hooks cost a parameter, in small ops."""
_ONE_BATCH = Timetable("1f1b", 1, 1, 1)


class CostModel:
    """Prices the nodes and collectives of programs on one cluster, at one batch and sequence size."""

    def __init__(
        self,
        cluster: Cluster,
        optimizer: OptimizerCost,
        sizes: Mapping[sympy.Symbol, int],
        accumulating: bool = False,
        timetable: Timetable = _ONE_BATCH,
    ) -> None:
        self.timetable, self.micro_batches, self.hints = timetable, timetable.micro_batches, sizes
        self.accumulating = accumulating
        """Whether gradients are already there when forward starts."""
        self.cluster, self.optimizer, self.sizes = cluster, optimizer, Sizes(sizes)
        self._collectives: dict[object, float] = {}
        self._nodes: dict[object, float] = {}
        self.timed_sizes, self._example = self.sizes, cast(Example | None, None)

    def for_example(self, programs: Sequence[Program]) -> "CostModel":
        """With the times that the traced call's own masks, labels and padding lead to."""
        if (example := programs[0].example) is None:
            return self
        shares = {symbol: share for each in programs for symbol, share in example.counted_shares(each).items()}
        costs = copy(self)
        costs.timed_sizes, costs._example, costs._nodes = Sizes(self.hints, shares), example, {}
        return costs

    def work(self, node: fx.Node) -> compute.Work:
        work, name = compute.work(node), ops.name_of(node)
        if self._example and name in _BY_EXAMPLE:
            return _BY_EXAMPLE[name](work, node, self._example, self)
        return work

    def node_seconds(self, node: fx.Node) -> float:
        if ops.is_view(node):
            return 0.0
        inputs = tuple(facts(each).value for each in node.all_input_nodes)
        flags = tuple(each for each in (*node.args, *node.kwargs.values()) if isinstance(each, bool))
        key = (
            node
            if self._example and ops.name_of(node) in _BY_EXAMPLE
            else (node.target, facts(node).value, inputs, flags)
        )
        if key not in self._nodes:
            self._nodes[key] = compute.seconds(self.work(node), self.cluster.device, self.timed_sizes)
        return self._nodes[key]

    def collective_seconds(self, call: Collective, program: Program) -> float:
        key = (call.kind, call.axis, self.timed_sizes(call.nbytes), program.mesh)
        if key not in self._collectives:
            concrete = Collective(call.kind, call.axis, key[2], call.root)
            self._collectives[key] = float(communication.seconds(concrete, program.mesh, self.cluster))
        return self._collectives[key]

    def sharing(self, program: Program) -> Sharing:
        return communication.sharing(program.mesh, self.cluster)

    def starved_seconds(self, device_seconds: float, kernels: float, collectives: float) -> float:
        """How long a GPU waits for the host that launches this work.

        Kernels are uneven, so that happens now and then well before the host is the slower one: a soft maximum.
        """
        device = self.cluster.device
        host_seconds = kernels * device.launch_seconds + collectives * device.collective_launch_seconds
        return (device_seconds**3 + host_seconds**3) ** (1 / 3) - device_seconds if host_seconds else 0.0

    def call_seconds(self, program: Program) -> float:
        """The host's work around the graphs of one call. On a GPU it is hidden, or part of what a launch costs."""
        device = self.cluster.device
        return _OPS_PER_PARAMETER * len(program.parameters) * device.op_seconds if device.view_seconds else 0.0

    def state(self, program: Program) -> ModelState:
        """What the program's rank keeps on its device."""
        return model_state(program, self.optimizer, program.mesh.index("shard", program.rank))

    def optimizer_seconds(self, state: ModelState) -> float:
        """It reads the gradients, and reads and writes its state and the weights that it owns."""
        moved = round(self.optimizer.rereads * (3 * state.gradient_bytes + 2 * state.optimizer_bytes))
        return compute.seconds(compute.Work(moved_bytes=moved), self.cluster.device, self.sizes)

    def optimizer_scratch_bytes(self, state: ModelState) -> int:
        """On a GPU torch's optimizers update all tensors at once, and on a CPU one at a time."""
        if self.cluster.backend == "gloo" or state.collected_bytes:
            return self.optimizer.temporaries * state.largest_owned_bytes + state.collected_bytes
        return min(self.optimizer.temporaries, 1) * state.gradient_bytes

    def chunks(self, program: Program) -> dict[int, ModelState]:
        return offload.chunk_states(program, self.optimizer, program.mesh.index("shard", program.rank))

    def paged_optimizer_bytes(self, program: Program, resident_scratch_bytes: int = 0) -> int:
        """The chunk that is being updated, the optimizer's temporaries for it, and the next chunk.

        What is resident has its turn first, while the first chunk arrives.
        """
        chunks = [each for each in self.chunks(program).values() if each.gradient_bytes]
        sizes = [*map(offload.updated_bytes, chunks), 0]
        peaks = (sizes[i] + self.optimizer_scratch_bytes(each) + sizes[i + 1] for i, each in enumerate(chunks))
        return max((resident_scratch_bytes + sizes[0], *peaks))

    def paged_optimizer_seconds(self, program: Program) -> float:
        seconds = 0.0
        for number, chunk in self.chunks(program).items():
            assert program.partition
            tier = program.partition.segments[number].offload or ""
            moving = offload.transfer_seconds(self.cluster, tier, offload.optimizer_moved_bytes(chunk), 7)
            seconds += max(moving, self.optimizer_seconds(chunk)) if chunk.gradient_bytes else 0.0
        return seconds

    def message_seconds(self, program: Program, nbytes: Size) -> float:
        return message_seconds(self.sizes(nbytes), program.mesh, self.cluster)

    def shared_gradient_seconds(self, program: Program, parameter: int) -> float:
        """The first holder receives the other stages' terms, and sends each the sum."""
        nbytes = gradient_bytes(program, [parameter], offloaded_too=True)
        return 2 * self.message_seconds(program, nbytes * (len(program.holders(parameter)) - 1))


def _visible_work(work: compute.Work, node: fx.Node, example: Example, costs: CostModel) -> compute.Work:
    """Attention in blocks. A sliding window is run in tiles of queries, each on all the keys that any of them sees."""
    lengths = [shape(ops.argument(node, each))[2] for each in ("query", "key")]
    found = example.visible_keys(ops.argument(node, "formula"), ops.argument(node, "operands"), lengths)
    if found is None or work.product is None:
        return work
    visible, sliding = found
    reach = costs.timed_sizes(ops.argument(node, "reach"))
    keys = max(1, round(min(reach, visible + sliding * tile_rows(costs.cluster.backend == "gloo"))))
    flops = work.flops * sympy.Rational(2 * keys, reach)
    return replace(work, flops=flops, product=work.product._replace(columns=2 * keys))


def _labelled_work(work: compute.Work, node: fx.Node, example: Example, costs: CostModel) -> compute.Work:
    """The chunked loss leaves out the rows that have no label."""
    share = example.labelled_share(ops.operand(node, 3), ops.literal(node, 5))
    if share is None:
        return work
    factor = sympy.Rational(max(1, round(1000 * share)), 1000)
    return replace(work, flops=work.flops * factor, moved_bytes=work.moved_bytes * factor)


_BY_EXAMPLE = {
    "tiled_attention": _visible_work,
    "tiled_attention_backward": _visible_work,
    "chunked_cross_entropy": _labelled_work,
}
