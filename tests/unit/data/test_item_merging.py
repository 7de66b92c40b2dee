from crossray.data.item_merging import merge_rows_into_items
from crossray.data.row_validation import RawRow, validate_rows
from helpers.dataset_writers import IMAGE_A, IMAGE_B, get_column
from helpers.stages import prepare_rows


def test_rows_with_the_same_image_and_no_id_are_merged(tmp_path):
    rows = [{"image": IMAGE_A, "caption": caption} for caption in ("a", "b")]
    assert get_column(prepare_rows(tmp_path, rows), "captions") == [["a", "b"]]


def test_rows_with_different_ids_stay_separate_and_share_their_image(tmp_path):
    rows = [{"id": "000", "image": IMAGE_A, "caption": "a"}, {"id": "001", "image": IMAGE_A, "caption": "b"}]
    dataset = prepare_rows(tmp_path, rows)
    assert get_column(dataset, "id") == ["000", "001"]
    assert len(dataset.images.keys) == 1


def test_id_with_several_images_becomes_their_group(tmp_path):
    dataset = prepare_rows(tmp_path, [{"id": "shoe", "image": image} for image in (IMAGE_A, IMAGE_B)])
    assert get_column(dataset, "group") == ["shoe", "shoe"]
    assert len(set(get_column(dataset, "id"))) == dataset.summary.conflicting_id_count == 2


def test_items_do_not_depend_on_row_arrival_order(tmp_path):
    raw_rows = [RawRow("a", index, IMAGE_A, captions=[str(index)], label=index) for index in range(3)]
    rows = validate_rows(raw_rows, tmp_path / "pack")
    assert merge_rows_into_items(rows.take([2, 0, 1])) == merge_rows_into_items(rows)
