"""Hand a region of a program to Inductor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from autopar.errors import AutoparError
from autopar.ir.facts import TensorType
from autopar.torch_private import BackendCompilerFailed, compile_with_inductor, mark_dynamic

_OPTIONS: dict[str, Any] = {"size_asserts": False}
"""The guards have already checked sizes and strides."""
_REMEMBERED_LAYOUTS = 64


@dataclass(frozen=True)
class _Shortcut:
    """The call that `torch.compile` made for inputs of one layout. Its guards and frames cost more than a kernel."""

    kernel: Callable[..., Any]
    sizes: tuple[int, ...]
    arguments: tuple[int, ...]
    """Positions among the inputs, followed by the sizes."""
    outputs: tuple[int, ...]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        given = inputs + self.sizes
        made = self.kernel(*[given[each] for each in self.arguments])
        return [made[each] for each in self.outputs]


def _layout(inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """What a kernel is made for, apart from the types. One on a CPU has a scratch array with a place per thread."""
    settings = torch.get_num_threads(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    return settings, *[(each.shape, each.stride(), each.device, each.is_conj(), each.is_neg()) for each in inputs]


def _positions(wanted: Sequence[Any], among: Sequence[Any]) -> tuple[int, ...] | None:
    places = {id(each): position for position, each in enumerate(among)}
    return tuple(places[id(each)] for each in wanted) if all(id(each) in places for each in wanted) else None


class Fused:
    """Compiles at its first call, when the strides are known, for all values of the symbolic sizes."""

    def __init__(self, graph: fx.Graph, types: tuple[TensorType, ...]) -> None:
        self._compiled = torch.compile(fx.GraphModule({}, graph, class_name="Region").forward, backend=self._backend)
        self._dynamic = [[dim for dim, size in enumerate(each.shape) if not isinstance(size, int)] for each in types]
        self._shortcuts: dict[Any, _Shortcut] = {}
        self._calls: list[tuple[Callable[..., Any], Sequence[Any], Sequence[Any]]] = []

    def __call__(self, *inputs: torch.Tensor) -> Any:
        layout = _layout(inputs)
        if shortcut := self._shortcuts.get(layout):
            return shortcut(*inputs)
        # Distinct objects, so that no kernel is made for two inputs being one.
        marked = [each.detach() for each in inputs]
        for each, dims in zip(marked, self._dynamic, strict=True):
            for dim in dims:
                mark_dynamic(each, dim)
        try:
            outputs = self._compiled(*marked)
            self._remember(layout, marked, outputs)
        except BackendCompilerFailed as error:
            raise AutoparError(
                f"compiler='inductor' failed: {str(error).strip().partition(chr(10))[0]} It needs a C++ compiler on "
                "a CPU and Triton on a GPU. Install that, or use compiler='eager'."
            ) from error
        finally:
            self._calls.clear()
        return outputs

    def _backend(self, module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        kernel = compile_with_inductor(module, examples, _OPTIONS)

        def recorded(*arguments: Any) -> Any:
            self._calls.append((kernel, arguments, made := kernel(*arguments)))
            return made

        return recorded

    def _remember(self, layout: Any, inputs: list[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Only if one kernel did all the work, from nothing but the inputs and their sizes."""
        if len(self._calls) != 1:
            return
        ((kernel, given, made),) = self._calls
        sizes = tuple(each for each in given if isinstance(each, int))
        arguments, returned = _positions(given, [*inputs, *sizes]), _positions(outputs, made)
        if arguments is not None and returned is not None:
            if len(self._shortcuts) == _REMEMBERED_LAYOUTS:
                del self._shortcuts[next(iter(self._shortcuts))]
            self._shortcuts[layout] = _Shortcut(kernel, sizes, arguments, returned)


@lru_cache(maxsize=1024)
def _known(key: Any) -> list[Fused]:
    """Empty until the first region of its kind."""
    return []


def fuse(graph: fx.Graph, types: tuple[TensorType, ...]) -> Fused:
    """Equal regions, of any block or trace, share their kernels."""
    known = _known((graph.python_code("self").src, types))
    if not known:
        known.append(Fused(graph, types))
    return known[0]


def size_carrier(*sizes: int) -> torch.Tensor:
    """Sizes travel as the shape of an empty tensor, since the compiler would take plain numbers for constants."""
    return torch.empty((0, *sizes))
