"""Learn what a call computes by running it on fake tensors with symbolic sizes."""

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import fx

from autopar.ir.facts import TensorType, facts
from autopar.torch_private import (
    FakeTensorMode,
    PythonReferenceAnalysis,
    ShapeEnv,
    TorchDispatchMode,
    new_size,
    pytree,
    sympy_interp,
    tracing,
)

# For sizes that only the data reveals. It is above 1, so that nothing takes them for a broadcast.
_UNKNOWN_SIZE = 16


class _Log(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func.namespace != "prim":
            self.calls.append((func, args, kwargs or {}, out))
        return out


class FakeRun:
    """One call. Its arguments are nodes with facts, sympy sizes and plain values."""

    def __init__(
        self, hints: Mapping[sympy.Symbol, int], function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
    ) -> None:
        self._hints, self._shape_env = hints, ShapeEnv(duck_shape=False)
        self._sizes: dict[Any, Any] = {}
        self._symbols: dict[Any, Any] = {}
        self._fakes: dict[fx.Node, Any] = {}
        log = _Log()
        with torch.no_grad(), torch.autocast("cpu", enabled=False), tracing(FakeTensorMode(shape_env=self._shape_env)):
            args, kwargs = pytree.tree_map(self._fake, (list(args), dict(kwargs)))
            with log:
                self.returned = function(*args, **kwargs)
        self.calls = log.calls
        """Each ATen op that ran, with its arguments, keywords and result."""
        self.nodes = {id(fake): node for node, fake in self._fakes.items()}
        """By the id of a fake tensor, the node that it stands for."""

    def _fake(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            if value not in self._fakes:
                self._fakes[value] = pytree.tree_map(self._fake, facts(value).value)
            return self._fakes[value]
        if isinstance(value, TensorType):
            return torch.empty([self._fake(size) for size in value.shape], dtype=value.dtype)
        if not isinstance(value, sympy.Basic):
            return value
        for symbol in sorted(value.free_symbols - self._sizes.keys(), key=str):
            size = self._sizes[symbol] = new_size(self._shape_env, str(symbol), self._hints.get(symbol, _UNKNOWN_SIZE))
            self._symbols[size.node.expr] = symbol
        return sympy_interp(PythonReferenceAnalysis, self._sizes, value)  # type: ignore[arg-type]

    def type_of(self, value: Any) -> Any:
        """The `Facts.value` of something that the call computed."""
        if isinstance(value, list | tuple):
            return tuple(map(self.type_of, value))
        if isinstance(value, torch.Tensor):
            return TensorType(self.type_of(tuple(value.shape)), value.dtype)
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            expression = value.node.expr.xreplace(self._symbols)
            return int(expression) if expression.is_Integer else expression
        return value


def same_type(left: Any, right: Any) -> bool:
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(same_type, left, right))
    if isinstance(left, TensorType) and isinstance(right, TensorType):
        return left.dtype == right.dtype and same_type(left.shape, right.shape)
    return left == right or (
        all(isinstance(each, sympy.Expr) for each in (left, right)) and not (left - right).expand()
    )
