"""The typed facts that every node of a program carries."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import sympy
import torch
from torch import fx

from autopar.ir.mesh import Axis
from autopar.ir.split import Split

Size: TypeAlias = int | sympy.Expr
Phase: TypeAlias = Literal["forward", "backward", "finish", "update"]
"""`finish` follows a step's last backward, and `update` the optimizer."""
PHASES: tuple[Phase, ...] = ("forward", "backward", "finish", "update")
Layout: TypeAlias = Literal["replicated", "partial", "split"] | Split
"""How the values on the ranks along an axis make up one. `"split"` is by samples or by owner, with no `Split`."""


class Counted(sympy.Function):
    """A size that a pass has the graph count as it runs: its symbol, and the size at which it is priced."""

    is_integer, is_nonnegative, nargs = True, True, 2

    @classmethod
    def eval(cls, symbol: Any, presumed: Any) -> Any:
        return presumed if symbol.is_Integer else None

    def _sympystr(self, printer: Any) -> str:
        return str(self.args[0])


COUNTED = "u_counted_"


def counted(name: str, presumed: Size) -> Counted:
    return Counted(sympy.Symbol(COUNTED + name, integer=True, nonnegative=True), presumed)


def as_counted(size: sympy.Basic) -> Any:
    return size.replace(Counted, lambda symbol, presumed: symbol)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """With the values that a running call has for the symbols, by name."""
    size = as_counted(sympy.sympify(size))
    return int(size.subs({each: values[each.name] for each in size.free_symbols}))


@lru_cache(maxsize=4096)
def _product(shape: tuple[Size, ...], factor: int) -> Size:
    """Cached, because sympy is slow and a graph has few distinct shapes."""
    return math.prod(shape) * factor


@dataclass(frozen=True)
class TensorType:
    """The shape and dtype of one rank's tensor."""

    shape: tuple[Size, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> Size:
        return _product(self.shape, 1)

    @property
    def nbytes(self) -> Size:
        return _product(self.shape, self.dtype.itemsize)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Origin:
    """Where a placeholder's value comes from. A `tensor` is an input, a buffer or any other tensor that is read."""

    kind: Literal["parameter", "tensor", "tangent"]
    index: int


@dataclass(frozen=True)
class Facts:
    value: Any = None
    """A `TensorType`, a scalar, a tuple of those, or None for a node that only has an effect."""
    phase: Phase = "forward"
    module: str = ""
    """Path of the innermost module that ran the op, or whose op it differentiates."""
    source: str = ""
    """`file:line` in the model's code."""
    layouts: Mapping[Axis, Layout] = field(default_factory=dict, hash=False)
    """Along an axis that is not listed, the value is replicated."""
    origin: Origin | None = None
    draw: int | None = None
    """Numbers the random ops. Two nodes with one number draw the same values."""
    feeds: frozenset[int] = frozenset()
    """The results whose tangents the value depends on. Without any of them it is absent, which stands for zero."""

    def layout(self, axis: Axis) -> Layout:
        return self.layouts.get(axis, "replicated")

    def laid_out(self, axis: Axis, layout: Layout, **changes: Any) -> "Facts":
        return replace(self, layouts={**self.layouts, axis: layout}, **changes)


def facts(node: fx.Node) -> Facts:
    return node.meta["facts"]


def shape(node: Any) -> tuple[Any, ...]:
    return facts(node).value.shape


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and isinstance(facts(argument).value, TensorType)


def output_types(node: fx.Node) -> tuple[Any, ...]:
    value = facts(node).value
    return value if isinstance(value, tuple) else (value,)


def tensor_types(value: Any) -> list[TensorType]:
    """The tensors in a `Facts.value`."""
    if isinstance(value, tuple):
        return [entry for entry in value if isinstance(entry, TensorType)]
    return [value] if isinstance(value, TensorType) else []
