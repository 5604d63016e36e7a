"""The Python state that a model's forward can read or write: attributes, hooks, closures and globals.

A trace bakes that state in, so it is valid only while the state is the same. Tensors in it are the exception: they
become inputs of the graph. Whatever forward changes in it is undone after the trace and done again on every call.
"""

import argparse
import dataclasses
import functools
import operator
import random
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from autopar.capture.nesting import SCALARS, Leaves
from autopar.capture.user_code import is_users, names_in

MISSING: Any = type("Missing", (), {})
"""What an unset cell, attribute or global holds."""
_LARGEST_CONTAINER = 10_000
_DEEPEST = 8
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules", *_HOOKS}
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


@dataclass(frozen=True, eq=False)
class Holder:
    """Something mutable: a whole dict or list, or one named entry of a namespace that is too large to watch whole."""

    target: Any
    name: str | None = None

    def read(self) -> dict[Any, Any]:
        if self.name is None:
            return dict(self.target) if isinstance(self.target, dict) else dict(enumerate(self.target))
        if isinstance(self.target, dict):
            return {self.name: self.target.get(self.name, MISSING)}
        try:
            return {self.name: getattr(self.target, self.name)}
        except (AttributeError, ValueError):
            return {self.name: MISSING}

    def write(self, entries: dict[Any, Any]) -> None:
        if isinstance(self.target, list):
            self.target[:] = entries.values()
        elif self.name is None:
            self.target.clear()
            self.target.update(entries)
        elif isinstance(self.target, dict):
            self.target.update(entries)
            if entries[self.name] is MISSING:
                del self.target[self.name]
        elif entries[self.name] is MISSING:
            delattr(self.target, self.name)
        else:
            setattr(self.target, self.name, entries[self.name])


