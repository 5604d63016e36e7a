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


@dataclass(frozen=True)
class Sharing:
    """What the streams take from compute and from each other."""

    stolen: Mapping[Hashable, float]
    """By stream, the share of a transfer's time for which compute stands still."""
    rivals: Mapping[Hashable, Mapping[Hashable, float]]
    """For two streams that use one link, the seconds that each loses per second in which both are busy."""


def simulate(events: Iterable[Event], sharing: Sharing, spans: list[Span] | None = None) -> Timeline:
    """When each collective and each stretch of compute runs is appended to `spans`."""
    now = computing = communicating = 0.0
    free: dict[Hashable, float] = defaultdict(float)
    latest: dict[Hashable, Hashable] = {}
    done: dict[Hashable, tuple[float, Hashable]] = {}
    waited: dict[Hashable, float] = defaultdict(float)
    for event in events:
        if isinstance(event, Start):
            stream, start = event.stream, max(now, free[event.stream])
            stop = start + event.seconds
            for rival, share in sharing.rivals.get(stream, {}).items():
                if (lost := share * min(event.seconds, free[rival] - start)) > 0:
                    stop += lost
                    free[rival] += lost
                    done[latest[rival]] = (free[rival], rival)
            free[stream], latest[stream], done[event.key] = stop, event.key, (stop, stream)
            if spans is not None:
                spans.append(Span(stream, start, stop))
            communicating += event.seconds
            now += sharing.stolen.get(stream, 0.0) * event.seconds
        elif isinstance(event, Wait):
            stop, stream = done[event.key]
            if stop > now:
                waited[stream] += stop - now
                now = stop
        else:
            if spans is not None:
                spans.append(Span(None, now, now + event))
            now += event
            computing += event
    return Timeline(now, computing, communicating, waited)
