"""Compute and communication side by side: how long a step takes once they overlap."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Start:
    key: Hashable
    stream: Hashable
    """Collectives on one stream run one after another."""
    seconds: float


@dataclass(frozen=True)
class Wait:
    key: Hashable


Event: TypeAlias = float | Start | Wait
"""A float is that many seconds of compute."""


@dataclass(frozen=True)
class Span:
    stream: Hashable
    """None for compute."""
    start: float
    stop: float


@dataclass(frozen=True)
class Timeline:
    seconds: float
    compute_seconds: float
    communication_seconds: float
    waited: Mapping[Hashable, float]
    """By stream, how long compute stood still for it."""


def simulate(events: Iterable[Event], backend: str, spans: list[Span] | None = None) -> Timeline:
    """When each collective and each stretch of compute runs is appended to `spans`."""
    # Gloo moves bytes with the cores that compute, so only part of a collective runs behind compute for free.
    stolen = 0.5 if backend == "gloo" else 0.0
    now = computing = communicating = 0.0
    free: dict[Hashable, float] = {}
    done: dict[Hashable, tuple[float, Hashable]] = {}
    waited: dict[Hashable, float] = defaultdict(float)
    for event in events:
        if isinstance(event, Start):
            free[event.stream] = stop = max(now, free.get(event.stream, 0.0)) + event.seconds
            done[event.key] = (stop, event.stream)
            if spans is not None:
                spans.append(Span(event.stream, stop - event.seconds, stop))
            communicating += event.seconds
            now += stolen * event.seconds
        elif isinstance(event, Wait):
            stop, stream = done[event.key]
            waited[stream] += max(0.0, stop - now)
            now = max(now, stop)
        else:
            if spans is not None:
                spans.append(Span(None, now, now + event))
            now += event
            computing += event
    return Timeline(now, computing, communicating, waited)
