import csv
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.dataset_writers import IMAGE_A, IMAGE_B, IMAGE_C, SAMPLES, get_column
from helpers.stages import prepare_rows
from helpers.synthetic_data import generate_bar_rows

ROW_STRATEGY = st.fixed_dictionaries(
    {
        "id": st.sampled_from([None, "a", "b", "007"]),
        "image": st.sampled_from([None, b"junk", IMAGE_A, IMAGE_B, IMAGE_C]),
        "captions": st.lists(st.sampled_from(["one", "Two", "飞机", ""]), max_size=2),
    }
)


@given(st.lists(ROW_STRATEGY, max_size=12))
def test_every_row_is_either_rejected_or_kept_with_all_its_captions(tmp_path_factory, rows):
    rows = [{"id": "first", "image": SAMPLES[-1].image, "captions": ["x"]}, *rows]
    valid_rows = [row for row in rows if row["image"] != b"junk" and (row["image"] or any(row["captions"]))]
    dataset = prepare_rows(tmp_path_factory.mktemp("rows"), rows)
    assert dataset.summary.rejected_count == len(rows) - len(valid_rows)
    assert len(set(get_column(dataset, "id"))) == len(dataset)
    caption_counts = Counter(caption for captions in get_column(dataset, "captions") for caption in captions)
    assert caption_counts == Counter(caption for row in valid_rows for caption in row["captions"] if caption)
    assert set(dataset.images.blobs.read()) == {row["image"] for row in valid_rows} - {None}


def test_rejects_file_lists_ids_and_reasons_and_escapes_formulas(tmp_path):
    rows = [
        {"id": "valid", "image": IMAGE_A, "caption": "x", "split": None},
        {"id": "=1+1", "image": b"junk", "caption": "x", "split": None},
        {"id": "empty", "image": None, "caption": "", "split": None},
        {"id": "unknown-split", "image": IMAGE_B, "caption": "x", "split": "spare"},
    ]
    with prepare_rows(tmp_path, rows).rejects_file.open(encoding="utf-8-sig") as file:
        reason_by_id = {row["id"]: row["reason"] for row in csv.DictReader(file)}
    assert list(reason_by_id) == ["'=1+1", "empty", "unknown-split"]
    assert "not an image" in reason_by_id["'=1+1"]
    assert "'spare'" in reason_by_id["unknown-split"]


@pytest.mark.parametrize(("column", "role"), [("captions", "caption"), ("id", "id"), ("label", "label")])
def test_row_with_megabytes_of_text_is_rejected(tmp_path, column, role):
    text = "red " * 2_500_000
    rows = generate_bar_rows(1)[:10]
    rows[-1][column] = [text] if column == "captions" else text
    dataset = prepare_rows(tmp_path, rows)
    assert list(dataset.summary.reject_reasons) == [f"the {role} text has more than 100,000 characters"]
    assert dataset.rejects_file.stat().st_size < 1000
