"""Made-up inputs for a vision-language model of transformers: one image at the start of each sequence."""

import inspect
from typing import Any

import torch

from autopar.errors import AutoparError

_PATCHES_A_SIDE = 32
"""For a tower that takes any size. With patches of 14 pixels, that is 448 of them."""


def has_vision_tower(model: Any) -> bool:
    config = getattr(model, "config", None)
    return getattr(config, "vision_config", None) is not None and hasattr(model.base_model, "get_image_features")


def with_image(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
    """`inputs` has rows of tokens. None if the tower wants its images in a form that is not known here."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    samples, length = inputs["input_ids"].shape
    try:
        image, count = (_in_patches if "image_grid_thw" in takes else _in_pixels)(model, samples)
        token = config.image_token_id
    except (AttributeError, TypeError, ValueError, RuntimeError, IndexError):
        return None
    if count + 2 > length:
        raise AutoparError(f"One image takes {count} tokens, more than a sequence of {length} has. Give a longer one.")
    is_image = torch.zeros(samples, length, dtype=torch.bool)
    is_image[:, 1 : 1 + count] = True
    # Other ids may stand for videos, or for the edges of an image.
    ids = torch.where(is_image, token, 1 if token == 0 else 0)
    marks = {name: is_image.long() for name in ("mm_token_type_ids", "token_type_ids") if name in takes}
    if "image_grid_thw" in image:
        # Else the model works out a position on three axes for each token, in a loop over their values.
        marks["position_ids"] = torch.arange(length).expand(samples, length)
    labels = {"labels": ids.masked_fill(is_image, -100)} if "labels" in inputs else {}
    return {"input_ids": ids, **image, **marks, **labels}


def _in_patches(model: Any, samples: int) -> tuple[dict[str, torch.Tensor], int]:
    vision, patches = model.config.vision_config, _PATCHES_A_SIDE**2
    width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    grid = torch.tensor([[1, _PATCHES_A_SIDE, _PATCHES_A_SIDE]] * samples)
    image = {"pixel_values": torch.randn(samples * patches, width), "image_grid_thw": grid}
    return image, patches // vision.spatial_merge_size**2


def _in_pixels(model: Any, samples: int) -> tuple[dict[str, torch.Tensor], int]:
    """The tower is run once to see how many tokens come of an image, which is quick on the meta device."""
    side = model.config.vision_config.image_size
    pixels = torch.randn(samples, 3, side, side)
    with torch.no_grad():
        features = model.base_model.get_image_features(pixels[:1].to(model.device), return_dict=True).pooler_output
    return {"pixel_values": pixels}, features[0].numel() // features[0].shape[-1]
