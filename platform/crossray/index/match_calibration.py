"""Estimates the probability that an image and a text belong together, for any model.

A cosine alone is not enough: its range differs between models, and some texts are close to every image. A pair is
therefore scored by its softmax log-odds against a bank of other images and texts, and a logistic regression on
held-out pairs turns that score into a probability.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crossray.data.dataset import Dataset
from crossray.inference.embedding_store import DatasetEmbeddings
from crossray.serialization import RecordSerializer
from crossray.storage import StoragePath, download_to_cache

_BANK_SIZE = 1024
_MAX_CALIBRATION_PAIRS = 4096
_MIN_CALIBRATION_PAIRS = 20
_LOGITS_PER_STANDARD_DEVIATION = 2  # of the cosines between the two banks
MATCH_THRESHOLD = 0.5  # the calibrated probability from which a pair counts as a match
TOO_FEW_PAIRS_MESSAGE = (
    "Matching is calibrated on the dataset's image-caption pairs, and it needs "
    f"{_MIN_CALIBRATION_PAIRS} with different captions."
)


@dataclass(frozen=True)
class MatchCalibrator:
    """Turns pairs of image and text vectors into match probabilities."""

    image_bank: np.ndarray  # [B, D] a sample of the dataset's image vectors
    text_bank: np.ndarray  # [B, D] a sample of its text vectors
    scale: float  # the inverse temperature of the softmax
    slope: float = 1.0  # of the logistic regression
    intercept: float = 0.0

    @classmethod
    def from_file(cls, file: StoragePath) -> MatchCalibrator:
        """Read a calibrator that `write_file` wrote."""
        with np.load(download_to_cache(file)) as arrays:
            return _SERIALIZER.deserialize(arrays)

    def write_file(self, file: Path) -> None:
        """Write the calibrator to `file` in NumPy's npz format."""
        np.savez(file, **_SERIALIZER.serialize(self))

    def compute_log_odds(self, images: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """Return the [N] log-odds that `images[i]` matches `texts[i]`, for [N, D] embeddings.

        Each pair's scaled cosine is normalized by a softmax over the banks (stored samples of the dataset's image and
        text embeddings), averaged over both directions.
        """
        image_normalizers = _compute_log_sum_exp(self.scale * images @ self.text_bank.T)
        text_normalizers = _compute_log_sum_exp(self.scale * texts @ self.image_bank.T)
        return self.scale * (images * texts).sum(1) - (image_normalizers + text_normalizers) / 2

    def compute_probabilities(self, images: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """Return the probability that each pair `(images[i], texts[i])` matches, assuming a prior of one half."""
        logits = self.slope * self.compute_log_odds(images, texts).astype(float) + self.intercept
        return np.exp(-np.logaddexp(0, -logits))  # a sigmoid that cannot overflow


_SERIALIZER = RecordSerializer(
    MatchCalibrator, pictures="image_bank", texts="text_bank", scale="scale", slope="slope", intercept="intercept"
)


def fit_match_calibrator(embeddings: DatasetEmbeddings) -> MatchCalibrator | None:
    """Fit a logistic regression that separates true image-text pairs from shuffled ones, or return None if too few."""
    rng = np.random.default_rng(0)
    pairs = _sample_pairs(embeddings.dataset, rng)
    if pairs is None:
        return None
    from sklearn.linear_model import LogisticRegression

    image_bank, text_bank = (
        stored.read_vectors(rng.permutation(len(stored.blobs))[:_BANK_SIZE])
        for stored in (embeddings.images, embeddings.texts)
    )
    cosine_deviation = max(float((image_bank @ text_bank.T).std()), 1e-3)
    calibrator = MatchCalibrator(image_bank, text_bank, _LOGITS_PER_STANDARD_DEVIATION / cosine_deviation)

    image_indices, text_indices, is_negative = pairs
    images, texts = embeddings.images.read_vectors(image_indices), embeddings.texts.read_vectors(text_indices)
    positive_scores = calibrator.compute_log_odds(images, texts)
    negative_scores = calibrator.compute_log_odds(images, np.roll(texts, 1, 0))[is_negative]
    scores = np.concatenate([positive_scores, negative_scores])
    is_positive = np.arange(len(scores)) < len(positive_scores)
    regression = LogisticRegression(class_weight="balanced").fit(scores[:, None], is_positive)
    return replace(calibrator, slope=float(regression.coef_[0, 0]), intercept=float(regression.intercept_[0]))


def _sample_pairs(dataset: Dataset, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Sample matching pairs from the validation split, or from all splits if that yields too few negatives.

    Returns:
        The image index and the text index of each pair, and whether its image and the *previous* pair's text form a
        negative: they are not a pair of the dataset and not in one group. None if there are too few negatives.
    """
    item_indices, text_indices = dataset.captions.item_indices, dataset.captions.text_indices
    image_indices = dataset.images.image_indices[item_indices].astype(np.int64)
    group_codes = dataset.encode_column("group")[item_indices]
    pair_keys = image_indices * len(text_indices) + text_indices
    has_image = image_indices >= 0
    is_validation = (dataset.items["split"].to_numpy() == "validation")[item_indices]
    for is_eligible in (has_image & is_validation, has_image):
        sample = rng.permutation(np.flatnonzero(is_eligible))[:_MAX_CALIBRATION_PAIRS]
        shifted = np.roll(sample, 1)
        is_dataset_pair = np.isin(image_indices[sample] * len(text_indices) + text_indices[shifted], pair_keys)
        is_same_group = (group_codes[sample] >= 0) & (group_codes[sample] == group_codes[shifted])
        is_negative = ~is_dataset_pair & ~is_same_group
        if is_negative.sum() >= _MIN_CALIBRATION_PAIRS:
            return image_indices[sample], text_indices[sample], is_negative
    return None


def _compute_log_sum_exp(logits: np.ndarray) -> np.ndarray:
    """Return `log(sum(exp(row)))` for each row of `logits`, without overflow."""
    row_maxima = logits.max(1)
    return row_maxima + np.log(np.exp(logits - row_maxima[:, None]).sum(1))
