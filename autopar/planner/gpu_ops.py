"""Trace the ops that a GPU would run, on a machine that has none: fused attention, and the types of CUDA's autocast.

Fake CUDA tensors abort a CPU build of torch, so the tensors stay on the CPU and only the ops are swapped.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autopar.planner.gpu_attention import gpu_attention

_IN_FP32 = {
    *("softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm", "group_norm", "softplus", "cosine_similarity"),
    *("pow", "__pow__", "__rpow__", "exp", "expm1", "log", "log2", "log10", "log1p", "reciprocal", "rsqrt"),
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "cumsum", "cumprod", "dist", "pdist", "renorm"),
}
"""The functions and methods whose inputs CUDA's autocast widens, where the CPU's does not."""
_SUMMED_IN_FP32 = {"sum", "linalg_vector_norm"}


class GpuOps(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and args and args[0].ndim == 4:
            return gpu_attention(*args, **kwargs)
        if func in (torch.autograd.grad, torch.autograd.backward):
            return self._differentiate(func, args, kwargs)
        if not (torch.is_autocast_enabled("cpu") and any(map(_is_narrow, args))):
            return func(*args, **kwargs)
        if func is functional.cross_entropy:
            return _cross_entropy(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in _IN_FP32 and kwargs.get("dtype") is None:
            args = [each.float() if _is_narrow(each) else each for each in args]
        elif name in _SUMMED_IN_FP32 and kwargs.get("dtype") is None:
            kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **kwargs)

    def _differentiate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Stay on during backward, where a checkpointed block must run the same ops as it did in forward.

        A mode is off inside the calls that it intercepts, but these two are not intercepted when given edges.
        """
        args = [_edges(each) for each in args]
        if kwargs.get("inputs"):
            kwargs = kwargs | {"inputs": _edges(kwargs["inputs"])}
        with self:
            return func(*args, **kwargs)


def _edges(tensors: Sequence[torch.Tensor | GradientEdge]) -> list[GradientEdge]:
    return [get_gradient_edge(each) if isinstance(each, torch.Tensor) else each for each in tensors]


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _cross_entropy(logits: torch.Tensor, target: torch.Tensor, *, label_smoothing: float, **options: Any) -> Any:
    """The CPU's autocast widens the logits. CUDA's leaves the log-softmax in 16 bits and widens its result."""
    if label_smoothing or target.is_floating_point():
        return functional.cross_entropy(logits, target, label_smoothing=label_smoothing, **options)
    return functional.nll_loss(logits.log_softmax(min(1, logits.ndim - 1)).float(), target, **options)
