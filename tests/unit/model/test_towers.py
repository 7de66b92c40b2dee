"""The towers of each pretrained family compute what transformers computes."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional as F

import crossray
from crossray.model.heads import MlpHead
from crossray.model.inputs import preprocess_image
from crossray.model.serialization import load_model
from helpers import synthetic_data

TEXTS = ["a red bar at the top", "blue", "stripe number 1 2 3 4 5 6 7 8 9 0 1 2 3"]  # the last one is truncated
IMAGES = synthetic_data.draw_images_of_two_shapes()


def compute_reference_image_vectors(reference_model, checkpoint):
    """Return the unit-length embeddings of `IMAGES` from transformers' processor and `reference_model`."""
    processor = transformers.AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
    pixel_inputs = processor([Image.open(io.BytesIO(image)) for image in IMAGES], return_tensors="pt")
    return F.normalize(reference_model.get_image_features(**pixel_inputs).pooler_output)


@torch.no_grad()
def compute_reference_text_vectors(reference_model, checkpoint):
    """Return the unit-length embeddings of `TEXTS` from transformers' tokenizer and `reference_model`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    token_ids = tokenizer(
        TEXTS, padding="max_length", padding_side="right", max_length=12, truncation=True, return_tensors="pt"
    )["input_ids"]
    attention_mask = None if reference_model.config.model_type.startswith("siglip") else token_ids != 0
    return F.normalize(reference_model.get_text_features(token_ids, attention_mask=attention_mask).pooler_output)


def test_embeddings_match_transformers(checkpoint_per_family):
    reference_model = transformers.AutoModel.from_pretrained(checkpoint_per_family)
    expected_text_vectors = compute_reference_text_vectors(reference_model, checkpoint_per_family)
    expected_image_vectors = compute_reference_image_vectors(reference_model, checkpoint_per_family).detach()
    encoder = crossray.load(str(checkpoint_per_family), "cpu", "fp32")
    np.testing.assert_allclose(encoder.encode_texts(TEXTS), expected_text_vectors.numpy(), atol=1e-5)
    np.testing.assert_allclose(encoder.encode_images(IMAGES), expected_image_vectors.numpy(), atol=1e-4)


# In training mode on a CPU, the towers use the exact GELU instead of its tanh approximation.
@pytest.mark.parametrize(("is_training", "tolerance"), [(False, 2e-5), (True, 2e-4)])
def test_gradients_match_transformers(checkpoint_per_family, is_training, tolerance):
    reference_model = transformers.AutoModel.from_pretrained(checkpoint_per_family)
    compute_reference_image_vectors(reference_model, checkpoint_per_family)[:, 0].sum().backward()
    tower = crossray.load(str(checkpoint_per_family), "cpu", "fp32").get_tower("image")
    tower.freeze_layers(2)
    tower.train(is_training)
    tower(tower.collate_rows([preprocess_image(image, tower.spec) for image in IMAGES])).vectors[:, 0].sum().backward()
    for layer, reference_layer in zip(tower.layers[2:], reference_model.vision_model.encoder.layers[2:], strict=True):
        actual = {name: parameter.grad for name, parameter in layer.named_parameters()}
        expected = {name: parameter.grad for name, parameter in reference_layer.named_parameters()}
        assert expected["layer_norm1.weight"].abs().max() > 1e-4
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1e-3)


def test_new_heads_add_token_features_without_changing_the_embedding(checkpoint_per_family):
    model = load_model(crossray.load(str(checkpoint_per_family)).model_directory)
    text_inputs = model.text.collate_rows([text.encode() for text in TEXTS])
    expected_vectors = model.text(text_inputs).vectors
    model.add_reranker("late", token_dim=8, grid_size=2, normalize=True)
    model.text.mlp = MlpHead(expected_vectors.shape[1], 16)

    text_output = model.text(text_inputs)
    torch.testing.assert_close(text_output.vectors, expected_vectors)
    assert text_output.mask.sum(1).tolist() == [7, 2, 12]
    image_output = model.image(model.image.collate_rows([preprocess_image(IMAGES[0], model.image.spec)]))
    expected_token_count = 16 if model.image.spec.family == "siglip2-patches" else 4  # NaFlex patches are not pooled
    assert image_output.tokens.shape == (1, expected_token_count, 8)
