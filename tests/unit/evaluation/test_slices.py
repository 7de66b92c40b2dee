"""The slices of a test set that the gate evaluates separately."""

import pytest

from crossray.evaluation.slices import build_slices, detect_script
from helpers.stages import prepare_rows
from helpers.synthetic_data import generate_bar_rows


@pytest.mark.parametrize(
    ("text", "expected_script"),
    [("café", "Latin"), ("iphone 手机", "Chinese"), ("赤い靴", "Japanese"), ("кот", "Cyrillic"), ("42", None)],
)
def test_detect_script_names_the_writing_system(text, expected_script):
    assert detect_script(text) == expected_script


def test_slices_are_built_by_label_script_and_attribute(tmp_path):
    rows = [{**row, "price": index, "new": index < 5} for index, row in enumerate(generate_bar_rows(1))]
    rows[0]["captions"].append("红色")
    query_counts = {
        (query_slice.column, query_slice.value): (query_slice.image_mask.sum(), query_slice.caption_mask.sum())
        for query_slice in build_slices(prepare_rows(tmp_path, rows), ["price", "new"])
    }
    assert query_counts["label", "red"] == (4, 9)
    assert query_counts["script", "Chinese"] == (0, 1)
    assert query_counts["new", "False"] == (19, 38)
    assert [image_count for (column, _), (image_count, _) in query_counts.items() if column == "price"] == [6] * 4
