"""The record of which places a run has read and written, from which its writes can be undone.

Only what existed before the run counts. An object is known to be that old if the run found it in an old place.
"""

import enum
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from autopar.capture.state.disguise import FAKES
from autopar.capture.state.places import MISSING, Kind, Place, Write, is_same, referent_tensor

_WRAPPERS: tuple[type, ...] = (
    *(types.MethodType, types.BuiltinMethodType, types.MappingProxyType, functools.partial, functools.partialmethod),
    *(staticmethod, classmethod, property, frozenset, type({}.keys()), type({}.values()), type({}.items())),
)
"""These hand out what they hold without a read that could be seen."""


@dataclass(eq=False)
class Touch:
    place: Place
    before: Any
    shown: Any
    """`before`, with stand-ins for its tensors once it has been read."""
    source: str = ""
    """The line that read it. Empty while nothing depends on what it held."""
    is_overwritten: bool = False
    steps: list[tuple[str, Any]] = field(default_factory=list)
    awaits_store: bool = False
    """Whether the next write only completes the latest step."""


class Journal:
    def __init__(self, stand_in: Callable[[torch.Tensor], torch.Tensor | None], locate: Callable[[], str]) -> None:
        self._stand_in, self._locate = stand_in, locate
        self.old: dict[int, Any] = {}
        self.seen: set[int] = set()
        """The ids of all values that were read, numbers too."""
        self._touches: dict[tuple[int, Kind, Any], Touch] = {}
        self.reads: list[Touch] = []
        self._stored: dict[int, Any] = {}

    def is_old(self, value: Any) -> bool:
        return id(value) in self.old or isinstance(value, type | types.ModuleType)

    def meet(self, values: Iterable[Any]) -> None:
        for value in values:
            self.seen.add(id(value))
            if id(value) in self.old or id(value) in self._stored or type(value) in FAKES:
                continue
            self.old[id(value)] = value
            if isinstance(value, tuple):
                self.meet(tuple.__iter__(value))
            elif issubclass(type(value), _WRAPPERS):
                self.meet(gc.get_referents(value))
            elif issubclass(type(value), enum.Enum):
                self.meet([value.value])
            elif issubclass(type(value), weakref.ref):
                self.meet([weakref.ref.__call__(value)])

    def _touch(self, place: Place) -> Touch:
        key = (id(place.owner), place.kind, place.key)
        whole = self._touches.get((id(place.owner), Kind.CONTENTS, None)) if place.kind is Kind.ITEM else None
        if (touch := whole or self._touches.get(key)) is None:
            touch = self._touches[key] = Touch(place, before := place.get(), before)
        return touch

    def read(self, place: Place) -> Any:
        """What the place holds. From now on that has stand-ins for tensors."""
        touch = self._touch(place)
        if not touch.source and not touch.is_overwritten:
            touch.source = self._locate()
            self.reads.append(touch)
            self.meet(touch.before if place.kind is Kind.CONTENTS else [touch.before])
            if (shown := self._shown(touch.before)) is not touch.before and place.kind is not Kind.CACHED:
                touch.shown = shown
                place.put(self._shown(place.get()) if touch.steps else shown)
        return place.get()

    def _shown(self, value: Any) -> Any:
        if issubclass(type(value), torch.Tensor):
            return value if type(value) in FAKES or (shown := self._stand_in(value)) is None else shown
        if (target := referent_tensor(value)) is not None:
            return value if (shown := self._shown(target)) is target else weakref.ref(shown)
        if issubclass(type(value), tuple):
            entries = list(map(self._shown, tuple.__iter__(value)))
            if any(new is not old for new, old in zip(entries, tuple.__iter__(value), strict=True)):
                return tuple.__new__(type(value), entries)
        return value

    def write(self, place: Place, value: Any = MISSING) -> None:
        """Just before the place is assigned `value`."""
        touch = self._touch(place)
        self._note_stored(value)
        if touch.awaits_store:
            touch.awaits_store = False
        elif touch.place.kind is place.kind:
            touch.is_overwritten, touch.steps = True, []

    def _note_stored(self, value: Any) -> None:
        if id(value) not in self.old:
            self._stored[id(value)] = value

    def tally(self, place: Place) -> Touch | None:
        """A load whose value only goes back into the place, with something added. None if it must count as a read."""
        touch = self._touch(place)
        is_blind = not touch.source and not touch.is_overwritten and type(touch.before) in (int, float)
        return touch if is_blind else None

    def append(self, container: Any, method: str, value: Any) -> None:
        self._touch(Place(container, Kind.CONTENTS)).steps.append((method, value))

    def writes(self) -> list[Write]:
        """What a later call must do to leave things as this run has."""
        found = []
        for touch in (each for each in self._touches.values() if each.place.kind is not Kind.CACHED):
            if touch.steps and not touch.source:
                found.append(Write(touch.place, None, list(touch.steps)))
            elif not is_same(now := touch.place.get(), touch.shown) or (touch.is_overwritten and not touch.source):
                found.append(Write(touch.place, now, []))
        return found

    def written_since(self, earlier: list[Write]) -> str:
        """Names a place that has changed since `writes` gave those. Empty if there is none."""
        before = {(id(each.place.owner), *each.place[1:]): each for each in earlier}
        for write in self.writes():
            was = before.get((id(write.place.owner), *write.place[1:]))
            if was is None or len(was.steps) != len(write.steps) or not is_same(was.value, write.value):
                owner, _, key = write.place
                return repr(key) if isinstance(key, str) else f"in a {type(owner).__name__}"
        return ""

    def undo(self) -> None:
        for touch in reversed(self._touches.values()):
            if touch.place.kind is not Kind.CACHED and not is_same(touch.place.get(), touch.before):
                touch.place.put(touch.before)
