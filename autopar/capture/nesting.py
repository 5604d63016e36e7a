"""Take the tensors out of nested arguments and results, and put others in their place."""

import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from autopar.errors import CaptureError
from autopar.torch_private import pytree

SCALARS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, torch.dtype, torch.device)
_OPAQUE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, torch.nn.Module, torch.Generator)
_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Leaf:
    index: int


@dataclass(frozen=True)
class Known:
    """An object that exists before the call, and may be another one in each."""

    index: int


@dataclass(frozen=True)
class Constant:
    kind: type
    """Keeps 1, 1.0 and True apart."""
    value: Any


@dataclass(frozen=True)
class Container:
    tree: Any
    """A pytree spec, or None for an object that is rebuilt the way `copy` and `pickle` would."""
    children: tuple["Nesting", ...]
    keys: tuple[Any, ...] = ()
    """The children's, where rebuilding would leave some out and so shift the integer indices of a `ModelOutput`."""


Nesting: TypeAlias = Leaf | Known | Constant | Container
DROPPED = Constant(type(None), None)
"""Stands for an object that a graph cannot return. It keeps its place in a mapping that leaves out `None`."""


class Leaves:
    """The distinct tensors of a call, in the order met. One that is met twice stays one tensor in the trace."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._indices: dict[int, int] = {}
        self.containers: dict[int, tuple[Any, Container]] = {}
        """By id, those met so far. One that is met twice is put together once."""

    def index(self, value: Any) -> int | None:
        return self._indices.get(id(value))

    def add(self, value: Any) -> int:
        index = self._indices.setdefault(id(value), len(self.values))
        if index == len(self.values):
            self.values.append(value)
        return index


def is_attention_cache(value: Any) -> bool:
    return any(cls.__name__ == "Cache" and cls.__module__.startswith("transformers") for cls in type(value).__mro__)


def take_apart(value: Any) -> tuple[list[Any], Any] | None:
    """An object's parts and its `Container.tree`. None if it has none."""
    children, tree = pytree.tree_flatten(value, is_leaf=lambda each: each is not value)
    if not tree.is_leaf():
        return children, tree
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:
        return None
    if isinstance(recipe, str):
        return None
    build, arguments, state, items, entries = (*recipe, None, None, None)[:5]
    return [build, arguments, state, list(items or ()), list(entries or ())], None


def flatten(value: Any, leaves: Leaves, special: Callable[[Any], Nesting | None]) -> Nesting:
    """The structure of `value`, its tensors added to `leaves`. `special` may take over any object on the way."""
    if (nesting := special(value)) is not None:
        return nesting
    if isinstance(value, _LEAVES):
        return Leaf(leaves.add(value))
    if id(value) in leaves.containers:
        return leaves.containers[id(value)][1]
    if isinstance(value, SCALARS + _OPAQUE) or (parts := take_apart(value)) is None:
        return Constant(type(value), value)
    children, tree = parts
    try:
        nested = tuple(flatten(child, leaves, special) for child in children)
    except RecursionError:
        raise CaptureError(
            f"A {type(value).__name__} among the model's arguments or results refers to itself."
        ) from None
    keeps_places = isinstance(value, OrderedDict) and tree is not None and any(each is DROPPED for each in nested)
    leaves.containers[id(value)] = value, Container(tree, nested, tuple(value) if keeps_places else ())
    return leaves.containers[id(value)][1]


def has_leaves(nesting: Nesting) -> bool:
    return isinstance(nesting, Leaf) or (isinstance(nesting, Container) and any(map(has_leaves, nesting.children)))


def leaves_in(nesting: Nesting) -> Iterator[int]:
    if isinstance(nesting, Leaf):
        yield nesting.index
    elif isinstance(nesting, Container):
        for child in nesting.children:
            yield from leaves_in(child)


def unflatten(
    nesting: Nesting, leaves: Sequence[Any], known: Sequence[Any] = (), made: dict[int, Any] | None = None
) -> Any:
    if isinstance(nesting, Leaf):
        return leaves[nesting.index]
    if isinstance(nesting, Constant):
        return nesting.value
    if isinstance(nesting, Known):
        return known[nesting.index]
    made = {} if made is None else made
    if id(nesting) not in made:
        made[id(nesting)] = put_together(nesting, [unflatten(child, leaves, known, made) for child in nesting.children])
    return made[id(nesting)]


def put_together(nesting: Container, children: list[Any]) -> Any:
    if nesting.tree is not None:
        value = pytree.tree_unflatten(children, nesting.tree)
        for key, child in zip(nesting.keys, children, strict=False):
            value[key] = child
            value.move_to_end(key)
        return value
    build, arguments, state, items, entries = children
    value = build(*arguments)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        for attributes in state if isinstance(state, tuple) else (state,):
            for name, attribute in (attributes or {}).items():
                object.__setattr__(value, name, attribute)
    for item in items:
        value.append(item)
    for key, entry in entries:
        value[key] = entry
    return value
