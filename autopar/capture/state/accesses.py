"""What Python's operations on objects amount to, as reads and writes of places."""

import array
import gc
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from autopar.capture.nesting import SCALARS
from autopar.capture.state.callees import GETTERS, full_name, hides_reads
from autopar.capture.state.disguise import FAKES, is_marked
from autopar.capture.state.journal import Journal, Touch
from autopar.capture.state.places import (
    CONTAINERS,
    MISSING,
    Kind,
    Place,
    builtin_base,
    class_entry,
    is_builtin,
    is_slot_wrapper,
)

_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_BUFFERS = (bytearray, memoryview, array.array)
_INERT = {*FAKES, int, float, bool, type(None), torch.SymInt, torch.Size, torch.dtype, slice}
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Unguardable(Exception):
    """The message says what the model does, and follows "The model"."""


def _is_python(function: Any) -> bool:
    return function is None or type(function) is types.FunctionType


def _is_borrowed(kind: type, method: str) -> bool:
    """Whether a class has a compiled function of another name for this special method."""
    found = MISSING if is_builtin(kind) else class_entry(kind, method)
    return found is not MISSING and not _is_python(found) and getattr(found, "__name__", "") != method


class Accesses:
    def __init__(self, journal: Journal, real_of: Callable[[Any], torch.Tensor | None]) -> None:
        """`real_of` gives the tensor of the model's state that a fake stands for."""
        self.journal, self._real_of = journal, real_of
        self.tagged: dict[int, Any] = {}
        """The fakes on which an attribute was set."""
        self.is_throwaway: Callable[[], bool] = lambda: False
        """Whether the run only goes on to see if the model raises, and so may do with a message what it likes."""
        self.by_model = False
        """Whether the present access is made by the model's code, and not by torch's."""

    def load(self, place: Place, is_tally: bool = False) -> Touch | None:
        """Returns the place's record if the load is a tally's, and so no read."""
        touch = self.journal.tally(place) if is_tally else None
        if touch is None:
            self.journal.read(place)
        return touch

    def namespace(self, owner: Any) -> Any:
        return self.journal.read(Place(owner, Kind.NAMESPACE))

    def _on_class(self, kind: type, name: str) -> Any:
        return class_entry(kind, name) if is_builtin(kind) else self.journal.read(Place(kind, Kind.CLASS_ENTRY, name))

    def read_class(self, owner: Any, name: str) -> Any:
        if not is_builtin(type(owner)) and self.journal.is_old(owner):
            self.journal.read(Place(owner, Kind.TYPE))
        return self._on_class(type(owner), name)

    def read_inherited(self, kind: type, name: str) -> None:
        for base in kind.__mro__:
            self._on_class(base, name)

    def read_attribute(self, owner: Any, name: str, is_tally: bool = False) -> Touch | None:
        kind = type(owner)
        self._require_known(name)
        if kind in FAKES:
            self._read_of_fake(owner, name)
        elif kind is super:
            self.read_inherited(owner.__self_class__ or object, name)
        elif issubclass(kind, type):
            if name == "__dict__":
                self.read_everything(owner)
            elif not is_builtin(owner):
                return self.load(Place(owner, Kind.CLASS_ENTRY, name), is_tally and name in vars(owner))
        elif kind not in _INERT:
            found = self.read_class(owner, name)
            if id(owner) in self.journal.old or issubclass(kind, types.ModuleType):
                return self._read_of_old(owner, name, found, is_tally)
        return None

    def _read_of_old(self, owner: Any, name: str, found: Any, is_tally: bool) -> Touch | None:
        kind = type(owner)
        if _is_borrowed(kind, "__getattr__") or (type(found) is property and type(found.fget) in GETTERS):
            self._reach_by_compiled_code(owner, name)
        if issubclass(kind, np.ndarray):
            self.consume([owner])
        elif name == "__dict__":
            self.namespace(owner)
        elif type(found) in _DESCRIPTORS:
            if found.__objclass__.__module__ not in ("builtins", "torch._C"):
                return self.load(Place(owner, Kind.MEMBER, found), is_tally)
        elif isinstance(entries := Place(owner, Kind.NAMESPACE).get(), dict):
            setter = class_entry(kind, "__setattr__")
            is_plain = found is MISSING or isinstance(found, SCALARS)
            is_plain = is_plain and (setter is nn.Module.__setattr__ or is_slot_wrapper(kind, "__setattr__"))
            return self.load(Place(self.namespace(owner), Kind.ITEM, name), is_tally and is_plain and name in entries)
        return None

    def _reach_by_compiled_code(self, owner: Any, name: str) -> None:
        """As with `__getattr__ = dict.get`, or a property made of an `itemgetter`."""
        if not issubclass(type(owner), dict | list | tuple):
            raise Unguardable(f"reaches .{name} through compiled code")
        self.consume([owner], deep=False)

    def read_everything(self, owner: Any) -> None:
        """All its attributes, as a copy or a list of its members does."""
        if isinstance(owner, type):
            names = list(vars(owner))
        else:
            self.consume([self.namespace(owner), owner], deep=False)
            members = (item for base in type(owner).__mro__ for item in vars(base).items())
            names = [name for name, each in members if type(each) is types.MemberDescriptorType]
        for name in (each for each in names if each != "__dict__"):
            self.read_attribute(owner, name)

    def assign(self, owner: Any, name: str, *value: Any) -> None:
        """An assignment, or without a value a deletion. A class's own method for it is watched when it runs."""
        method = "__setattr__" if value else "__delattr__"
        if _is_borrowed(type(owner), method):
            if self.journal.is_old(owner):
                self._reach_by_compiled_code(owner, name)
        elif is_slot_wrapper(type(owner), method):
            self.write_attribute(owner, name, *value)

    def _read_of_fake(self, fake: Any, name: str) -> None:
        if (real := self._real_of(fake)) is None:
            return
        if name in ("grad", "grad_fn", "_version") and self.by_model:
            raise Unguardable(f"reads the .{name} of one of its tensors")
        if class_entry(type(fake), name) is MISSING and name not in vars(fake):
            value = self.journal.read(Place(self.namespace(real), Kind.ITEM, name))
            if value is not MISSING:
                vars(fake)[name] = value

    def write_attribute(self, owner: Any, name: str, value: Any = MISSING) -> None:
        """As `object.__setattr__` or `type.__setattr__` does it."""
        kind = type(owner)
        self._require_known(name)
        found = class_entry(kind, name)
        if kind in FAKES:
            if name != "data" and self._real_of(owner) is not None:
                raise Unguardable(f"sets .{name} on one of its tensors")
            if found is MISSING:
                self.tagged[id(owner)] = owner
        elif issubclass(kind, type):
            self.journal.write(Place(owner, Kind.CLASS_ENTRY, name), value)
        elif not self.journal.is_old(owner):
            return
        elif name in ("__class__", "__dict__"):
            self.journal.write(Place(owner, Kind.TYPE if name == "__class__" else Kind.NAMESPACE), value)
        elif type(found) in _DESCRIPTORS:
            self.journal.write(Place(owner, Kind.MEMBER, found), value)
        elif not hasattr(type(found), "__set__") and isinstance(entries := self.namespace(owner), dict):
            self.journal.write(Place(entries, Kind.ITEM, name), value)

    def _is_key(self, key: Any) -> bool:
        """Whether a later call would look up an equal one."""
        if type(key) is tuple:
            return all(map(self._is_key, key))
        return isinstance(key, SCALARS) or (self.journal.is_old(key) and type(key).__hash__ is object.__hash__)

    def item(self, owner: Any, key: Any) -> Place | None:
        """The one entry of an old dict that an access touches. Otherwise the access reads the whole container."""
        self.consume([key])
        if id(owner) in self.journal.old and issubclass(type(owner), dict) and self._is_key(key):
            return Place(owner, Kind.ITEM, key)
        if self.journal.is_old(owner) and any(
            _is_borrowed(type(owner), each) for each in ("__getitem__", "__setitem__")
        ):
            self.read_everything(owner)
        self.consume([owner], deep=False)
        return None

    def consume(self, values: Iterable[Any], deep: bool = True, is_message: bool = False) -> None:
        """Code that is not watched gets these, and may read or change the containers among them."""
        pending, seen = list(values), set()
        while pending:
            if (kind := type(value := pending.pop())) in _INERT or id(value) in seen:
                continue
            seen.add(id(value))
            if kind is str:
                self._require_known("" if is_message else value)
            elif kind in _VIEWS:
                pending += gc.get_referents(value)
            elif kind is types.BuiltinMethodType and issubclass(type(value.__self__), CONTAINERS):
                pending.append(value.__self__)
            else:
                contents = self._contents(value, deep)
                pending += contents if deep else ()

    def _contents(self, value: Any, is_passed: bool) -> Iterable[Any]:
        kind, is_old = type(value), id(value) in self.journal.old
        if issubclass(kind, tuple):
            return tuple.__iter__(value)
        if issubclass(kind, CONTAINERS):
            if is_old and issubclass(kind, np.ndarray) and value.dtype.hasobject:
                raise Unguardable("reads an array of objects")
            place = Place(value, Kind.CONTENTS)
            return self.journal.read(place) if is_old else () if issubclass(kind, np.ndarray) else place.get()
        if is_old and (is_slot_wrapper(kind, "__next__") or issubclass(kind, _BUFFERS)):
            raise Unguardable(f"uses a {kind.__name__} that outlives the call")
        if is_old and builtin_base(kind) is types.SimpleNamespace:
            return [self.namespace(value)]
        if is_passed and hides_reads(value):
            raise Unguardable(f"hands {full_name(value)[1]} to compiled code")
        return ()

    def _require_known(self, text: Any) -> None:
        if is_marked(text) and not self.is_throwaway():
            raise Unguardable("works with text that it has made from a tensor")
