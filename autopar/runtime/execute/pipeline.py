"""Run one rank's stages on the micro-batches, in the order of a timetable."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from autopar.ir.pipeline import Message, Task, Timetable
from autopar.runtime.comm.messages import Delivery, Payload, share
from autopar.runtime.execute.executable import Executable
from autopar.runtime.execute.micro_batches import MicroBatchLoop
from autopar.runtime.execute.session import Session
from autopar.runtime.execute.step import Step

_SIZES, _USED = ("sizes",), ("used",)
"""Keys that no node can be named: the sizes known so far, and the results that the loss has used."""


@dataclass(frozen=True)
class MicroBatch:
    stages: Sequence[Executable]
    """This rank's, in order."""
    tensors: Sequence[torch.Tensor]
    seed: int
    conclude: Callable[[list[Any]], dict[int, torch.Tensor]]
    """On the last stage: from the results to the tangents of those that the loss uses."""
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext
    """What each forward runs in."""


class PipelineRun(MicroBatchLoop):
    def __init__(self, session: Session, timetable: Timetable, micro_batches: Sequence[MicroBatch]) -> None:
        super().__init__(session, timetable)
        self._micro_batches = micro_batches
        self._delivery: Delivery | None = None
        self._outgoing: dict[Message, Payload] = {}
        self._incoming: dict[Task, tuple[Delivery, int]] = {}
        self._pending: dict[Task, tuple[Step, dict[Any, Any], dict[int, torch.Tensor]]] = {}
        """Per backward that has yet to run, its forward's step and saved values, and its tangents."""
        self._paused: dict[Task, Step] = {}
        self._present: frozenset[int] = frozenset()
        """The parameters that the backwards so far give a gradient, the paused ones among them."""

    def run(self) -> None:
        self._session.graphs.clear()
        with torch.no_grad():
            super().run()
            if self._delivery:
                self._delivery.wait()
            self._share_buffers()

    def _deliver(self, messages: Sequence[Message]) -> None:
        if self._delivery:
            self._delivery.wait()
        ranks = self._timetable.ranks
        arriving = [each for each in messages if each not in self._outgoing]
        leaving = [(each.receiver.stage % ranks, self._outgoing.pop(each)) for each in messages if each not in arriving]
        delivery = self._delivery = Delivery(self._world, leaving, [each.sender.stage % ranks for each in arriving])
        self._incoming |= {each.receiver: (delivery, position) for position, each in enumerate(arriving)}

    def _received(self, task: Task) -> Payload:
        if task not in self._incoming:
            return {}
        delivery, position = self._incoming.pop(task)
        return delivery.wait()[position]

    def _executable(self, task: Task) -> Executable:
        return self._micro_batches[task.micro_batch].stages[task.stage // self._timetable.ranks]

    def _forward(self, task: Task) -> None:
        micro_batch, inbox = self._micro_batches[task.micro_batch], self._received(task)
        with micro_batch.scope():
            step, results, saved = self._executable(task).run_forward(
                micro_batch.tensors, micro_batch.seed, inbox, inbox.pop(_SIZES, {})
            )
        if message := self._timetable.message(task):
            self._outgoing[message], step.outbox = {**step.outbox, _SIZES: step.sizes}, {}
        tangents = {} if message else micro_batch.conclude(results)
        if self._timetable.kind != "forward":
            self._pending[task._replace(is_backward=True)] = (step, saved, tangents)

    def _backward(self, task: Task) -> None:
        if task.is_late:
            step = self._paused.pop(task._replace(is_late=False))
            step.present = self._present = self._present.union(step.present)
            if step.resume:
                step.resume()
            return
        step, saved, tangents = self._pending.pop(task)
        step.inbox = self._received(task)
        used = step.inbox.pop(_USED, frozenset(tangents))
        self._executable(task).run_backward(step, saved, tangents, used, None, self._session.defer)
        step.inbox.clear()
        if message := self._timetable.message(task):
            self._outgoing[message], step.outbox = {**step.outbox, _USED: used}, {}
        if self._timetable.kind == "zero_bubble":
            self._paused[task] = step

    def _share_buffers(self) -> None:
        """What a stage has updated in place, such as batch norm's statistics, every rank may be asked for."""
        world = self._world
        updated = {
            id(each.tensors[index]): ((number, index), each.tensors[index])
            for number, each in enumerate(self._micro_batches)
            for stage in each.stages
            for index in sorted(stage.written)
        }
        if not world.roll_call("finishing a pipeline's step", "pp", numbers=(len(updated), 0, 0))[0]:
            return
        for place in range(world.mesh.size("pp")):
            for (number, index), value in share(world, place, dict(updated.values())).items():
                self._micro_batches[number].tensors[index].copy_(value)
