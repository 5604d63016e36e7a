"""Work out each op's outputs once for its argument types. Repeated blocks then trace at little cost.

Torch's own cache of this kind makes new symbolic sizes on every hit, and so loses what `sizes.py` remembers.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from autopar.torch_private import FakeTensor, FakeTensorMode, fake_maker, is_mutating, raw_expression

DEVICE = torch.ops.prim.device.default
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Unrepeatable(Exception):
    """The op's outputs depend on more than the types of its arguments."""


class _Output(NamedTuple):
    make: Callable[[torch.Tensor | None], FakeTensor]
    is_view: bool


def _key(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, torch.SymInt) and value.node.has_hint():
        return raw_expression(value.node)
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    if not isinstance(value, FakeTensor) or value.constant is not None or value.layout is not torch.strided:
        raise _Unrepeatable
    if value.is_conj() or value.is_neg():
        raise _Unrepeatable
    return value.dtype, value.fake_device, _key((value.shape, value.stride(), value.storage_offset()))


class FakeOps:
    def __init__(self, mode: FakeTensorMode) -> None:
        mode.cache_enabled = False
        self._mode = mode
        self._outputs: dict[Any, Any] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is DEVICE and isinstance(args[0], FakeTensor):
            return args[0].fake_device
        try:
            if func.namespace != "aten" or is_mutating(func):
                raise _Unrepeatable
            key = (func, _key(args), _key(list(kwargs.items())), torch.get_default_dtype())
        except _Unrepeatable:
            return func(*args, **kwargs)
        if key in self._outputs:
            return self._rebuild(self._outputs[key], args)
        out = func(*args, **kwargs)
        with contextlib.suppress(_Unrepeatable):
            self._outputs[key] = self._describe(out, args)
        return out

    def _describe(self, out: Any, args: Any) -> Any:
        if out is None or type(out) in (list, tuple):
            return out and type(out)(self._describe(each, args) for each in out)
        if not isinstance(out, FakeTensor) or any(out is each for each in args):
            raise _Unrepeatable
        _key(out)
        is_view = bool(args) and isinstance(args[0], FakeTensor) and out.untyped_storage() is args[0].untyped_storage()
        return _Output(fake_maker(self._mode, out), is_view)

    def _rebuild(self, output: Any, args: Any) -> Any:
        if not isinstance(output, _Output):
            return output and type(output)(self._rebuild(each, args) for each in output)
        return output.make(args[0] if output.is_view else None)
