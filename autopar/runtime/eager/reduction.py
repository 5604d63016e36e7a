"""One eager call's part in a backward: fill the buckets as autograd makes gradients, and send them in order."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.program import Program
from autopar.runtime.execute.step import Step
from autopar.runtime.state.gradients import OpenBucket


class Reduction:
    def __init__(self, program: Program, step: Step, coming: Collection[int]) -> None:
        """`program` has only the nodes that open, reduce and keep buckets. `coming` are the gradients to wait for."""
        self._step, self._coming, self._nodes = step, set(coming), list(program.nodes)
        self._buckets = step.schedule.gradients
        sources = (ops.operand(node) for node in self._nodes if node.all_input_nodes)
        order = dict.fromkeys(ops.literal(each) for each in sources if each.target is ops.open_bucket)
        self._turns = {bucket: turn for turn, bucket in enumerate(order)}
        self._homes = {index: bucket for bucket in order for index in self._buckets[bucket].parameters}
        self._missing = {bucket: set(self._buckets[bucket].parameters) for bucket in order}
        """Per bucket that has yet to leave."""
        self._opened: dict[int, OpenBucket] = {}
        self._latest_turn = -1
        self._player = self._play()

    def take(self, index: int, gradient: torch.Tensor | None) -> bool:
        if (bucket := self._homes.get(index, -1)) not in self._missing:
            return False
        if gradient is not None:
            self._open(bucket).write(index, gradient.to_dense().to(self._step.world.device))
        self._missing[bucket].discard(index)
        self._latest_turn = max(self._latest_turn, self._turns[bucket])
        return True

    def advance(self) -> None:
        next(self._player, None)

    def finish(self) -> None:
        self._coming, self._latest_turn = set(), len(self._turns)
        self.advance()

    def _open(self, bucket: int) -> OpenBucket:
        if bucket not in self._opened:
            self._opened[bucket] = self._step.open_bucket(bucket)
        return self._opened[bucket]

    def _is_ready(self, bucket: int) -> bool:
        """Autograd does not announce what a reentrant checkpoint will bring, so that gets until backward is past it."""
        missing = self._missing[bucket]
        return not missing or (missing.isdisjoint(self._coming) and self._latest_turn > self._turns[bucket])

    def _play(self) -> Iterator[None]:
        values: dict[fx.Node, Any] = {}
        for node in (each for each in self._nodes if each.target is not ops.open_bucket):
            if (source := ops.operand(node)).target is ops.open_bucket:
                while not self._is_ready(bucket := ops.literal(source)):
                    yield
                self._open(bucket)
                values[source] = self._opened.pop(bucket)
                del self._missing[bucket]
            values[node] = getattr(Step, ops.name_of(node))(
                self._step, values.pop(source), *node.args[1:], **node.kwargs
            )
