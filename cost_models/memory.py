"""Memory over one step, from the liveness of storages."""

import operator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import fx

from autopar.cost_models.communication import scratch_bytes
from autopar.cost_models.reshapes import copying_reshapes
from autopar.ir import ops
from autopar.ir.collectives import collective
from autopar.ir.facts import Size, TensorType, facts, tensor_types
from autopar.ir.program import Program
from autopar.ir.regions import regions

Kind: TypeAlias = Literal["activations", "gradients", "communication"]
_SCALAR_BYTES = 512
"""Room for what is too small to follow: Python numbers wrapped as tensors, a scaled loss, the ranks' roll calls."""
_GENERATOR_BYTES = torch.Generator().get_state().numel()


@dataclass(eq=False)
class Storage:
    """An allocation, alive from the node at position `first` to the one at `last`."""

    nbytes: Size
    kind: Kind
    first: int
    last: int
    maker: int | None = None
    """The position of the node whose value it is. A repeated block has one for each repetition."""


def storages(program: Program, backend: str, accumulating: bool = False, micro_batches: int = 1) -> list[Storage]:
    """Every allocation of a step other than weights, optimizer state and the scratch memory of kernels.

    The caller is taken to hold the inputs and the results until the step ends. When `accumulating`, the gradients of
    an earlier backward are there from the start. The inputs are one of `micro_batches` slices of what the caller holds.
    """
    nodes, copying = list(program.nodes), copying_reshapes(program)
    everything = [Storage(_SCALAR_BYTES, "activations", 0, len(nodes))]
    drawn: set[int] = set()
    held: dict[fx.Node, list[Storage | None]] = {}

    def allocate(nbytes: Size, kind: Kind, position: int) -> Storage:
        everything.append(Storage(nbytes, kind, position, position, position))
        return everything[-1]

    for position, node in enumerate(nodes):
        known = facts(node)
        lasting = node.target in (*ops.RESULTS, ops.gradient, ops.keep_gradients, ops.defer_gradients)
        for storage in filter(None, (each for source in node.all_input_nodes for each in held[source])):
            storage.last = len(nodes) if lasting else max(storage.last, position)
            if lasting and node.target not in ops.RESULTS:
                if accumulating and storage.kind == "communication":
                    # A reduced share arrives in a new buffer, and replaces the earlier one only now.
                    everything.append(Storage(storage.nbytes, "gradients", 0, position, position))
                elif accumulating:
                    storage.first = 0
                storage.kind = "gradients"
        if known.draw is not None and backend == "gloo":
            # The generator's state is saved around a draw. A world of one keeps it, to repeat the draw in backward.
            state = allocate(_GENERATOR_BYTES, "activations", position)
            if program.mesh.world_size == 1 and known.draw not in drawn:
                state.last = len(nodes)
            drawn.add(known.draw)
        values = known.value if isinstance(known.value, tuple) else (known.value,)
        if node.target is ops.stored_weights or (known.origin and known.origin.kind == "parameter"):
            held[node] = []
        elif node.target is operator.getitem and not ops.is_view(ops.operand(node)):
            held[node] = [held[ops.operand(node)][ops.literal(node)]]
        elif (ops.is_view(node) and node not in copying) or (node.target is ops.adopt_gradient and not accumulating):
            held[node] = held[ops.operand(node)]
        elif node.target in ops.STARTS:
            scratch = scratch_bytes(collective(program, node, program.rank), program.mesh, program.rank, backend)
            fresh = None if known.value is None else allocate(known.value.nbytes, "communication", position)
            held[node] = [fresh, allocate(scratch, "communication", position), *held[ops.operand(node)]]
        elif node.target is ops.wait:
            fresh, _, *argument = held[ops.operand(node)]
            if fresh and ops.operand(node).target not in ops.BUCKET_STARTS:
                fresh.kind = "activations"
            held[node] = [fresh] if fresh else argument
        else:
            kind: Kind = "gradients" if node.target in (ops.open_bucket, ops.adopt_gradient) else "activations"
            kind = "communication" if node.target in (ops.start_fetch, ops.fetch_weights) else kind
            held[node] = [
                allocate(each.nbytes, kind, position) if isinstance(each, TensorType) else None for each in values
            ]
            if known.origin and (node.users or known.origin.kind == "tensor"):
                everything[-1].last = len(nodes)
            if known.origin and known.origin.kind == "tensor" and known.layout("dp") == "split":
                everything[-1].nbytes *= micro_batches
            if accumulating and kind == "gradients" and _may_be_deferred(program, node):
                everything[-1].first, everything[-1].last = 0, len(nodes) - 1
    if program.fuses:
        _hold_through_regions(nodes, everything)
    return everything


def _hold_through_regions(nodes: list[fx.Node], allocations: list[Storage]) -> None:
    """A fused kernel has all its inputs and outputs at once. Its temporaries are counted as if it were not fused."""
    positions = {node: position for position, node in enumerate(nodes)}
    spans = [range(positions[each[0]], positions[each[-1]] + 1) for each in regions(nodes)]
    around = {position: span for span in spans for position in span}
    for storage in allocations:
        born, freed = around.get(storage.first), around.get(storage.last)
        if born is not freed:
            storage.first = born.start if born else storage.first
            storage.last = freed[-1] if freed else storage.last


def of_pipeline(program: Program, waiting_bytes: Size) -> list[Storage]:
    """What else a pipeline's rank holds: what other micro-batches have saved, messages, its other stages' gradients.

    A rank with several stages is priced as if every forward in flight were of this one.
    """
    end = len(program.graph.nodes)
    values = [*program.calls(ops.receive), *map(ops.operand, program.calls(ops.send))]
    messages = sum(each.nbytes for node in values for each in tensor_types(facts(node).value))
    extra = [Storage(messages, "communication", 0, end - 1)]
    if program.trains:
        trained = [index for index, each in enumerate(program.parameters) if each.trainable and program.holds(index)]
        extra.append(Storage(waiting_bytes, "activations", 0, end - 1))
        if elsewhere := [index for index in trained if not program.serves(index)]:
            extra.append(Storage(gradient_bytes(program, elsewhere), "gradients", 0, end))
        # The holders of a tied weight receive each other's gradients when all else is done.
        shared = (index for index in trained if len(program.holders(index)) > 1)
        tied = (gradient_bytes(program, [i], True) * (len(program.holders(i)) - 1) for i in shared)
        extra.append(Storage(max(tied, default=0), "communication", end, end))
    return extra


def gradient_bytes(program: Program, parameters: list[int], offloaded_too: bool = False) -> int:
    """At most, on this rank: whole up to stage 1, where reductions are put off, and else what it owns."""
    total, mesh = 0, program.mesh
    for index in parameters:
        parameter = program.parameters[index]
        segment, slot = program.partition.places[index] if program.partition else (None, None)
        if segment and segment.offload and not offloaded_too:
            continue
        if segment and slot and segment.zero > 1:
            total += len(segment.bucket.owned(slot, *mesh.place("shard", program.rank))) * parameter.dtype.itemsize
        else:
            total += parameter.nbytes
    return total


def _may_be_deferred(program: Program, opening: fx.Node) -> bool:
    """Under `no_sync`, stage 1 keeps whole buckets from one backward to the next."""
    assert program.partition and program.schedule
    bucket = ops.literal(opening, 0 if opening.target is ops.open_bucket else 1)
    opened = program.schedule.gradients[bucket]
    return program.partition.zero(opened) == 1 and not program.partition.offload(opened)
