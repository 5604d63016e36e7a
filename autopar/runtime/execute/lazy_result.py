"""A result, such as logits, that is gathered from the tensor-parallel ranks or computed only if someone reads it."""

from collections.abc import Callable
from typing import Any

import torch

from autopar.torch_private import is_mutating, no_torch_function, pytree, wrapper_tensor


class LazyResult(torch.Tensor):
    """Autograd sees an ordinary tensor of the whole shape, so a loss computed from it sends back a whole gradient."""

    __torch_function__ = no_torch_function
    _value: list[Any]
    """The function that makes it, until it has run, and then the whole tensor. Aliases share the list."""

    @staticmethod
    def __new__(cls: type, shape: Any, like: torch.Tensor, value: list[Callable[[], torch.Tensor]]) -> Any:
        result = wrapper_tensor(cls, shape, like.dtype, like.device)
        result._value = value
        return result

    def whole(self) -> torch.Tensor:
        if not isinstance(self._value[0], torch.Tensor):
            with torch.no_grad(), torch.inference_mode(self.is_inference()):
                self._value[0] = self._value[0]()
        return self._value[0]

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole().numpy(force=force)

    def data_ptr(self) -> int:
        return self.whole().data_ptr()

    def untyped_storage(self) -> Any:
        return self.whole().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.whole().__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.whole().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        is_gathered = isinstance(self._value[0], torch.Tensor)
        return repr(self._value[0]) if is_gathered else f"LazyResult(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return LazyResult(args[0].shape, args[0], args[0]._value)
        wholes, keywords = pytree.tree_map_only(LazyResult, LazyResult.whole, (args, kwargs or {}))
        out = func(*wholes, **keywords)
        return args[0] if is_mutating(func) and out is wholes[0] else out
