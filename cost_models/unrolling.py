"""The order in which a program's nodes run at the model's full depth, where one block stands for several."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import PHASES, Phase, facts
from autopar.ir.op_table import is_heavy
from autopar.ir.program import Program, Repeat


@dataclass(frozen=True)
class _Period:
    """The positions from a block's first product to the next block's, in one phase."""

    start: int
    length: int
    repeat: Repeat


class Unrolling:
    """A *position* is an index into the program's nodes, and a *moment* one into the sequence that runs.

    Whatever belongs to a repeated block happens once per repetition, each time at the same distance from the block's
    first product. So a gather that starts during the block before does so in every repetition.
    """

    def __init__(self, program: Program) -> None:
        self.nodes, self._program = list(program.nodes), program
        self._periods: dict[tuple[Phase, str], _Period] = {}
        self._last_product: dict[Phase, int] = {}
        self._blocks: dict[str, Repeat | None] = {}
        self.blocks: list[Repeat | None] = [None] * len(self.nodes)
        """Per position, the block that it belongs to."""
        self.origins = np.arange(len(self.nodes))
        """Per moment, its position."""
        self.repetitions = np.zeros(len(self.nodes), dtype=np.int64)
        self.counts = np.ones(len(self.nodes), dtype=np.int64)
        self._keys = self.origins
        if program.repeats:
            self._positions = {node: position for position, node in enumerate(self.nodes)}
            self._find_periods()
            self.blocks = [self._block_at(position) for position in range(len(self.nodes))]
            items = [
                (position, facts(node).phase, self.blocks[position], self._keeps_pace(node))
                for position, node in enumerate(self.nodes)
            ]
            self.origins, self.repetitions, self._keys = self.unroll(items)
            self.counts = np.bincount(self.origins, minlength=len(self.nodes))

    def block_of(self, module: str) -> Repeat | None:
        if module not in self._blocks:
            inside = (each for each in self._program.repeats if f"{module}.".startswith(f"{each.module}."))
            self._blocks[module] = next(inside, None)
        return self._blocks[module]

    def _find_periods(self) -> None:
        starts: dict[tuple[Phase, Repeat], int] = {}
        for position, node in enumerate(self.nodes):
            if is_heavy(node):
                self._last_product[facts(node).phase] = position
                if block := self.block_of(facts(node).module):
                    starts.setdefault((facts(node).phase, block), position)
        stops = {phase: position + 1 for phase, position in self._last_product.items()}
        for (phase, block), start in reversed(starts.items()):
            self._periods[phase, block.module] = _Period(start, stops[phase] - start, block)
            stops[phase] = start
        self._repeated = sorted(
            (each for each in self._periods.values() if each.repeat.count > 1), key=lambda each: each.start
        )
        self._stops = [each.start + each.length for each in self._repeated]
        self._shifts = np.cumsum([0, *(each.length * (each.repeat.count - 1) for each in self._repeated)]).tolist()

    def _block_at(self, position: int) -> Repeat | None:
        """What the model itself does between two blocks is repeated with them."""
        known = facts(self.nodes[position])
        if (block := self.block_of(known.module)) or not known.source:
            return block
        for period in self._repeated:
            if 0 <= position - period.start < period.length and period.repeat.module.startswith(known.module):
                return period.repeat
        return None

    def _keeps_pace(self, node: fx.Node) -> bool:
        program = self._program
        if node.target is not ops.wait or ops.operand(node).target is not ops.start_reduce:
            return False
        if self._positions[ops.operand(node)] > self._last_product.get("backward", 0):
            return False
        assert program.partition and program.schedule
        return program.partition.zero(program.schedule.gradients[ops.literal(ops.operand(node))]) >= 2

    def _shifted(self, position: int) -> int:
        return position + self._shifts[bisect_right(self._stops, position)]

    def unroll(self, items: Sequence[tuple[int, Phase, Repeat | None, bool]]) -> tuple[np.ndarray, ...]:
        """For things that happen, in running order: which item each is, in which repetition, and when.

        An item is a position, its phase, its block, and whether it keeps pace with the blocks. Without that, what
        stands after a phase's last product happens there for all repetitions, as the waits at the end of backward do.
        """
        if not self._program.repeats:
            return np.arange(len(items)), np.zeros(len(items), dtype=np.int64), np.array([each[0] for each in items])
        firsts, strides, counts = [], [], []
        for position, phase, block, keeps_pace in items:
            period = block and self._periods.get((phase, block.module))
            if period and (keeps_pace or position <= self._last_product[phase]):
                firsts.append(self._shifted(period.start) + position - period.start)
                strides.append(period.length)
            else:
                firsts.append(self._shifted(position))
                strides.append(0)
            counts.append(block.count if block else 1)
        which = np.repeat(np.arange(len(items)), counts)
        repetitions = np.arange(len(which)) - np.repeat(np.cumsum(counts) - counts, counts)
        keys = np.array(firsts)[which] + np.array(strides)[which] * repetitions
        phases = np.array([PHASES.index(each[1]) for each in items])[which]
        order = np.lexsort((which, keys, phases))
        return which[order], repetitions[order], keys[order]

    def moments_before(self, keys: np.ndarray) -> np.ndarray:
        """How many nodes have run when each of `unroll`'s things happens."""
        return np.searchsorted(np.maximum.accumulate(self._keys), keys)

    @cached_property
    def _by_position(self) -> tuple[np.ndarray, list[int]]:
        return np.argsort(self.origins, kind="stable"), [0, *np.cumsum(self.counts).tolist()]

    def moments(self, position: int) -> np.ndarray:
        """When the node at `position` runs, ascending. Past the last node, the optimizer does."""
        if position >= len(self.nodes):
            return np.array([len(self.origins)])
        moments, edges = self._by_position
        return moments[edges[position] : edges[position + 1]]
