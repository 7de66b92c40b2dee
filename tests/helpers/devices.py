"""Devices, inputs and assertions for the tests that compare bf16 on a device with fp32 on the CPU."""

from pathlib import Path

import numpy as np
import pytest

from crossray.inference.encoder import Encoder
from crossray.inference.encoder_output import EncoderOutput
from crossray.modality import Modality
from crossray.model.pretrained import import_pretrained_model
from crossray.model.serialization import save_model
from helpers import synthetic_data, tiny_models

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

IMAGES = [row["image"] for row in synthetic_data.generate_bar_rows(2)]
# As many texts as images, of 1 to 14 words. The longest ones are truncated.
TEXTS = [
    " ".join(np.random.default_rng(index).choice(tiny_models.VOCABULARY[2:-1], 1 + index % 14))
    for index in range(len(IMAGES))
]


def write_model_with_reranker(checkpoint: Path, model_directory: Path) -> Path:
    """Import `checkpoint`, add a reranker so that the towers output token features, and save it."""
    model = import_pretrained_model(str(checkpoint))
    model.add_reranker("late", token_dim=8, grid_size=2, normalize=True)
    save_model(model, model_directory)
    return model_directory


def preprocess_sample_inputs(encoder: Encoder, modality: Modality) -> list[bytes]:
    """Return `IMAGES` or `TEXTS` as rows for `encoder.encode_rows`."""
    return [text.encode() for text in TEXTS] if modality == "text" else list(map(encoder.preprocess_image, IMAGES))


def assert_outputs_close(actual: EncoderOutput, expected: EncoderOutput) -> None:
    """Assert that the embeddings and the token features of two outputs agree within the error of bf16."""
    assert (actual.vectors * expected.vectors).sum(1).min() > 0.999
    for actual_tokens, expected_tokens in zip(actual.tokens, expected.tokens, strict=True):
        assert (actual_tokens.astype(float) * expected_tokens).sum(1).min() > 0.99
