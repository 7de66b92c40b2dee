import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from crossray.errors import UserError
from helpers.dataset_writers import IMAGE_A, IMAGE_B, IMAGE_C
from helpers.stages import prepare_locally, prepare_rows
from helpers.synthetic_data import write_parquet


def test_binary_column_and_hugging_face_struct_give_the_same_dataset(tmp_path):
    binary_rows = [{"id": "a.png", "image": IMAGE_A, "caption": "a bar"}]
    struct_rows = [{"Image": {"bytes": IMAGE_A, "path": "a.png"}, "TEXT": ["a bar", None, " ", "nan"]}]
    binary_dataset = prepare_rows(tmp_path / "binary", binary_rows)
    struct_dataset = prepare_rows(tmp_path / "struct", struct_rows)
    assert binary_dataset.summary.fingerprint == struct_dataset.summary.fingerprint
    assert struct_dataset.images.blobs.read() == [IMAGE_A]


def test_numbered_caption_columns_and_class_names_are_read(tmp_path):
    metadata = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    table = pa.table({"image": [IMAGE_A], "caption_0": ["a"], "caption_1": ["b"], "label": [1], "price": [3]})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(metadata)}), tmp_path / "a.parquet")
    [item] = prepare_locally(tmp_path / "a.parquet").items.to_pylist()
    assert (item["captions"], item["label"], item["attributes"]) == (["a", "b"], "dog", '{"price": 3}')


@pytest.mark.parametrize(
    ("row", "settings", "expected_message"),
    [
        ({"caption": "x"}, {}, "no image column.*caption"),
        ({"image": "a.png"}, {}, "a.png, are not in.*--images"),
        ({"image": IMAGE_A}, {"caption_column": "words"}, "no column 'words'"),
        ({"image": IMAGE_A, "text": "x", "caption": "y"}, {}, "text, caption"),
        ({"image": b"junk"}, {}, "no usable row.*not an image"),
    ],
)
def test_error_for_unusable_table_names_the_cause(tmp_path, row, settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        prepare_rows(tmp_path, [row], **settings)


def test_unreadable_cell_or_empty_shard_does_not_affect_other_rows(tmp_path):
    captions = pa.array([b"valid", b"caf\xe9", b"valid"]).view(pa.string())
    dates = pa.array([0, 0, -(10**17)], pa.timestamp("us"))
    table = pa.table({"image": [IMAGE_A, IMAGE_B, IMAGE_C], "caption": captions, "date": dates})
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_table(pa.table({"image": pa.nulls(0)}), tmp_path / "b.parquet")
    dataset = prepare_locally(tmp_path)
    assert (len(dataset), dataset.summary.rejected_count) == (1, 2)
    assert "'date' cannot be read" in dataset.rejects_file.read_text()


def test_shard_without_a_recognized_caption_column_is_an_error(tmp_path):
    for column in ("caption", "blurb"):
        write_parquet(tmp_path / f"{column}.parquet", [{"image": IMAGE_A, column: "x"}])
    with pytest.raises(UserError, match=r"blurb\.parquet has none"):
        prepare_locally(tmp_path)
