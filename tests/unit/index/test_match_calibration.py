"""The calibration of match probabilities, on synthetic pairs."""

import numpy as np
import pytest

from crossray.index.match_calibration import MATCH_THRESHOLD, MatchCalibrator, fit_match_calibrator
from helpers.stages import prepare_rows
from helpers.synthetic_data import draw_bar_image


def generate_pairs(rng, pair_count, modality_gap):
    """Return unit image vectors and noisy copies as text vectors. `modality_gap` narrows the range of their cosines."""
    content = rng.normal(size=(pair_count, 32))
    images, texts = content + modality_gap, content + 1.5 * rng.normal(size=(pair_count, 32)) - modality_gap
    return [
        (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32) for vectors in (images, texts)
    ]


def prepare_pairs(directory, pair_count):
    rows = [{"image": draw_bar_image("red", "top", seed), "caption": str(seed)} for seed in range(pair_count)]
    return prepare_rows(directory, rows)


@pytest.mark.parametrize("modality_gap", [0, 0.7])
def test_threshold_generalizes_to_new_pairs(tmp_path, build_embeddings, modality_gap):
    rng = np.random.default_rng(0)
    embeddings = build_embeddings(prepare_pairs(tmp_path, 600), *generate_pairs(rng, 600, modality_gap))
    fit_match_calibrator(embeddings).write_file(tmp_path / "calibrator.npz")
    calibrator = MatchCalibrator.from_file(tmp_path / "calibrator.npz")
    images, texts = generate_pairs(rng, 500, modality_gap)
    assert (calibrator.compute_probabilities(images, texts) >= MATCH_THRESHOLD).mean() > 0.88
    assert (calibrator.compute_probabilities(images, texts[::-1]) < MATCH_THRESHOLD).mean() > 0.88


def test_too_few_pairs_give_no_calibrator(tmp_path, build_embeddings):
    assert fit_match_calibrator(build_embeddings(prepare_pairs(tmp_path, 5))) is None
