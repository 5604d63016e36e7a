"""Compute the part of a forward that depends on the inputs alone, such as the number of labels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts, shape
from autopar.ir.program import Program


def size_definitions(program: Program) -> dict[sympy.Symbol, tuple[fx.Node, tuple[int, ...]]]:
    """Per data-dependent symbol, the first node that has it, and where."""
    found = [(symbol, (node, path)) for node in program.phase("forward") for symbol, path in ops.defined_sizes(node)]
    return dict(reversed(found))


def selecting_mask(node: fx.Node) -> fx.Node | None:
    """For `x[mask]`, the mask, whose count is the result's size whatever `x` holds."""
    if ops.name_of(node) == "masked_select" and shape(node.args[0]) == shape(node.args[1]):
        return ops.operand(node, 1)
    indices = [each for each in ops.literal(node, 1) if each] if ops.name_of(node) == "index" else []
    return indices[0] if len(indices) == 1 and facts(indices[0]).value.dtype is torch.bool else None


class Values:
    """Of one call. `tensors` are the call's own, and `constants` those of its trace, which runs on `device`."""

    def __init__(
        self,
        program: Program,
        tensors: Sequence[torch.Tensor],
        constants: Sequence[torch.Tensor],
        device: torch.device | str = "cpu",
    ) -> None:
        self.device = device
        self.program, self.tensors, self._first_constant = program, [*tensors, *constants], len(tensors)
        self.sizes: dict[sympy.Symbol, Any] = {
            each.symbol: tensors[each.tensor].shape[each.dim] for each in program.symbols
        }
        self._computed: dict[fx.Node, Any] = {}
        self._numbers: dict[sympy.Basic, Any] = {}

    @cached_property
    def _definitions(self) -> dict[sympy.Symbol, tuple[fx.Node, tuple[int, ...]]]:
        return size_definitions(self.program)

    def constant(self, node: fx.Node) -> torch.Tensor | None:
        """The tensor that the model made from Python values, if `node` is one."""
        origin = facts(node).origin
        is_constant = origin and origin.kind == "tensor" and origin.index >= self._first_constant
        return self.tensors[origin.index] if origin and is_constant else None

    def __call__(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            if argument not in self._computed:
                self._computed[argument] = self._compute(argument)
            return self._computed[argument]
        if isinstance(argument, sympy.Basic):
            if argument not in self._numbers:
                number = argument.xreplace({each: sympy.sympify(self._size(each)) for each in argument.free_symbols})
                self._numbers[argument] = int(number) if number.is_Integer else float(number)
            return self._numbers[argument]
        return argument

    def _compute(self, node: fx.Node) -> Any:
        if origin := facts(node).origin:
            tensor = self.tensors[origin.index].detach()
            return tensor.to(self.device) if facts(node).layout("dp") == "split" else tensor
        args, kwargs = list(node.args), node.kwargs
        if ops.is_fill(node) and node.all_input_nodes:
            like = facts(ops.operand(node)).value
            sizes = list(map(self, like.shape)) if ops.name_of(node).endswith("_like") else []
            args[0] = torch.empty(sizes, dtype=like.dtype, device=self.device)
        args, kwargs = fx.node.map_aggregate((args, kwargs), self)  # type: ignore[arg-type,misc]
        return ops.for_any_strides(node.target)(*args, **kwargs)

    def _size(self, symbol: sympy.Symbol) -> Any:
        if symbol not in self.sizes:
            node, path = self._definitions[symbol]
            if mask := selecting_mask(node):
                self.sizes[symbol] = int(self(mask).count_nonzero())
            else:
                value = self(node)
                for index in path:
                    value = value.shape[index] if isinstance(value, torch.Tensor) else value[index]
                self.sizes[symbol] = value
        return self.sizes[symbol]
