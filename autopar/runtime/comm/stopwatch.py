"""When a rank computes, waits for others and steps its optimizer. Nothing here makes the host wait for a GPU."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_MOST_MARKS = 2**20
"""About 100 MB. What follows in a very long block is not recorded."""


class Span(NamedTuple):
    kind: str
    name: str
    start: float
    stop: float
    own_seconds: float
    """Without the spans inside it."""


class Stopwatch:
    """On a GPU a mark is an event on the current stream, so the times are the device's."""

    def __init__(self, device: torch.device, on_saved: Callable[[Any, Mapping[str, Any]], None]) -> None:
        """`on_saved` is given each forward's state, which lives until its backward, and what it keeps for that."""
        self._device, self.on_saved = device, on_saved
        self._marks: list[tuple[Any, str | None, str]] = []
        self._origin = self._now()

    @property
    def is_full(self) -> bool:
        return len(self._marks) >= _MOST_MARKS

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def begin(self, kind: str, name: str) -> None:
        if not self.is_full:
            self._marks.append((self._now(), kind, name))

    def end(self) -> None:
        if not self.is_full:
            self._marks.append((self._now(), None, ""))

    @contextmanager
    def timing(self, kind: str, name: str) -> Iterator[None]:
        self.begin(kind, name)
        try:
            yield
        finally:
            self.end()

    def spans(self) -> list[Span]:
        """Those that have ended, by their start, in seconds since the stopwatch was made."""
        if is_gpu := self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        spans: list[Span] = []
        opened: list[list[Any]] = []
        for mark, kind, name in self._marks:
            now = self._origin.elapsed_time(mark) / 1e3 if is_gpu else mark - self._origin
            if kind is not None:
                opened.append([kind, name, now, 0.0])
            elif opened:
                outer_kind, outer_name, start, inner_seconds = opened.pop()
                spans.append(Span(outer_kind, outer_name, start, now, now - start - inner_seconds))
                if opened:
                    opened[-1][3] += now - start
        return sorted(spans, key=lambda each: (each.start, -each.stop))
