"""What a run of the model's Python has relied on, and how to find the objects that it knew in a later call."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from autopar.capture.call import Call
from autopar.capture.nesting import Container, Nesting, has_leaves, put_together, take_apart, unflatten
from autopar.capture.state.guards import StateGuards
from autopar.capture.state.journal import Journal
from autopar.capture.state.places import MISSING, Kind, Place

Path: TypeAlias = tuple[int | None, ...]
"""From the arguments to one of their parts, by the parts' positions. None leads to an object's `__dict__`."""
_PASSED = 2
"""The length of the path to an argument itself."""


class _Unread:
    def __eq__(self, other: object) -> bool:
        return True


class Reference(NamedTuple):
    """An object by its number in the guards, or by its path in the arguments, or else as itself."""

    number: int | None = None
    path: Path | None = None
    value: Any = None

    def resolve(self, objects: list[Any], call: Call) -> Any:
        if self.path is None:
            return self.value if self.number is None else objects[self.number]
        found: Any = call.given
        for step in self.path:
            found = vars(found) if step is None else (take_apart(found) or ([], None))[0][step]
        return found


@dataclass(frozen=True)
class Premises:
    key: dict[str, Any]
    arguments: Any
    """Their nesting, in which what was not read equals anything."""
    state: StateGuards

    def objects(self, call: Call) -> list[Any] | str:
        """The guards' objects for this call, or else what has changed."""
        if self.key != call.key:
            return f"{next(name for name in self.key if self.key[name] != call.key[name])} has changed"
        if self.arguments != call.arguments:
            return "an argument that is no tensor has changed"
        return self.state.objects(call.parameters, call.tensors)


class ArgumentCopy:
    """A call's arguments with other tensors, which a trace may change as it likes."""

    def __init__(self, call: Call, tensors: list[Any]) -> None:
        self._call, self._tensors = call, tensors
        self._parts: dict[Path, Any] = {}
        self.paths: dict[int, Path] = {}
        """By id, where each container in the copy lies."""
        self.plain: set[int] = set()
        """The ids of those without tensors."""
        self._held: set[int] = set()
        """The ids of the values that can only be reached by a key or as an attribute."""
        self.args, self.kwargs = self._build(call.arguments, ())

    def _build(self, nesting: Nesting, path: Path) -> Any:
        if not isinstance(nesting, Container):
            return self._parts.setdefault(path, unflatten(nesting, self._tensors))
        children = [self._build(child, (*path, position)) for position, child in enumerate(nesting.children)]
        built = self._parts[path] = put_together(nesting, children)
        self.paths[id(built)] = path
        self.plain.update(() if has_leaves(nesting) else [id(built)])
        if (namespace := Place(built, Kind.NAMESPACE).get()) is not MISSING:
            self.paths[id(namespace)] = (*path, None)
            self._held.update(map(id, namespace.values()))
        elif type(built) is dict and self._is_reachable(path):
            self._held.update(map(id, built.values()))
        return built

    def _is_reachable(self, path: Path) -> bool:
        """Not the state that pickling takes from an object, which only the object's own code gets to see."""
        parent: Any = self._call.arguments
        for step in path[:-1]:
            parent = parent.children[step]
        return parent.tree is not None

    def premises(self, journal: Journal) -> Premises:
        """Once the journal has been undone."""
        reads = [each for each in journal.reads if id(each.place.owner) not in self.paths]
        state = StateGuards(reads, [*self._call.parameters, *self._call.tensors])
        return Premises(self._call.key, self._pattern(self._call.arguments, (), journal.seen), state)

    def _pattern(self, nesting: Nesting, path: Path, seen: set[int]) -> Any:
        part = id(self._parts[path])
        if len(path) > _PASSED and part in self._held and part not in seen and not has_leaves(nesting):
            return _Unread()
        if not isinstance(nesting, Container):
            return nesting
        children = (self._pattern(child, (*path, position), seen) for position, child in enumerate(nesting.children))
        return replace(nesting, children=tuple(children))
