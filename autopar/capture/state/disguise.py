"""Keep Python from telling fake tensors and symbolic sizes from real ones.

Text made from one cannot be known. It gets a mark, which may go into a message but not into a decision or a result.
"""

from typing import Any

import torch
from torch import nn

from autopar.capture.readable import Readable
from autopar.torch_private import FakeTensor, outside_tracing

FAKES = (FakeTensor, Readable)
_NUMBERS: dict[type, Any] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
SIZE, VALUE = "<a size>\u2063", "<a value>\u2063"


def is_marked(value: Any) -> bool:
    return type(value) is str and (SIZE in value or VALUE in value)


def is_symbolic(value: Any) -> bool:
    return type(value) in _NUMBERS


def mark_for(value: Any) -> str:
    """What stands for the text of a value. Empty if that can be known."""
    kind = type(value)
    if kind in FAKES:
        return VALUE
    if kind in _NUMBERS:
        return SIZE if value.node.has_hint() else VALUE
    if kind in (tuple, list, dict, torch.Size):
        return max(map(mark_for, value.values() if kind is dict else value), default="")
    return ""


class Unknown:
    """Formats as its mark, whatever it is asked."""

    def __init__(self, mark: str) -> None:
        self._mark = mark

    def __call__(self, *args: Any, **kwargs: Any) -> str:
        return self._mark

    __format__ = __str__ = __repr__ = __mod__ = __call__


def of_real_type(value: Any) -> Any:
    """Something of the type that the value has in eager."""
    if type(value) not in FAKES:
        return _NUMBERS.get(type(value), value)
    with outside_tracing():
        real = torch.empty(0, device="cpu")
        return nn.Parameter(real) if isinstance(value, nn.Parameter) else real
