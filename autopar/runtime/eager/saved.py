"""What autograd keeps for backward in an eager call. A gathered weight is not kept, but fetched again."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autopar.errors import AutoparError
from autopar.runtime.state.sharded_tensor import SERVERS
from autopar.torch_private import edit_count, saving_hooks


@dataclass(frozen=True)
class SavedWeight:
    parameter: int
    edits: int
    layout: tuple[Any, ...]
    """Sizes, strides and the offset from the parameter's first element."""


class Saver:
    def __init__(self, fetch: Callable[[SavedWeight], torch.Tensor], count: Callable[[torch.Tensor], None] | None):
        """`count` is shown each other tensor that is kept."""
        self._fetch, self._count, self._outer = fetch, count, saving_hooks()
        self._lent: weakref.WeakKeyDictionary[Any, dict[int, tuple[range, int]]] = weakref.WeakKeyDictionary()
        """Per storage and parameter, the elements and the count of edits."""

    def lend(self, parameter: int, edits: int, value: torch.Tensor) -> None:
        span = range(start := int(value.storage_offset()), start + value.numel())
        self._lent.setdefault(value.untyped_storage(), {})[parameter] = (span, edits)

    def pack(self, tensor: torch.Tensor) -> Any:
        if id(tensor) in SERVERS:
            tensor = tensor.detach()  # A custom function has saved the parameter itself. This gives its value.
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
            offset = tensor.storage_offset()
            for parameter, (span, edits) in self._lent.get(tensor.untyped_storage(), {}).items():
                if offset in span:
                    return SavedWeight(parameter, edits, (tensor.shape, tensor.stride(), offset - span.start))
            if self._count and not self._outer:
                self._count(tensor)
        return (self._outer[0](tensor),) if self._outer else (tensor.detach(), edit_count(tensor))

    def unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, SavedWeight):
            value, (sizes, strides, offset) = self._fetch(packed), packed.layout
            return value.as_strided(sizes, strides, value.storage_offset() + offset)
        if self._outer:
            return self._outer[1](packed[0])
        # Autograd leaves this check to the hooks.
        if edit_count(packed[0]) != packed[1]:
            raise AutoparError(
                f"A tensor of shape {list(packed[0].shape)} that backward needs has been modified by an inplace "
                "operation. Use the operation that returns a new tensor."
            )
        return packed[0]
