"""In-memory tables give the same dataset as the equivalent files."""

import io
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from crossray.data.dataset import Dataset
from crossray.errors import UserError
from crossray_jobs import prepare_dataset
from helpers.synthetic_data import COLORS, draw_bar_image, write_parquet

ROWS = [
    {"id": f"{color}-{seed}", "image": draw_bar_image(color, "top", seed), "caption": f"{color} {seed}", "label": color}
    for color in COLORS
    for seed in range(4)
]


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSRAY_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def decode_image(content):
    return Image.open(io.BytesIO(content))


def read_items(data, **options):
    """Return the id, captions, label, split and pixels of each item that is prepared from `data`."""
    dataset = Dataset.open(Path(prepare_dataset(data, **options).folder))
    images = list(dataset.images.blobs.read())
    items = dataset.items.select(["id", "captions", "label", "split"]).to_pylist()
    pixels = [decode_image(images[index]).tobytes() for index in dataset.images.image_indices]
    return [{**item, "pixels": content} for item, content in zip(items, pixels, strict=True)]


def build_hugging_face_dataset(rows):
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    return dataset.cast_column("label", datasets.ClassLabel(names=list(COLORS)))


@pytest.mark.parametrize(
    "build_table",
    [
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).set_index("id"),
        lambda rows: pd.DataFrame(rows, index=range(100, 100 + len(rows))).astype({"label": "category"}),
        build_hugging_face_dataset,
        lambda rows: build_hugging_face_dataset(rows[::-1]).select(range(len(rows) - 1, -1, -1)),
        lambda rows: build_hugging_face_dataset(rows).to_iterable_dataset(),
    ],
    ids=["arrow", "batch", "pandas", "named index", "categories", "hugging face", "selection", "iterable"],
)
def test_table_matches_its_parquet_file(build_table, tmp_path):
    expected = prepare_dataset(write_parquet(tmp_path / "rows.parquet", ROWS))
    assert prepare_dataset(build_table(ROWS)).full_fingerprint == expected.full_fingerprint


@pytest.mark.parametrize("representation", ["pil", "numpy", "tensor"])
def test_decoded_images_keep_their_pixels(representation):
    images = [decode_image(row["image"]) for row in ROWS]
    frame = pd.DataFrame(ROWS).assign(split="test")  # otherwise the split depends on the hash of the encoded bytes
    if representation == "tensor":
        tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(images))
        table = pa.Table.from_pandas(frame).drop_columns("image").append_column("image", tensors)
    else:
        cells = images if representation == "pil" else [np.asarray(image) for image in images]
        table = pd.DataFrame(
            [{**row, "image": cell} for row, cell in zip(frame.to_dict("records"), cells, strict=True)]
        )
    assert read_items(table) == read_items(frame)


@pytest.mark.parametrize("path_type", [str, Path])
def test_relative_paths_start_from_the_current_directory_or_images(path_type, tmp_path):
    (tmp_path / "photos").mkdir()
    for row in ROWS:
        (tmp_path / "photos" / f"{row['id']}.png").write_bytes(row["image"])
    expected = read_items(pd.DataFrame(ROWS))
    frame = pd.DataFrame(ROWS).assign(image=[path_type(f"photos/{row['id']}.png") for row in ROWS])
    assert read_items(frame) == expected
    frame = pd.DataFrame(ROWS).assign(image=[path_type(f"{row['id']}.png") for row in ROWS])
    assert read_items(frame, images=tmp_path / "photos") == expected


def test_hugging_face_splits_are_kept():
    parts = {"train": ROWS[:8], "validation": ROWS[8:12], "test": ROWS[12:]}
    splits = datasets.DatasetDict({name: build_hugging_face_dataset(rows) for name, rows in parts.items()})
    assert prepare_dataset(splits).splits == {name: len(rows) for name, rows in parts.items()}
    test_split = datasets.Dataset.from_list(ROWS, split=datasets.Split.TEST)
    assert prepare_dataset(test_split).splits["test"] == len(ROWS)


def test_missing_pandas_values_are_not_captions():
    frame = pd.DataFrame(ROWS).assign(caption=["a caption", None, np.nan, pd.NA] * (len(ROWS) // 4))
    assert prepare_dataset(frame).captions == len(ROWS) // 4


def test_identical_table_reuses_its_dataset_and_a_changed_one_does_not():
    first = prepare_dataset(pa.Table.from_pylist(ROWS))
    assert prepare_dataset(pa.Table.from_pylist(ROWS)).folder == first.folder
    assert prepare_dataset(pa.Table.from_pylist([{**ROWS[0], "caption": "new"}, *ROWS[1:]])).folder != first.folder


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ROWS, "not list. Convert it with pyarrow"),
        (pd.DataFrame(ROWS).assign(image="missing.png"), "images of the table, such as missing.png, are not in"),
        (None, "not NoneType"),
        (pd.DataFrame(ROWS).iloc[:0], "has no rows"),
        (pd.DataFrame(ROWS[:2]).assign(size=[1, "large"]), "column 'size' cannot be stored"),
        (pd.DataFrame(ROWS).rename(columns={"label": "id"}), "two columns named 'id'"),
        (datasets.DatasetDict({"../train": datasets.Dataset.from_list(ROWS)}), "names such as 'train'"),
    ],
    ids=["list", "missing images", "none", "empty", "mixed types", "repeated column", "split name"],
)
def test_invalid_table_is_explained(data, message):
    with pytest.raises(UserError, match=message):
        prepare_dataset(data)
