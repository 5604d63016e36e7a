"""Where a model is cut into pipeline stages, and the order in which ranks run the stages on the micro-batches.

There are `ranks * virtual_stages` stages, and stage s runs on rank `s % ranks`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple


@dataclass(frozen=True)
class Cut:
    """It names no node, so it applies to every trace of the model."""

    homes: tuple[frozenset[int], ...]
    """Per parameter, the stages that read it. A tied weight may have several."""
    starts: tuple[tuple[int, int], ...] = ()
    """Where each stage after the first begins: a block's first parameter, and how many blocks before it have that."""
    between_blocks: bool = True
    """False where the model has fewer blocks than stages, and is cut between single products."""
    seconds: tuple[tuple[float, float], ...] = ()
    """Per stage, forward and backward of one micro-batch of the example, before recomputation."""


class Task(NamedTuple):
    stage: int
    micro_batch: int
    is_backward: bool
    is_late: bool = False
    """Whether it is the part of a backward that was put off: the weights' gradients."""


class Message(NamedTuple):
    """What one task hands to the same task of the neighbouring stage."""

    sender: Task

    @property
    def receiver(self) -> Task:
        return self.sender._replace(stage=self.sender.stage + (-1 if self.sender.is_backward else 1))


@dataclass(frozen=True)
class Timetable:
    kind: str
    """`"gpipe"`, `"1f1b"`, `"interleaved"`, `"zero_bubble"`, or `"forward"` for evaluation."""
    ranks: int
    virtual_stages: int
    micro_batches: int

    @property
    def stages(self) -> int:
        return self.ranks * self.virtual_stages

    def tasks(self, rank: int) -> list[Task]:
        """Some forwards, then a forward and a backward in turn, then the remaining backwards."""
        count = max(1, self.micro_batches // self.ranks)
        groups = [range(self.micro_batches * i // count, self.micro_batches * (i + 1) // count) for i in range(count)]
        own = range(rank, self.stages, self.ranks)
        forwards = [Task(stage, each, False) for group in groups for stage in own for each in group]
        if self.kind == "forward":
            return forwards
        backwards = [Task(stage, each, True) for group in groups for stage in reversed(own) for each in group]
        ahead = self.in_flight(rank) - 1
        steady = [task for pair in zip(forwards[ahead:], backwards, strict=False) for task in pair]
        tasks = forwards[:ahead] + steady + backwards[len(forwards) - ahead :]
        return list(self._with_late_parts(tasks, rank)) if self.kind == "zero_bubble" else tasks

    def put_off(self, rank: int) -> int:
        """How many backwards' late parts may wait while another backward runs."""
        return min(rank, self.micro_batches - 1) if self.kind == "zero_bubble" else 0

    def _with_late_parts(self, tasks: list[Task], rank: int) -> Iterator[Task]:
        waiting: list[Task] = []
        for task in tasks:
            yield task
            waiting += [task._replace(is_late=True)] * task.is_backward
            if len(waiting) > self.put_off(rank):
                yield waiting.pop(0)
        yield from waiting

    def in_flight(self, rank: int) -> int:
        """The most forwards whose activations a rank holds at once."""
        everything, later = self.micro_batches * self.virtual_stages, self.ranks - 1 - rank
        if self.kind in ("gpipe", "forward"):
            return everything if self.kind == "gpipe" else 1
        group = -(-self.micro_batches // max(1, self.micro_batches // self.ranks))
        return min(
            everything, 1 + (later if self.virtual_stages == 1 else 2 * later + (self.virtual_stages - 1) * group)
        )

    def message(self, task: Task) -> Message | None:
        return Message(task) if 0 <= Message(task).receiver.stage < self.stages and not task.is_late else None

    def times(
        self, seconds: Callable[[Task], float], delay: Callable[[Task], float] = lambda task: 0.0
    ) -> dict[Task, tuple[float, float]]:
        """When each task starts and stops, if a task's message takes `delay` to arrive."""
        queues = [self.tasks(rank)[::-1] for rank in range(self.ranks)]
        free, times = [0.0] * self.ranks, {}
        arrived = {task: 0.0 for task in queues[0] if task.stage == 0 and not task.is_backward}
        pending = [0]
        while pending:
            queue = queues[rank := pending.pop()]
            while queue and (queue[-1] in arrived or queue[-1].is_late):
                start = max(free[rank], arrived.get(task := queue.pop(), 0.0))
                free[rank] = start + seconds(task)
                times[task] = (start, free[rank])
                if message := self.message(task):
                    arrived[message.receiver] = free[rank] + delay(task)
                    pending.append(message.receiver.stage % self.ranks)
                elif not task.is_backward:
                    arrived[task._replace(is_backward=True)] = free[rank]
        return times

    def script(self, rank: int) -> list[Task | tuple[Message, ...]]:
        """A rank's tasks, and between them the batches of messages that it sends and receives."""
        return _scripts(self)[rank]

    @cached_property
    def nominal_times(self) -> dict[Task, tuple[float, float]]:
        return self.times(lambda task: 2.0 if task.is_backward and self.kind != "zero_bubble" else 1.0)


@lru_cache(maxsize=64)
def _scripts(timetable: Timetable) -> list[list[Task | tuple[Message, ...]]]:
    """Both ends post a message at the moment when it would be ready if a backward took twice a forward.

    That is one order for all ranks, so sends that block until they are received, as NCCL's do, cannot deadlock.
    """
    times, ranks = timetable.nominal_times, timetable.ranks
    batches: list[dict[float, list[Message]]] = [defaultdict(list) for _ in range(ranks)]
    for task in sorted(times):
        if message := timetable.message(task):
            for end in (task, message.receiver):
                batches[end.stage % ranks][times[task][1]].append(message)

    def entries(rank: int) -> Iterator[tuple[float, bool, Task | tuple[Message, ...]]]:
        yield from ((moment, False, tuple(batch)) for moment, batch in batches[rank].items())
        yield from ((times[task][0], True, task) for task in timetable.tasks(rank))

    return [[entry for *_, entry in sorted(entries(rank), key=lambda each: each[:2])] for rank in range(ranks)]
