"""Hand a region of a program to Inductor."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from autopar.errors import AutoparError
from autopar.ir.facts import TensorType
from autopar.torch_private import BackendCompilerFailed, mark_dynamic

_OPTIONS: dict[str, Any] = {"size_asserts": False}
"""The guards have already checked sizes and strides."""


@lru_cache(maxsize=1024)
def _kernels(key: Any) -> list[Callable[..., Any]]:
    """Empty until the first region of its kind. Equal regions, of any block or trace, share their kernels."""
    return []


class Fused:
    """Compiles at its first call, when the strides are known, for all values of the symbolic sizes."""

    def __init__(self, graph: fx.Graph, types: tuple[TensorType, ...]) -> None:
        kernels = _kernels((graph.python_code("self").src, types))
        if not kernels:
            kernels.append(torch.compile(fx.GraphModule({}, graph, class_name="Region").forward, options=_OPTIONS))
        self._run, self._has_run = kernels[0], False
        self._dynamic = [[dim for dim, size in enumerate(each.shape) if not isinstance(size, int)] for each in types]

    def __call__(self, *inputs: Any) -> Any:
        if self._has_run:
            return self._run(*inputs)
        marked = [each.detach() if dims else each for each, dims in zip(inputs, self._dynamic, strict=True)]
        for each, dims in zip(marked, self._dynamic, strict=True):
            for dim in dims:
                mark_dynamic(each, dim)
        try:
            outputs = self._run(*marked)
        except BackendCompilerFailed as error:
            raise AutoparError(
                f"compiler='inductor' failed: {str(error).strip().partition(chr(10))[0]} It needs a C++ compiler on "
                "a CPU and Triton on a GPU. Install that, or use compiler='eager'."
            ) from error
        self._has_run = True
        return outputs


def size_carrier(*sizes: int) -> torch.Tensor:
    """Sizes travel as the shape of an empty tensor, since the compiler would take plain numbers for constants."""
    return torch.empty((0, *sizes))
