"""Inferring the preprocessing of a transformers image processor."""

import pytest
import transformers

from crossray.errors import UserError
from crossray.model.image_processor import infer_image_preprocessing


def test_custom_rescaling_is_converted_to_mean_and_std():
    processor = transformers.ViTImageProcessorPil(do_normalize=False, rescale_factor=1 / 127.5)
    preprocessing = infer_image_preprocessing(processor)
    assert (preprocessing.mean, preprocessing.std) == ([0, 0, 0], [0.5, 0.5, 0.5])


@pytest.mark.parametrize("shortest_edge", [224, 288])  # both swap the color channels, and 224 also pads its crop
def test_unsupported_preprocessing_is_rejected(shortest_edge):
    with pytest.raises(UserError, match="cannot reproduce"):
        infer_image_preprocessing(transformers.MobileViTImageProcessorPil(size={"shortest_edge": shortest_edge}))
