"""Trace attention as the fused kernels that a GPU would run, on a machine that has none.

Fake CUDA tensors abort a CPU build of torch, so the tensors stay on the CPU and only the op is swapped.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten


class GpuAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_fused = func is torch.nn.functional.scaled_dot_product_attention and args and args[0].ndim == 4
        return (_attention if is_fused else func)(*args, **(kwargs or {}))


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    query, key, value = (each.to(dtype) for each in (query, key, value))
    if attn_mask is None and dtype.itemsize == 2:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if key.shape[1] != query.shape[1]:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype is torch.bool else attn_mask
        attn_mask = bias.to(dtype).expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
    )[0]
