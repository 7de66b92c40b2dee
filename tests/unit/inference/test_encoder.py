"""An input has one embedding, whatever its type, its batch, and the optimizations that compute it."""

import numpy as np
import pytest
import torch
from PIL import Image

import crossray
from crossray.inference.encoder import Encoder
from crossray.inference.prepacking import prepack_linear_layers
from crossray.modality import MODALITIES
from helpers import synthetic_data

TEXTS = ["a red bar at the top", "blue", "stripe number 1 2 3 4 5 6 7 8 9 0 1 2 3"]  # the last one is truncated
IMAGES = synthetic_data.draw_images_of_two_shapes()


@pytest.fixture
def encoder(checkpoint_per_family):
    return crossray.load(str(checkpoint_per_family), "cpu", "fp32")


def test_text_embedding_does_not_depend_on_batch_case_or_whitespace(encoder):
    expected_vector = encoder.encode_texts("blue")
    np.testing.assert_allclose(encoder.encode_texts(TEXTS)[1], expected_vector, atol=1e-6)
    np.testing.assert_array_equal(encoder.encode_texts(" BLUE "), expected_vector)


def test_bytes_paths_and_pillow_images_give_the_same_embedding(base_model, tmp_path):
    image_file = tmp_path / "image.png"
    image_file.write_bytes(IMAGES[1])
    with Image.open(image_file) as image:
        vectors = Encoder(base_model, "cpu", "fp32").encode_images([IMAGES[1], image_file, str(image_file), image])
    np.testing.assert_allclose(vectors, vectors[[0, 0, 0, 0]], atol=1e-6)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_prepacked_layers_give_the_same_embeddings(encoder, monkeypatch):
    expected_text_vectors, expected_image_vectors = encoder.encode_texts(TEXTS), encoder.encode_images(IMAGES)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)  # fp32 packing works on any CPU
    for modality in MODALITIES:
        prepack_linear_layers(encoder.get_tower(modality))
    np.testing.assert_allclose(encoder.encode_texts(TEXTS), expected_text_vectors, atol=1e-5)
    np.testing.assert_allclose(encoder.encode_images(IMAGES), expected_image_vectors, atol=1e-5)


def test_cached_text_states_give_the_same_embeddings(encoder):
    expected_vectors = encoder.encode_texts(TEXTS)
    # Computed one at a time, so that rows of different lengths have to be padded when they are collated.
    cached_rows = [encoder.compute_hidden_states("text", [text.encode()], 2)[0] for text in TEXTS]
    encoder.get_tower("text").frozen_layer_count = 2
    vectors = encoder.encode_rows("text", cached_rows, is_cached=True).vectors
    np.testing.assert_allclose(vectors, expected_vectors, atol=1e-6)


def test_cached_image_states_give_the_same_embeddings(encoder):
    expected_vectors = encoder.encode_images(IMAGES)
    cached_rows = encoder.compute_hidden_states("image", [encoder.preprocess_image(image) for image in IMAGES], 2)
    encoder.get_tower("image").frozen_layer_count = 2
    vectors = encoder.encode_rows("image", cached_rows, is_cached=True).vectors
    np.testing.assert_allclose(vectors, expected_vectors, atol=1e-6)
