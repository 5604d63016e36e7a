"""One rank's memory over a step."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import sympy

from autopar.cost_models import memory
from autopar.cost_models.costs import CostModel
from autopar.cost_models.scratch import kernel_scratch_bytes
from autopar.cost_models.sizes import Sizes
from autopar.cost_models.unrolling import Unrolling
from autopar.cost_models.weight_gradients import kept_for, postponable
from autopar.ir.facts import Size, facts
from autopar.ir.program import Program
from autopar.ir.specialise import specialise
from autopar.ir.work import output_bytes


class Lifetimes:
    """When the storages of a program come and go at full depth. Arrays have a last entry for the optimizer step."""

    def __init__(self, storages: list[memory.Storage], unrolling: Unrolling) -> None:
        self.storages, self._length = storages, len(unrolling.origins) + 1
        ends = [self._moments(each, unrolling) for each in storages]
        self._births, self._deaths = (
            (np.concatenate(moments), np.repeat(np.arange(len(storages)), list(map(len, moments))))
            for moments in zip(*ends, strict=True)
        )
        self.counts = np.bincount(self._births[1]).tolist()

    @staticmethod
    def _moments(storage: memory.Storage, unrolling: Unrolling) -> tuple[np.ndarray, ...]:
        """What one block hands to the next is born and freed as often as each runs, which adds up over the stack."""
        ends = (storage.first, storage.last)
        if storage.maker is None:
            return unrolling.moments(storage.first)[:1], unrolling.moments(storage.last)[-1:]
        if (count := unrolling.counts[storage.maker]) > 1 and facts(unrolling.nodes[storage.maker]).phase == "update":
            return tuple(unrolling.moments(each)[:1] for each in ends)
        blocks = unrolling.blocks
        inside = [0 < each < len(blocks) and blocks[each] is not None for each in ends]
        if count == 1 and blocks[storage.maker] is None:
            count = unrolling.counts[storage.last] if inside[1] else 1
        return tuple(
            unrolling.moments(end) if is_inside else unrolling.moments(end)[:1].repeat(count)
            for end, is_inside in zip(ends, inside, strict=True)
        )

    def live_bytes(self, sizes: Sizes, kind: memory.Kind | None = None) -> np.ndarray:
        nbytes = np.array([sizes(each.nbytes) if kind in (None, each.kind) else 0 for each in self.storages])
        change = np.zeros(self._length + 1, dtype=np.int64)
        np.add.at(change, self._births[0], nbytes[self._births[1]])
        np.subtract.at(change, self._deaths[0] + 1, nbytes[self._deaths[1]])
        return np.maximum(np.cumsum(change)[:-1], 0)

    def expression_at(self, moment: int) -> Size:
        """The bytes alive, in terms of the symbolic sizes."""
        born = np.bincount(self._births[1], self._births[0] <= moment)
        freed = np.bincount(self._deaths[1], self._deaths[0] < moment)
        return sympy.Add(*(each.nbytes * int(n) for each, n in zip(self.storages, born - freed, strict=True) if n))


class Profile:
    """It can be read again at other sizes without the graph being walked."""

    def __init__(self, program: Program, costs: CostModel, in_flight: int | None = None) -> None:
        self.source, self.program = program, specialise(program, program.expected_results)
        program = self.program
        self.costs, self.state, self.unrolling = costs, costs.state(program), Unrolling(program)
        self._lifetimes: dict[bool, Lifetimes] = {}
        place = program.mesh.index("pp", program.rank)
        self.in_flight = in_flight or (costs.timetable.in_flight(place) if program.cut else 1)
        """How many forwards' saved values are alive at once."""

    @cached_property
    def live_bytes(self) -> np.ndarray:
        """Per moment, and then during the optimizer step."""
        return self.live_at(self.costs.sizes, self.costs.accumulating)

    @property
    def peak_bytes(self) -> int:
        return int(self.live_bytes.max())

    @cached_property
    def positions(self) -> dict[str, int]:
        return {node.name: position for position, node in enumerate(self.unrolling.nodes)}

    def lifetimes(self, accumulating: bool) -> Lifetimes:
        if accumulating not in self._lifetimes:
            self._lifetimes[accumulating] = Lifetimes(self._storages(accumulating), self.unrolling)
        return self._lifetimes[accumulating]

    def _storages(self, accumulating: bool) -> list[memory.Storage]:
        program, costs, end = self.program, self.costs, len(self.unrolling.nodes)
        storages = memory.storages(program, costs.cluster.backend, accumulating, costs.micro_batches)
        if program.cut and program.is_traced:
            storages += memory.of_pipeline(
                program, self.saved_bytes(storages) * (self.in_flight - 1) + self._late_bytes()
            )
        if program.trains:
            nbytes = costs.paged_optimizer_bytes(program, costs.optimizer_scratch_bytes(self.state))
            storages.append(memory.Storage(nbytes, "activations", end, end))
        return storages

    def saved_bytes(self, storages: list[memory.Storage]) -> Size:
        """What one forward keeps for its backward."""
        nodes, counts, backward = self.unrolling.nodes, self.unrolling.counts, len(self.program.phase("forward"))
        saved: Counter[Size] = Counter()
        for each in storages:
            if each.kind == "activations" and each.maker is not None and each.first < backward <= each.last:
                saved[each.nbytes] += int(counts[each.maker]) * (nodes[each.maker].op != "placeholder")
        return sympy.Add(*(nbytes * count for nbytes, count in saved.items()))

    def _late_bytes(self) -> Size:
        """What earlier micro-batches keep for their weights' gradients. A folded graph lacks its own too."""
        program, counts = self.program, self.unrolling.counts
        if not (waiting := self.costs.timetable.put_off(program.mesh.index("pp", program.rank))):
            return 0
        kept = (output_bytes(each) * int(counts[self.positions[each.name]]) for each in kept_for(postponable(program)))
        return sympy.Add(*kept) * (waiting + bool(program.repeats))

    def _scratch_bytes(self, sizes: Sizes) -> np.ndarray:
        scratch = np.array([kernel_scratch_bytes(node, self.costs.cluster, sizes) for node in self.unrolling.nodes])
        return np.append(scratch[self.unrolling.origins], 0).astype(np.int64)

    def live_at(self, sizes: Sizes, accumulating: bool) -> np.ndarray:
        lasting = self.state.total_bytes - self.state.gradient_bytes
        return lasting + self.lifetimes(accumulating).live_bytes(sizes) + self._scratch_bytes(sizes)

    def peak_at(self, sizes: Mapping[sympy.Symbol, int], accumulating: bool) -> int:
        if (sizes, accumulating) == (self.costs.hints, self.costs.accumulating):
            return self.peak_bytes
        return int(self.live_at(Sizes(sizes), accumulating).max())

    @cached_property
    def by_kind(self) -> dict[str, np.ndarray]:
        """These add up to `live_bytes`."""
        lifetimes, sizes, state = self.lifetimes(self.costs.accumulating), self.costs.sizes, self.state
        held = {
            "weights": np.full(len(self.live_bytes), state.weight_bytes),
            "optimizer": np.full(len(self.live_bytes), state.optimizer_bytes + state.counter_bytes),
            "gradients": lifetimes.live_bytes(sizes, "gradients"),
            "activations": np.zeros_like(self.live_bytes),
            "communication": lifetimes.live_bytes(sizes, "communication"),
            "kernel scratch": self._scratch_bytes(sizes),
        }
        return held | {"activations": self.live_bytes - sum(held.values())}

    def peak_by_kind(self) -> dict[str, int]:
        peak = int(self.live_bytes.argmax())
        return {kind: int(each[peak]) for kind, each in self.by_kind.items()}
