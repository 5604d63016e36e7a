"""How much of the work that its shapes allow a traced call really does: masks, labels and padding decide that."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from autopar.capture.call import Call
from autopar.capture.traced import Trace
from autopar.ir import ops
from autopar.ir.facts import COUNTED, as_counted, facts
from autopar.ir.program import Program
from autopar.kernels import masks
from autopar.samples.values import Values

_SAMPLED_QUERIES, _SAMPLED_SAMPLES = 64, 8


class _Values(Values):
    def __call__(self, argument: Any) -> Any:
        return super().__call__(as_counted(argument) if isinstance(argument, sympy.Basic) else argument)

    def _compute(self, node: fx.Node) -> Any:
        if (origin := facts(node).origin) and origin.kind != "tensor":
            raise LookupError(node.name)
        return super()._compute(node)


class Example:
    """It keeps the call's integers and flags. What needs anything else, or inputs that have no values, is unknown."""

    def __init__(self, traced: Trace, call: Call, device: torch.device) -> None:
        self._symbols, self._device, self._constants = traced.program.symbols, device, traced.constants
        self._kept = [_kept(each) for each in traced.variables(call)]
        self._known: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, node: fx.Node, measure: Callable[[Values], Any]) -> Any:
        if key not in self._known:
            program = Program(node.graph, (), self._symbols)
            try:
                with torch.no_grad():
                    tensors = [
                        torch.as_tensor(each, device=self._device) if isinstance(each, np.ndarray) else each
                        for each in self._kept
                    ]
                    self._known[key] = measure(_Values(program, tensors, self._constants, self._device))
            except (RuntimeError, LookupError, TypeError, ValueError):
                return None  # Another stage or rank has some of the values, or a weight decides them.
        return self._known[key]

    def visible_keys(
        self, formula: str, operands: Sequence[fx.Node], sizes: Sequence[Any]
    ) -> tuple[float, float] | None:
        """How many keys the mean query sees, and the share of the queries whose window slides.

        `sizes` are the mask's queries and keys.
        """

        def measure(values: Values) -> tuple[float, float]:
            tensors, (queries, keys) = list(map(values, operands)), map(values, sizes)
            step = max(1, queries // _SAMPLED_QUERIES)
            these, next_ones = (
                _visible(masks.evaluate(formula, tensors, slice(_SAMPLED_SAMPLES), rows, slice(None)), keys)
                for rows in (slice(step // 2, queries - 1, step), slice(step // 2 + 1, queries, step))
            )
            slides = next_ones.argmax(-1) - these.argmax(-1) == 1
            return float(these.sum(-1).float().mean()), float(slides.float().mean())

        return self._once((formula, *map(_identity, operands)), operands[0], measure) if operands else None

    def labelled_share(self, targets: fx.Node, ignored: int) -> float | None:
        return self._once(targets.name, targets, lambda values: float((values(targets) != ignored).float().mean()))

    def counted_shares(self, program: Program) -> dict[sympy.Symbol, float]:
        """Per number of tokens that the graph counts as it runs, its share of all."""

        def share(node: fx.Node) -> float | None:
            kept = ops.operand(node)
            return self._once(("kept", kept.name), kept, lambda values: float(values(kept).float().mean()))

        counting = program.calls(torch.ops.aten.nonzero.default)
        shares = {
            each: node for node in counting for each, _ in ops.defined_sizes(node) if each.name.startswith(COUNTED)
        }
        return {symbol: found for symbol, node in shares.items() if (found := share(node)) is not None}


def _kept(tensor: torch.Tensor) -> Any:
    """An array on the host, so that a trace holds no batch in the device's allocator, which the budget is for."""
    if not tensor.ndim:
        return tensor
    if tensor.dtype not in (torch.bool, torch.int32, torch.int64):
        return torch.empty_like(tensor, device="meta")
    has_values = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta
    return np.array(tensor.to("cpu", copy=True).numpy()) if has_values else tensor


def _visible(mask: torch.Tensor, keys: int) -> torch.Tensor:
    return masks.visible_flags(mask.expand(*mask.shape[:3], keys))


def _identity(operand: fx.Node) -> tuple[Any, ...]:
    """What tells one window from another: the numbers that an operand of the mask is computed with."""
    own = tuple(each for each in operand.args if type(each) is int and not ops.is_view(operand))
    return (*own, *(_identity(ops.operand(operand)) if ops.is_view(operand) else ()))
