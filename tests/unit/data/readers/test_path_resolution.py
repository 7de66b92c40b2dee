from helpers.dataset_writers import IMAGE_A, get_column, read_images_and_captions, write_files
from helpers.stages import prepare_locally, prepare_rows


def test_images_setting_resolves_absolute_paths_from_another_machine(tmp_path):
    write_files(tmp_path, {"t/t.csv": "path,text\nC:\\Users\\me\\shop\\a.png,one", "moved/shop/a.png": IMAGE_A})
    dataset = prepare_locally(tmp_path / "t/t.csv", images=str(tmp_path / "moved"))
    assert get_column(dataset, "id") == ["shop/a.png"]


def test_images_setting_resolves_relative_paths_in_parquet(tmp_path):
    image_directory = write_files(tmp_path / "photos", {"shoes/a.png": IMAGE_A})
    dataset = prepare_rows(tmp_path / "table", [{"image": "shoes/a.png", "text": "one"}], images=str(image_directory))
    assert get_column(dataset, "id") == ["shoes/a.png"]
    assert read_images_and_captions(dataset) == [(IMAGE_A, ["one"])]
