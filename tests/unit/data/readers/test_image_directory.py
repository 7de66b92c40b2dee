from helpers.dataset_writers import IMAGE_A, IMAGE_B, get_column, write_files
from helpers.stages import prepare_locally


def test_subdirectories_give_splits_labels_and_ids(tmp_path):
    names = ["train/cat/IMG_0001.JPG", "train/train/IMG_0001.JPG", "val/cat/_DSC1.jpg"]
    hidden_name = "train/cat/._IMG_0001.JPG"
    dataset = prepare_locally(write_files(tmp_path, dict.fromkeys([*names, hidden_name], IMAGE_A)))
    assert get_column(dataset, "id") == names
    assert get_column(dataset, "label") == ["cat", "train", "cat"]
    assert get_column(dataset, "split")[2] == "validation"
    assert dataset.summary.duplicate_image_count == 2
    assert dataset.summary.cross_split_image_count == 1
    assert get_column(prepare_locally(tmp_path / "train"), "label") == ["cat", "train"]


def test_image_glob_reads_caption_sidecars_and_ignores_unrelated_json(tmp_path):
    write_files(tmp_path, {"a.png": IMAGE_A, "b.png": IMAGE_B, "a.txt": "x", "a.json": "[1]"})
    assert get_column(prepare_locally(tmp_path / "*.png"), "captions") == [["x"], []]
