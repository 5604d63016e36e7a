"""The loop over a step's micro-batches, with or without a pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from autopar.ir.pipeline import Message, Task, Timetable
from autopar.runtime.execute.session import Session


class MicroBatchLoop(ABC):
    """Plays this rank's part of a timetable. With one stage, each forward is followed by its backward."""

    def __init__(self, session: Session, timetable: Timetable) -> None:
        self._session, self._timetable, self._world = session, timetable, session.gradients.world

    def run(self) -> None:
        for entry in self._timetable.script(self._world.index("pp")):
            if not isinstance(entry, Task):
                self._deliver(entry)
            elif not entry.is_backward:
                self._forward(entry)
            elif entry.micro_batch + 1 == self._timetable.micro_batches:
                self._backward(entry)
            else:
                with self._session.deferring():
                    self._backward(entry)

    @abstractmethod
    def _forward(self, task: Task) -> None: ...

    @abstractmethod
    def _backward(self, task: Task) -> None: ...

    def _deliver(self, messages: Sequence[Message]) -> None:
        assert not messages, "a single stage has no neighbour"
