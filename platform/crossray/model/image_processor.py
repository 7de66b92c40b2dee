"""Translates a transformers image processor into a specification that Crossray applies without transformers."""

from typing import Any

import numpy as np
from PIL import Image

from crossray.errors import UserError
from crossray.model.spec import ImagePreprocessingSpec
from crossray.preprocessing.image import PatchResize, Resize

_PROBE_COLOR = (200, 90, 30)


def infer_image_preprocessing(processor: Any) -> ImagePreprocessingSpec:
    """Return the resizing and normalization that the transformers image `processor` applies.

    Processors configure their normalization in many ways, so the mean and standard deviation are solved from the
    output for a black and a white image, and verified on a third color. Raises `UserError` if that check fails.
    """
    resize = _infer_resize(processor)
    first_pixel = np.s_[0, 0, :3] if isinstance(resize, PatchResize) else np.s_[0, :, 0, 0]
    black, white, probe = (
        np.asarray(processor(Image.new("RGB", (64, 64), color), return_tensors="np")["pixel_values"])[first_pixel]
        for color in ("black", "white", _PROBE_COLOR)
    )
    value_range = (white - black).astype(float)  # zero if the processor pads the corner of the image
    if not (value_range.all() and np.allclose(probe, black + value_range * np.array(_PROBE_COLOR) / 255, atol=1e-3)):
        raise UserError(
            f"Crossray cannot reproduce the preprocessing of {type(processor).__name__}. It supports resizing, center "
            "cropping and per-channel normalization of RGB images."
        )
    mean, std = -black / value_range, 1 / value_range
    return ImagePreprocessingSpec(resize, mean.round(5).tolist(), std.round(5).tolist())


def _infer_resize(processor: Any) -> Resize:
    """Return how `processor` resizes: to a patch budget, by the shortest edge with a crop, or to a fixed size."""
    resample = int(processor.resample)
    if max_patch_count := getattr(processor, "max_num_patches", None):
        patch_size = processor.patch_size
        return PatchResize(patch_size, max_patch_count * patch_size, resample, patch=patch_size)
    size = dict(processor.size)
    if shortest_edge := size.get("shortest_edge"):
        crop_size = dict(getattr(processor, "crop_size", None) or {"height": shortest_edge, "width": shortest_edge})
        crop_fraction = getattr(processor, "crop_pct", 1) or 1
        return Resize(crop_size["height"], crop_size["width"], resample, int(shortest_edge / crop_fraction))
    return Resize(size["height"], size["width"], resample)
