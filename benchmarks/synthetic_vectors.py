"""Generates pairs of image and text vectors whose distribution resembles a trained model's.

An item's latent vector is the sum of a topic (2,000 of them, with Zipf-like sizes), one of that topic's 25 subtopics,
and a component of its own, all with a power-law spectrum. Each modality adds noise and a large offset, and texts
express most of the latent vector along other axes than images do. The mean cosine is 0.5 within a modality, 0.15 for a
pair, and 0 for any other image and text.
"""

from collections.abc import Iterator

import numpy as np

EMBEDDING_DIM = 768
_TOPIC_COUNT, _SUBTOPICS_PER_TOPIC = 2000, 25
_SHARED_AXES_WEIGHT = 0.36
_BATCH_SIZE = 10_000


def generate_vector_pairs(pair_count: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of unit-length image and text vectors. Every `seed` samples from the same distribution."""
    distribution_generator, item_generator = np.random.default_rng(0), np.random.default_rng([1, seed])
    spectrum = 1 / (np.arange(EMBEDDING_DIM, dtype=np.float32) + 10)
    spectrum = np.sqrt(spectrum / spectrum.sum())

    def sample_component(generator: np.random.Generator, row_count: int, variance: float) -> np.ndarray:
        return generator.standard_normal((row_count, EMBEDDING_DIM), np.float32) * (spectrum * variance**0.5)

    def sample_orthonormal_columns(column_count: int) -> np.ndarray:
        return np.linalg.qr(distribution_generator.standard_normal((EMBEDDING_DIM, column_count), np.float32))[0]

    topics = sample_component(distribution_generator, _TOPIC_COUNT, 0.35)
    subtopics = sample_component(distribution_generator, _TOPIC_COUNT * _SUBTOPICS_PER_TOPIC, 0.25)
    topic_weights = 1 / (np.arange(_TOPIC_COUNT) + 50)
    image_axes, independent_axes = sample_orthonormal_columns(EMBEDDING_DIM), sample_orthonormal_columns(EMBEDDING_DIM)
    text_axes = _SHARED_AXES_WEIGHT * image_axes + (1 - _SHARED_AXES_WEIGHT**2) ** 0.5 * independent_axes
    image_offset, text_offset = sample_orthonormal_columns(2).T
    for start in range(0, pair_count, _BATCH_SIZE):
        row_count = min(_BATCH_SIZE, pair_count - start)
        topic_ids = item_generator.choice(_TOPIC_COUNT, row_count, p=topic_weights / topic_weights.sum())
        subtopic_ids = topic_ids * _SUBTOPICS_PER_TOPIC + item_generator.integers(_SUBTOPICS_PER_TOPIC, size=row_count)
        latents = topics[topic_ids] + subtopics[subtopic_ids]
        latents += sample_component(item_generator, row_count, 0.25)
        images = (latents + sample_component(item_generator, row_count, 0.15)) @ image_axes + image_offset
        texts = (latents + sample_component(item_generator, row_count, 0.15)) @ text_axes + text_offset
        yield images / np.linalg.norm(images, axis=1)[:, None], texts / np.linalg.norm(texts, axis=1)[:, None]
