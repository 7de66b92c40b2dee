import pytest

from helpers.dataset_writers import get_column
from helpers.stages import prepare_locally, prepare_rows
from helpers.synthetic_data import draw_bar_image, write_parquet


@pytest.fixture(scope="module")
def images():
    return [draw_bar_image("red", "top", seed) for seed in range(300)]


def test_splits_are_inferred_from_file_names(tmp_path, images):
    expected_splits = {"train-00000-of-00001": "train", "val_0": "validation", "test/0": "test"}
    for name, image in zip(expected_splits, images, strict=False):
        write_parquet(tmp_path / f"{name}.parquet", [{"id": name, "image": image}])
    dataset = prepare_locally(tmp_path)
    assert dict(zip(get_column(dataset, "id"), get_column(dataset, "split"), strict=True)) == expected_splits


def test_root_directory_names_the_split_unless_split_column_is_none(tmp_path, images):
    write_parquet(tmp_path / "test" / "0000.parquet", [{"image": image} for image in images[:50]])
    assert prepare_locally(tmp_path / "test").summary.split_counts["test"] == 50
    assert prepare_locally(tmp_path / "test", split_column="none").summary.split_counts["train"] > 30


def test_missing_validation_split_is_taken_from_train_only(tmp_path, images):
    rows = [{"image": image, "split": "Test" if index < 5 else "TRAIN"} for index, image in enumerate(images)]
    split_counts = prepare_rows(tmp_path, rows).summary.split_counts
    assert split_counts["test"] == 5
    assert 15 < split_counts["validation"] < 50


def test_hashed_splits_keep_groups_together_and_are_stable_when_rows_are_added(tmp_path, images):
    rows = [{"id": str(index), "image": image, "group": index // 3} for index, image in enumerate(images)]
    full_dataset = prepare_rows(tmp_path / "full", rows)
    reversed_subset = prepare_rows(tmp_path / "subset", rows[:100][::-1])
    assert get_column(reversed_subset, "split")[::-1] == get_column(full_dataset, "split")[:100]
    assert len(set(zip(get_column(full_dataset, "group"), get_column(full_dataset, "split"), strict=True))) == 100
    assert min(full_dataset.summary.split_counts.values()) > 0
