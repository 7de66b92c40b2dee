"""Pretrained weights on real data, checked against reference results."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import crossray
from crossray.registry.references import resolve_model_path
from helpers.cli_process import run_cli

pytestmark = [pytest.mark.slow, pytest.mark.real_data]

MODEL_ID = "google/siglip-base-patch16-224"
# Recall at 1, 5 and 10 on every fifth image of RSICD's test split, computed without Crossray: transformers' `AutoModel`
# and `AutoProcessor` in fp32, lowercased captions padded to 64 tokens, and the mean over 1,000 random orders of ties.
REFERENCE_RECALLS = {"image_to_text": [20.09, 41.25, 57.99], "text_to_image": [20.27, 54.06, 71.78]}
# The first file of each group is the plain encoding, and the others encode the same image differently.
EQUIVALENT_IMAGE_GROUPS = [
    [f"exif/Landscape_{orientation}.jpg" for orientation in (1, 0, 2, 3, 4, 5, 6, 7, 8)],
    [f"pillow/hopper.{suffix}" for suffix in ("png", "bmp", "tif")],
    [f"pngsuite/{name}.png" for name in ("basn6a08", "basi6a08")],
    [f"pngsuite/{name}.png" for name in ("basn0g16", "basi0g16", "oi4n0g16")],
]


@pytest.fixture(scope="module")
def model_directory(real_data_directory, isolated_workspace):
    """Download and convert the model in this process, because the commands cannot reach the model hub."""
    return resolve_model_path(isolated_workspace, MODEL_ID)


@pytest.fixture(scope="module")
def encoder(real_data_directory):
    return crossray.load(MODEL_ID)


@pytest.mark.timeout(1200)
def test_pretrained_recall_on_rsicd_matches_transformers(model_directory, real_data_directory, tmp_path):
    test_split = pq.read_table(real_data_directory / "rsicd" / "test-00000-of-00001.parquet")
    pq.write_table(test_split.take(np.arange(0, len(test_split), 5)), tmp_path / "test.parquet")
    report = run_cli(tmp_path, "evaluate", model_directory, "test.parquet", "--set=precision=fp32", timeout=1100)
    assert (report["items"], report["captions"]) == (219, 1095)
    for direction, recalls in REFERENCE_RECALLS.items():
        assert list(report[direction].values()) == pytest.approx(recalls, abs=0.3), direction


def test_text_vector_is_independent_of_batch_and_letter_case(encoder):
    vectors = encoder.encode_texts(["a much longer caption about many planes parked near a terminal", "Nike AIR Max"])
    assert vectors[1] @ encoder.encode_texts("nike air max") > 0.9999


def test_equivalent_images_give_the_same_vector_in_embed_and_in_queries(
    model_directory, encoder, real_data_directory, tmp_path
):
    image_directory = real_data_directory / "pictures"
    assert run_cli(tmp_path, "prepare", image_directory)["rejected"] == 0

    file_names = [name for group in EQUIVALENT_IMAGE_GROUPS for name in group]
    (tmp_path / "images.csv").write_text("\n".join(["image", *file_names]))
    run_cli(tmp_path, "embed", model_directory, "images.csv", "vectors", "--images", image_directory)
    vector_by_name = {row["id"]: row["image_vector"] for row in pq.read_table(tmp_path / "vectors").to_pylist()}

    query_vectors = encoder.encode_images([image_directory / name for name in file_names])
    assert np.vecdot([vector_by_name[name] for name in file_names], query_vectors).min() > 0.999
    for plain_name, *variant_names in EQUIVALENT_IMAGE_GROUPS:
        min_cosine = 0.9 if "exif" in plain_name else 0.99  # each EXIF sample shows its orientation as a digit
        for name in variant_names:
            assert np.dot(vector_by_name[plain_name], vector_by_name[name]) > min_cosine, name
