"""The places where Python keeps something that can change, and how to read and write each kind."""

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import chain
from types import CellType, WrapperDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch

MISSING: Any = type("Missing", (), {})
"""What an empty place holds."""
CELL = vars(CellType)["cell_contents"]
CONTAINERS = (dict, list, set, deque, np.ndarray)
INTERCHANGEABLE = (*CONTAINERS, OrderedDict, defaultdict)
"""One of exactly these types is as good as another with the same contents."""
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_builtin(kind: type) -> bool:
    return not kind.__flags__ & _HEAP_TYPE or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def _builtin_base(kind: type) -> Any:
    """Its methods reach an instance's data without running the subclass's code."""
    return next(filter(is_builtin, kind.__mro__))


builtin_base: Callable[[type], Any] = lru_cache(maxsize=1024)(_builtin_base)


def class_entry(kind: type, name: str, default: Any = MISSING) -> Any:
    for base in kind.__mro__:
        if name in (entries := base.__dict__):
            return entries[name]
    return default


def is_slot_wrapper(kind: type, name: str) -> bool:
    return isinstance(class_entry(kind, name), WrapperDescriptorType)


def _namespace(owner: Any, key: None, default: Any) -> Any:
    try:
        return builtin_base(type(owner)).__getattribute__(owner, "__dict__")
    except AttributeError:
        return default


def _put_item(owner: dict[Any, Any], key: Any, value: Any) -> None:
    if value is not MISSING:
        builtin_base(type(owner)).__setitem__(owner, key, value)
    elif dict.__contains__(owner, key):
        builtin_base(type(owner)).__delitem__(owner, key)


def _contents(owner: Any, key: None, default: Any) -> tuple[Any, ...]:
    """A dict's keys and values alternate."""
    base = builtin_base(type(owner))
    if base is np.ndarray:
        return owner.shape, owner.dtype.str, owner.tobytes()
    return tuple(chain.from_iterable(base.items(owner)) if issubclass(base, dict) else base.__iter__(owner))


def _put_contents(owner: Any, key: None, contents: tuple[Any, ...]) -> None:
    base = builtin_base(type(owner))
    if base is np.ndarray:
        owner[...] = np.frombuffer(contents[2], owner.dtype).reshape(contents[0])
        return
    base.clear(owner)
    if issubclass(base, dict):
        for name, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(owner, name, value)
    else:
        (base.update if base is set else base.extend)(owner, contents)


def _put_class_entry(owner: type, name: str, value: Any) -> None:
    if name in owner.__dict__:
        type.__delattr__(owner, name)
    if value is not MISSING and class_entry(owner, name) is not value:
        type.__setattr__(owner, name, value)


def _member(owner: Any, descriptor: Any, default: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):  # An empty cell raises the latter.
        return default


def _put_member(owner: Any, descriptor: Any, value: Any) -> None:
    if value is not MISSING:
        descriptor.__set__(owner, value)
        return
    with suppress(AttributeError):
        descriptor.__delete__(owner)


def _put_context(owner: Any, key: None, value: Any) -> None:
    if value is not MISSING:
        owner.set(value)


class Kind(Enum):
    ITEM = (dict.get, _put_item)
    """Of a dict, and so also a global or an attribute."""
    CONTENTS = (_contents, _put_contents)
    CLASS_ENTRY = (class_entry, _put_class_entry)
    MEMBER = (_member, _put_member)
    """A slot, a cell's contents, or an attribute that C code computes. The key is its descriptor."""
    TYPE = (lambda owner, key, default: type(owner), lambda owner, key, kind: setattr(owner, "__class__", kind))
    NAMESPACE = (_namespace, lambda owner, key, entries: object.__setattr__(owner, "__dict__", entries))
    CONTEXT = (lambda owner, key, default: owner.get(default), _put_context)
    CACHED = (lambda owner, key, default: owner(*key[0], **dict(key[1])), None)
    """What a function returns for some arguments: one under `lru_cache`, or one that tells a setting."""
    DATA = (lambda owner, key, default: owner.data, lambda owner, key, data: setattr(owner, "data", data))

    def __init__(self, get: Callable[[Any, Any, Any], Any], put: Callable[[Any, Any, Any], None]) -> None:
        self.get, self.put = get, put


class Place(NamedTuple):
    owner: Any
    kind: Kind
    key: Any = None

    def get(self) -> Any:
        return self.kind.get(self.owner, self.key, MISSING)

    def put(self, value: Any) -> None:
        self.kind.put(self.owner, self.key, value)


class Write(NamedTuple):
    """A place's new value, or else steps that update whatever it holds: `("append", x)`, `("+=", 1)`."""

    place: Place
    value: Any
    steps: list[tuple[str, Any]]

    def apply(self) -> None:
        if not self.steps:
            self.place.put(self.value)
        for name, operand in self.steps:
            if self.place.kind is Kind.CONTENTS:
                getattr(builtin_base(type(self.place.owner)), name)(self.place.owner, operand)
            else:
                self.place.put(self.place.get() + operand if name == "+=" else self.place.get() - operand)


def is_same(left: Any, right: Any) -> bool:
    """The same object, or equal numbers or text, or tuples of such."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if type(left) is tuple:
        return len(left) == len(right) and all(map(is_same, left, right))
    return type(left) in (int, float, str, bytes) and left == right


def referent_tensor(value: Any) -> torch.Tensor | None:
    """Recurrent layers hold weak references to their weights."""
    return target if type(value) is weakref.ref and isinstance(target := value(), torch.Tensor) else None
