"""Give kernels the strides that they insist on.

Torch's composite ops copy an argument first where its strides will not do, and a trace holds that copy only if the fake
tensor needed it. Real strides can differ: a convolution picks its own format, above all where a size is 1.
"""

from collections.abc import Callable
from typing import Any

import torch

from autopar.kernels.attention_cuda import aligned_rows
from autopar.torch_private import memory_format_of


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous()


def dense_image(tensor: torch.Tensor) -> torch.Tensor:
    """Only the CPU's group norm takes channels last."""
    order = memory_format_of(tensor) if tensor.is_cpu else torch.contiguous_format
    return tensor.contiguous(memory_format=order)


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


_ATTENTION = ("flash_attention_for_cpu", "flash_attention", "cudnn_attention")
DEMANDS: dict[str, dict[int, Callable[[Any], torch.Tensor | None]]] = {
    "native_group_norm": {0: dense_image},
    "native_group_norm_backward": {0: dense, 1: dense},
    "_pdist_forward": {0: dense},
    "_pdist_backward": {1: dense, 3: dense},
    "_cdist_backward": dict.fromkeys((0, 1, 2, 4), dense),
    "tiled_attention": dict.fromkeys((0, 1, 2), dense_rows),
    "tiled_attention_backward": dict.fromkeys((0, 1, 2, 3), dense_rows),
    "view_as_complex": {0: dense_rows},
    **{f"_scaled_dot_product_{name}": dict.fromkeys((0, 1, 2), dense_rows) for name in _ATTENTION},
    **{f"_scaled_dot_product_{name}_backward": dict.fromkeys((1, 2, 3), dense_rows) for name in _ATTENTION},
    "_scaled_dot_product_efficient_attention": {**dict.fromkeys((0, 1, 2), dense_rows), 3: aligned_rows},
    "_scaled_dot_product_efficient_attention_backward": {**dict.fromkeys((1, 2, 3), dense_rows), 4: aligned_rows},
}
"""Per op and position of an argument, what makes it fit."""
