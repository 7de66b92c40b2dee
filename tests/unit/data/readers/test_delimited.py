import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.dataset_writers import IMAGE_A, IMAGE_B, get_column, write_files
from helpers.stages import prepare_locally

CAPTION_STRATEGY = st.text(st.sampled_from(list("a 图,;|\t\"'\n=<")), min_size=1, max_size=8).map("x{}x".format)


@given(
    captions=st.lists(CAPTION_STRATEGY, min_size=2, max_size=2),
    delimiter=st.sampled_from(",;\t|"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    preamble=st.sampled_from(["", "\ufeff", "Image\n\n", "Photos, text and more\n", "sep=;\n"]),
    change_case=st.sampled_from([str.upper, str.title, str]),
    slash=st.sampled_from("/\\"),
)
def test_spreadsheet_dialects_give_the_same_items(
    tmp_path_factory, captions, delimiter, line_ending, preamble, change_case, slash
):
    rows = [
        [*map(change_case, ["id", "file name", "caption"]), "price"],
        [],
        ["00123", f"a{slash}1.png", captions[0], "1,50" if delimiter == ";" else "1.50"],
        [""] * 4,
        ["7", change_case(f"a{slash}2.png"), captions[1], "2", ""],
    ]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator=line_ending).writerows(rows)
    files = {"a/1.png": IMAGE_A, "a/2.png": IMAGE_B, "t.csv": preamble + buffer.getvalue()}
    dataset = prepare_locally(write_files(tmp_path_factory.mktemp("csv"), files) / "t.csv")
    assert get_column(dataset, "id") == ["00123", "7"]
    assert get_column(dataset, "captions") == [[caption] for caption in captions]
    assert get_column(dataset, "attributes") == ['{"price": 1.5}', '{"price": 2.0}']


@pytest.mark.parametrize(
    ("name", "text", "source", "expected_captions"),
    [
        ("t.tsv", 'image\ttext\na.png\t"Open\nb.png\t12"', "t.tsv", [['"Open'], ['12"']]),
        ("t.csv", "filepath\ttitle\na.png\tx\nb.png\tphoto, image, text", "", [["x"], ["photo, image, text"]]),
        ("_t.csv", "image,text\na.png,\"['x', 'y']\"\nb.png,[]", "", [["x", "y"], []]),
        ("t.csv", "image,caption,caption2\na.png,x,y\nb.png,NULL,", "", [["x", "y"], []]),
    ],
    ids=["literal quotes", "caption resembles header", "python list", "numbered columns"],
)
def test_captions_are_assigned_to_their_image(tmp_path, name, text, source, expected_captions):
    write_files(tmp_path, {"a.png": IMAGE_A, "b.png": IMAGE_B, name: text})
    assert get_column(prepare_locally(tmp_path / source), "captions") == expected_captions


@pytest.mark.parametrize("placeholder", ["NaN", "N/A", "none", "-", "-inf", "#DIV/0!"])
def test_placeholder_is_missing_in_a_numeric_column_but_not_in_a_text_column(tmp_path, placeholder):
    text = f"image,price,brand\na.png,3,acme\nb.png,{placeholder},{placeholder}"
    dataset = prepare_locally(write_files(tmp_path, {"a.png": IMAGE_A, "b.png": IMAGE_B, "t.csv": text}))
    attributes = [json.loads(value) for value in get_column(dataset, "attributes")]
    assert attributes == [{"price": 3, "brand": "acme"}, {"price": None, "brand": placeholder}]
