"""The time and memory of one training step of a program."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import sympy
from torch import fx

from autopar.cost_models import communication, compute, memory, offload
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.model_state import ModelState, model_state
from autopar.cost_models.optimizers import OptimizerCost
from autopar.cost_models.scratch import kernel_scratch_bytes
from autopar.cost_models.sizes import Sizes
from autopar.cost_models.timeline import Event, Start, Timeline, Wait, simulate
from autopar.ir import ops
from autopar.ir.collectives import Collective, collective
from autopar.ir.facts import facts
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.pipeline import Timetable
from autopar.ir.program import Program
from autopar.ir.specialise import specialise

_ONE_BATCH = Timetable("1f1b", 1, 1, 1)


@dataclass(frozen=True)
class Prediction:
    timeline: Timeline
    memory_bytes: dict[str, int]
    """At the peak, by kind."""
    state: ModelState
    sent_bytes: int
    collectives: int
    paged_bytes: int = 0
    """Fetched from offload's stores and evicted to them."""

    @property
    def step_seconds(self) -> float:
        return self.timeline.seconds

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory_bytes.values())

    def __str__(self) -> str:
        kinds = ", ".join(f"{kind} {format_bytes(count)}" for kind, count in self.memory_bytes.items() if count)
        paged = f"\noffload moves {format_bytes(self.paged_bytes)}" if self.paged_bytes else ""
        return (
            f"step {format_seconds(self.step_seconds)}, of which {format_seconds(self.timeline.exposed_seconds)} waits "
            f"for {self.collectives} collectives that send {format_bytes(self.sent_bytes)} a rank on average\n"
            f"peak {format_bytes(self.peak_bytes)}: {kinds}{paged}"
        )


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

    def node_seconds(self, node: fx.Node) -> float:
        inputs = tuple(facts(each).value for each in node.all_input_nodes)
        flags = tuple(each for each in (*node.args, *node.kwargs.values()) if isinstance(each, bool))
        key = (node.target, facts(node).value, inputs, flags)
        if key not in self._nodes:
            self._nodes[key] = compute.seconds(compute.work(node), self.cluster.device, self.sizes)
        return self._nodes[key]

    def collective_seconds(self, call: Collective, program: Program) -> float:
        key = (call.kind, call.axis, self.sizes(call.nbytes), program.mesh)
        if key not in self._collectives:
            concrete = Collective(call.kind, call.axis, key[2], call.root)
            self._collectives[key] = float(communication.seconds(concrete, program.mesh, self.cluster))
        return self._collectives[key]

    def optimizer_seconds(self, state: ModelState) -> float:
        """It reads the gradients, and reads and writes its state and the weights that it owns."""
        moved = 3 * state.gradient_bytes + 2 * state.optimizer_bytes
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

    def paged_bytes(self, program: Program) -> int:
        transfers = filter(None, (offload.node_transfer(program, node, self.sizes) for node in program.nodes))
        updates = map(offload.optimizer_moved_bytes, self.chunks(program).values()) if program.trains else ()
        return sum(nbytes for _, nbytes in transfers) + sum(updates)

    def predict(self, program: Program) -> Prediction:
        """For the program's own rank, in a steady step with one backward."""
        profile = self.profile(program)
        program, state = profile.program, profile.state
        calls = {node: collective(program, node, program.rank) for node in program.nodes if node.target in ops.STARTS}
        sent = sum(communication.sent_bytes(call, program.mesh) for call in calls.values())
        timeline = simulate(self.events(program, calls, state), self.cluster.backend)
        return Prediction(
            timeline, profile.peak_by_kind(), state, self.sizes(sent), len(calls), self.paged_bytes(program)
        )

    def events(self, program: Program, calls: dict[fx.Node, Collective], state: ModelState) -> Iterator[Event]:
        for phase in ("forward", "backward", "update"):
            if phase == "update" and program.trains:
                yield self.optimizer_seconds(state)
                if paging := self.paged_optimizer_seconds(program):
                    yield from (Start(phase, "offload", paging), Wait(phase))
            for node in program.phase(phase):
                if node in calls:
                    yield Start(node, calls[node].axis, self.collective_seconds(calls[node], program))
                elif transfer := offload.node_transfer(program, node, self.sizes):
                    yield Start(node, "offload", offload.transfer_seconds(self.cluster, *transfer))
                    yield Wait(node) if phase == "update" else 0.0
                elif node.target in (ops.wait, ops.fetched):
                    yield Wait(ops.operand(node))
                else:
                    yield self.node_seconds(node)

    def profile(self, program: Program) -> "Profile":
        program = _expected(program)
        state = model_state(program, self.optimizer, program.mesh.index("shard", program.rank))
        return Profile(program, state, self)


class Profile:
    """One rank's memory over a step. It can be read again at other sizes without the graph being walked."""

    def __init__(self, program: Program, state: ModelState, costs: CostModel) -> None:
        self.program, self.state, self._costs = program, state, costs
        self._end = len(program.graph.nodes)
        self._storages: dict[bool, list[memory.Storage]] = {}
        self.in_flight = costs.timetable.in_flight(program.mesh.index("pp", program.rank)) if program.cut else 1
        """How many forwards' saved values are alive at once."""
        self.live_bytes = self._live(costs.sizes, costs.accumulating)
        self.peak_bytes = max(self.live_bytes)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {node.name: position for position, node in enumerate(self.program.nodes)}

    def _allocations(self, accumulating: bool) -> list[memory.Storage]:
        if accumulating not in self._storages:
            backend = self._costs.cluster.backend
            self._storages[accumulating] = memory.storages(
                self.program, backend, accumulating, self._costs.micro_batches
            )
            if self.program.cut and self.program.is_traced:
                self._storages[accumulating] += memory.of_pipeline(
                    self.program, self._storages[accumulating], self.in_flight
                )
            if self.program.trains:
                scratch_bytes = self._costs.optimizer_scratch_bytes(self.state)
                nbytes = self._costs.paged_optimizer_bytes(self.program, scratch_bytes)
                self._storages[accumulating].append(memory.Storage(nbytes, "activations", self._end, self._end))
        return self._storages[accumulating]

    def _live(self, sizes: Sizes, accumulating: bool) -> list[int]:
        lasting = self.state.total_bytes - self.state.gradient_bytes
        stored = memory.live_bytes(self._allocations(accumulating), self._end, sizes)
        scratch = [kernel_scratch_bytes(node, self._costs.cluster, sizes) for node in self.program.nodes]
        return [lasting + sum(each) for each in zip(stored, [*scratch, 0], strict=True)]

    def peak_at(self, sizes: Mapping[sympy.Symbol, int], accumulating: bool) -> int:
        return max(self._live(Sizes(sizes), accumulating))

    def peak_by_kind(self) -> dict[str, int]:
        at_peak = memory.live_at(self._allocations(self._costs.accumulating), self.live_bytes.index(self.peak_bytes))
        lasting = {
            "weights": self.state.weight_bytes,
            "optimizer": self.state.optimizer_bytes + self.state.counter_bytes,
        }
        by_kind = lasting | {kind: self._costs.sizes(nbytes) for kind, nbytes in at_peak.items()}
        return by_kind | {"kernel scratch": self.peak_bytes - sum(by_kind.values())}


def _expected(program: Program) -> Program:
    is_all = program.expected_results == set(program.placeholders("tangent"))
    return program if is_all else specialise(program, program.expected_results)
