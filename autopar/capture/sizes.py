"""Symbolic sizes that remember their arithmetic.

Torch works out every stride and contiguity of every fake tensor anew in sympy, which is most of a trace's time,
although a model has only a few dozen distinct sizes.
"""

from collections.abc import Callable
from typing import Any

import torch

from autopar.torch_private import AskingShapeEnv, SymNode, guards_are_suppressed, new_size, raw_expression

_ARITHMETIC = ("add", "sub", "mul", "mod", "int_floordiv", "floordiv", "sym_min", "sym_max", "sym_and", "sym_or")
_COMPARISONS = ("eq", "ne", "gt", "lt", "le", "ge", "sym_not")
_WRAPPERS = ("wrap_int", "wrap_bool")
_GUARDS = ("guard_bool", "expect_true", "guard_or_false", "guard_or_true")


class _Size(SymNode):
    """There is one for each expression of a trace. Sizes that depend on data stay torch's own."""

    known: dict[Any, Any]
    family: dict[Any, "_Size"]
    number: int | None
    replacements: dict[Any, Any]
    """What the trace has learnt, such as that a size is fixed."""

    def adopt(self, node: Any) -> Any:
        if type(node) is not SymNode or not node.has_hint():
            return node
        key = (raw_expression(node), node.pytype, node.constant)
        if key not in self.family:
            self.family[key] = _remembering(node, self.family)
        return self.family[key]

    def maybe_as_int(self) -> int | None:
        if self.number is not None or not self.replacements:
            return self.number
        return super().maybe_as_int()


def _remembering(node: Any, family: dict[Any, _Size]) -> _Size:
    node.__class__, node.known, node.family = _Size, {}, family
    node.number = int(expression) if (expression := raw_expression(node)).is_Integer else None
    node.replacements = node.shape_env.replacements if node.shape_env else {}
    return node


def _computed_once(name: str) -> Callable[..., Any]:
    compute = getattr(SymNode, name)

    def method(self: _Size, other: Any = None) -> Any:
        if (found := self.known.get((name, other))) is None:
            found = self.adopt(compute(self) if other is None else compute(self, other))
            if type(found) is _Size:
                self.known[name, other] = found
        return found

    return method


def _guarded_once(name: str) -> Callable[..., Any]:
    """A guard stays on record, unless it was suppressed when it was first asked for."""
    compute = getattr(SymNode, name)

    def method(self: _Size, file: str, line: int) -> Any:
        if (key := (name, guards_are_suppressed())) not in self.known:
            self.known[key] = compute(self, file, line)
        return self.known[key]

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS, *_WRAPPERS):
    setattr(_Size, _name, _computed_once(_name))
for _name in _GUARDS:
    setattr(_Size, _name, _guarded_once(_name))


class SymbolicSizes:
    def __init__(self) -> None:
        self.shape_env = AskingShapeEnv(duck_shape=False)
        self._family: dict[Any, _Size] = {}

    def new(self, name: str, hint: int) -> torch.SymInt:
        size = new_size(self.shape_env, name, hint)
        _remembering(size.node, self._family)
        return size
