"""Spans in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autopar.cost_models import timeline
from autopar.cost_models.prediction import StageCost
from autopar.runtime.comm.stopwatch import Span

_MICROSECONDS = 1e6


def trace_events(spans: Mapping[int, Sequence[Span]], predicted: StageCost | None) -> Iterator[dict[str, Any]]:
    """A process for each rank, and one for the prediction of a micro-batch and the update."""
    for rank, own in spans.items():
        yield _name("process", rank + 1, 1, f"rank {rank}")
        yield _name("thread", rank + 1, 1, "measured")
        for span in (each for each in own if each.kind != "mark"):
            yield _slice(rank + 1, 1, span.kind, span.name, span.start, span.stop)
    if predicted is None:
        return
    process, simulated = max(spans) + 2, list[timeline.Span]()
    timeline.simulate(predicted.last_events(), predicted.sharing, simulated)
    threads = {stream: number for number, stream in enumerate(dict.fromkeys(each.stream for each in simulated), 1)}
    yield _name("process", process, 1, "predicted")
    for stream, number in threads.items():
        yield _name("thread", process, number, str(stream or "compute"))
    for each in (each for each in simulated if each.stop > each.start):
        kind = "communication" if each.stream else "compute"
        yield _slice(process, threads[each.stream], kind, str(each.stream or kind), each.start, each.stop)


def _name(of: str, process: int, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{of}_name", "pid": process, "tid": thread, "args": {"name": name}}


def _slice(process: int, thread: int, kind: str, name: str, start: float, stop: float) -> dict[str, Any]:
    """Both ends are rounded, so that a slice never sticks out of the one around it."""
    first, last = round(start * _MICROSECONDS), round(stop * _MICROSECONDS)
    return {"ph": "X", "name": name, "cat": kind, "pid": process, "tid": thread, "ts": first, "dur": last - first}