class PythonState:
    """A snapshot of everything reachable from a model. Two with equal `key`s lead to the same trace."""

    def __init__(self, model: nn.Module) -> None:
        self.holders: list[Holder] = []
        self.tensors = Leaves()
        self.generators: list[Any] = []
        self.key: list[Any] = []
        self.objects: dict[int, Any] = {}
        self._named: set[tuple[int, str]] = set()
        self._visit(model, 0)
        for name in _HOOKS:
            self._visit(vars(nn.modules.module)[f"_global{name}"], 0, in_hook=True)
        self._dicts = [each.target for each in self.holders if each.name is None and isinstance(each.target, dict)]
        self._lists = [each.target for each in self.holders if isinstance(each.target, list)]
        self._entries = [each for each in self.holders if each.name is not None]
        self._seen = self._contents()

    def _contents(self) -> list[Any]:
        entries = (each.read().values() for each in self._entries)
        return list(chain.from_iterable(chain(self._dicts, map(dict.values, self._dicts), self._lists, entries)))

    def is_current(self) -> bool:
        """Whether every holder still holds the very same objects. This runs on each call."""
        contents = self._contents()
        return len(contents) == len(self._seen) and all(map(operator.is_, contents, self._seen))

    def _visit(self, value: Any, depth: int, in_hook: bool = False) -> None:
        if isinstance(value, torch.Tensor):
            self.key.append(("tensor", self.tensors.add(value)))
        elif isinstance(value, (*SCALARS, np.generic)):
            self.key.append((type(value), repr(value) if isinstance(value, float) else value))
        elif isinstance(value, tuple) and len(value) <= _LARGEST_CONTAINER:
            self.key.append((type(value), len(value)))
            for each in value:
                self._visit(each, depth, in_hook)
        elif isinstance(value, set | frozenset) and len(value) <= _LARGEST_CONTAINER:
            self.key.append(frozenset(value))
        elif id(value) in self.objects or depth > _DEEPEST:
            self.objects[id(value)] = value
            self.key.append(id(value))
        else:
            self.objects[id(value)] = value
            self.key.append(type(value) if isinstance(value, list | dict) else id(value))
            self._enter(value, depth + 1, in_hook)

    def _enter(self, value: Any, depth: int, in_hook: bool) -> None:
        if isinstance(value, nn.Module):
            self._hold(Holder(vars(value)), 0, False)
            self._enter_method(type(value), "forward", 0, False)
        elif isinstance(value, dict | list):
            if len(value) <= _LARGEST_CONTAINER:
                self._hold(Holder(value), depth, in_hook)
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, types.FunctionType):
            self._enter_function(value, None, depth, in_hook)
        elif isinstance(value, types.MethodType):
            self._visit((value.__self__, value.__func__), depth, in_hook)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), depth, in_hook)
        elif isinstance(value, type):
            if issubclass(value, torch.autograd.Function):
                for name in ("forward", "backward"):
                    self._enter_method(value, name, depth, in_hook)
        elif isinstance(value, nn.modules.module._WrappedHook):
            self._visit(value.hook, depth, in_hook)
        elif hasattr(value, "__dict__") and _is_record(value):
            self._hold(Holder(vars(value)), depth, in_hook)
            self._enter_method(type(value), "__call__", depth, in_hook)

    def _hold(self, holder: Holder, depth: int, in_hook: bool) -> None:
        if holder.name is not None:
            if (id(holder.target), holder.name) in self._named:
                return
            self._named.add((id(holder.target), holder.name))
        self.holders.append(holder)
        entries = holder.read()
        self.key.append(tuple(each if isinstance(each, SCALARS) else id(each) for each in entries))
        for name, value in entries.items():
            if not isinstance(name, str):
                self._visit(value, depth, in_hook)
            elif name not in _BOOKKEEPING:
                self._visit(value, depth, in_hook or name in _HOOKS)

    def _enter_method(self, cls: type, name: str, depth: int, in_hook: bool) -> None:
        for base in cls.__mro__:
            if name in vars(base) and is_users(base) and (id(cls), f"{id(base)}.{name}") not in self._named:
                self._named.add((id(cls), f"{id(base)}.{name}"))
                member = vars(base)[name]
                function = getattr(member, "__func__", None) or getattr(member, "fget", member)
                if isinstance(function, types.FunctionType):
                    self._enter_function(function, cls, depth, in_hook)
                elif not hasattr(member, "__get__"):
                    self._hold(Holder(base, name), depth, in_hook)

    def _enter_function(self, function: types.FunctionType, cls: type | None, depth: int, in_hook: bool) -> None:
        if isinstance(wrapped := getattr(function, "__wrapped__", None), types.FunctionType):
            self._enter_function(wrapped, cls, depth, in_hook)
        if not is_users(function):
            return
        names = names_in(function.__code__)
        # Counting is what a hook is for, so it must happen on every call. Elsewhere it is like `print`.
        ignored = frozenset() if in_hook else names.tallies
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        holders = [Holder(cell, "cell_contents") for name, cell in cells if name not in ignored]
        holders += [Holder(function.__globals__, name) for name in sorted(names.globals - ignored)]
        for holder in holders:
            self._hold(holder, depth, in_hook)
        self._visit(function.__defaults__, depth, in_hook)
        for scope in (cls, *(value for holder in holders for value in holder.read().values())):
            for name in sorted(names.attributes - ignored):
                if isinstance(scope, type) and not name.startswith("__"):
                    self._enter_method(scope, name, depth, in_hook)
                elif isinstance(scope, types.ModuleType) and name in vars(scope) and is_users(scope):
                    self._hold(Holder(vars(scope), name), depth, in_hook)

    def read(self) -> list[dict[Any, Any]]:
        return [holder.read() for holder in self.holders]

    def changes_since(self, before: list[dict[Any, Any]]) -> dict[int, dict[Any, Any]]:
        """The present entries of each holder that differs, by the holder's position."""
        return {index: now for index, now in enumerate(self.read()) if not _same(now, before[index])}

    @contextmanager
    def substituted(self, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Replace every tensor for the duration, and afterwards undo that and every other change."""

        def substitute(value: Any) -> Any:
            if type(value) is tuple and any(isinstance(each, torch.Tensor | tuple) for each in value):
                return tuple(map(substitute, value))
            known = isinstance(value, torch.Tensor) and id(value) in tensors
            return stand_in(value) if known else value

        tensors = set(map(id, self.tensors.values))
        original = self.read()
        try:
            for holder, entries in zip(self.holders, original, strict=True):
                if not _same(replaced := {name: substitute(value) for name, value in entries.items()}, entries):
                    holder.write(replaced)
            yield
        finally:
            for index in self.changes_since(original):
                self.holders[index].write(original[index])


def _is_record(value: Any) -> bool:
    """Whether an object's attributes are settings. Those of other library objects, such as a logger, are not."""
    is_config = any(cls.__name__.lower().endswith("config") for cls in type(value).__mro__)
    return is_config or isinstance(value, _RECORDS) or dataclasses.is_dataclass(value) or is_users(type(value))


def _same(left: dict[Any, Any], right: dict[Any, Any]) -> bool:
    return left.keys() == right.keys() and all(map(operator.is_, left.values(), right.values()))
