from helpers.dataset_writers import IMAGE_A, IMAGE_B, IMAGE_C, get_column
from helpers.stages import prepare_rows


def test_training_items_exclude_an_image_that_is_also_held_out(tmp_path):
    items = [("a", IMAGE_A, "train"), ("b", IMAGE_A, "test"), ("c", IMAGE_B, "train"), ("d", IMAGE_C, "validation")]
    rows = [{"id": item_id, "image": image, "caption": "x", "split": split} for item_id, image, split in items]
    assert get_column(prepare_rows(tmp_path, rows).select_training_items(), "id") == ["c"]


def test_changed_attribute_changes_only_the_full_fingerprint(tmp_path):
    before, after = (prepare_rows(tmp_path, [{"image": IMAGE_A, "price": price}]).summary for price in (1, 2))
    assert before.fingerprint == after.fingerprint
    assert before.full_fingerprint != after.full_fingerprint
