"""Attention as the fused kernels that a GPU would run, for the planner's traces on CPU tensors."""

import torch

aten = torch.ops.aten
_BIAS_ALIGNMENT = 8
_WIDEST_FLASH_HEAD = 256


def gpu_attention(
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
    if attn_mask is None and dtype.itemsize == 2 and query.shape[3] == value.shape[3] <= _WIDEST_FLASH_HEAD:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if key.shape[1] != query.shape[1]:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            seen, hidden = (torch.scalar_tensor(each, dtype=dtype) for each in (0.0, -torch.inf))
            attn_mask = torch.where(attn_mask, seen, hidden)
        attn_mask = _padded(attn_mask.to(dtype)).expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
    )[0]


def _padded(bias: torch.Tensor) -> torch.Tensor:
    """Torch copies the bias into aligned rows in every layer, unless it knows that they are."""
    length = bias.shape[-1]
    if isinstance(length, int) and length % _BIAS_ALIGNMENT == 0:
        return bias
    return torch.nn.functional.pad(bias, (0, _BIAS_ALIGNMENT - length % _BIAS_ALIGNMENT))[..., :length]
