"""Made-up inputs for a vision-language model of transformers: one image at the start of each sequence."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autopar.errors import AutoparError
from autopar.planner.workload import WholeSamples

Images = Callable[[int], dict[str, Any]]
"""Gives the inputs for so many images."""
_PATCHES_A_SIDE = 32
"""For a tower that takes any size. With patches of 14 pixels, that is 448 of them."""


def has_vision_tower(model: Any) -> bool:
    config = getattr(model, "config", None)
    return getattr(config, "vision_config", None) is not None and hasattr(model.base_model, "get_image_features")


def inputs_with_images(model: Any, samples: int, length: int) -> WholeSamples | None:
    """None if the tower wants its images in a form that is not known here."""
    takes = inspect.signature(model.forward).parameters
    try:
        images, count = (_in_patches if "image_grid_thw" in takes else _in_pixels)(model)
        images(1)
        token = int(model.config.image_token_id)
    except (AttributeError, ImportError, TypeError, ValueError, RuntimeError, IndexError):
        return None
    if count + 2 > length:
        raise AutoparError(f"One image takes {count} tokens, more than a sequence of {length} has. Give a longer one.")

    def make(samples: int) -> dict[str, Any]:
        is_image = torch.zeros(samples, length, dtype=torch.bool)
        is_image[:, 1 : 1 + count] = True
        # Other ids may stand for videos, or for the edges of an image.
        ids = torch.where(is_image, token, 1 if token == 0 else 0)
        optional = {"mm_token_type_ids": is_image.long(), "token_type_ids": is_image.long()}
        optional["labels"] = ids.masked_fill(is_image, -100)
        if "image_grid_thw" in takes:
            # Else the model works out a position on three axes for each token, in a loop over their values.
            optional["position_ids"] = torch.arange(length).repeat(samples, 1)
        return {"input_ids": ids, **images(samples), **{name: each for name, each in optional.items() if name in takes}}

    return WholeSamples(make, samples)


def _in_pixels(model: Any) -> tuple[Images, int]:
    """The tower is run once to see how many tokens come of an image, which is quick on the meta device."""
    side = model.config.vision_config.image_size
    with torch.no_grad():
        pixels = torch.zeros(1, 3, side, side, device=model.device)
        features = model.base_model.get_image_features(pixels, return_dict=True).pooler_output[0]
    return lambda samples: {"pixel_values": torch.randn(samples, 3, side, side)}, features.numel() // features.shape[-1]


def _in_patches(model: Any) -> tuple[Images, int]:
    """Qwen's towers derive sizes from the grid's values. They take those ready-made too, which gives fixed shapes."""
    from transformers import vision_utils

    vision, tower, patches = model.config.vision_config, model.base_model.visual, _PATCHES_A_SIDE**2
    merge, width = vision.spatial_merge_size, 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2

    def images(samples: int) -> dict[str, Any]:
        grid = torch.tensor([[1, _PATCHES_A_SIDE, _PATCHES_A_SIDE]] * samples)
        made = {"position_ids": vision_utils.get_vision_position_ids(grid, merge), "grid_thw": _Sizes.of(grid)}
        made["cu_seqlens"] = _Sizes.of(vision_utils.get_vision_cu_seqlens(grid))
        if hasattr(tower, "window_size"):
            order, ends = vision_utils.get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
            made |= {"window_index": order, "cu_window_seqlens": _Sizes.of(ends)}
        if hasattr(tower, "num_grid_per_side"):
            taps = vision_utils.get_vision_interpolation_indices_and_weights(grid, tower.num_grid_per_side)
            made |= dict(zip(("interp_indices", "interp_weights"), taps, strict=True))
        return {"pixel_values": torch.randn(samples * patches, width), **{f"image_{k}": v for k, v in made.items()}}

    return images, patches // merge**2


class _Sizes:
    """Integers with the little arithmetic that a tower does on its sizes. Unlike a tensor's, it is done in Python."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = tuple(values)

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Sizes":
        return _Sizes([tuple(each) if isinstance(each, list) else each for each in tensor.tolist()])

    def __getitem__(self, part: slice) -> "_Sizes":
        return _Sizes(self._values[part])

    def __sub__(self, other: "_Sizes") -> "_Sizes":
        return _Sizes([a - b for a, b in zip(self._values, other._values, strict=True)])

    def __floordiv__(self, divisor: int) -> "_Sizes":
        return _Sizes([each // divisor for each in self._values])

    def prod(self, dim: int) -> "_Sizes":
        return _Sizes([math.prod(each) for each in self._values])

    def tolist(self) -> list[Any]:
        return list(self._values)
