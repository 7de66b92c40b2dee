import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from crossray.data.readers.format_detection import create_read_plan
from crossray.data.settings import DataSettings
from crossray.errors import UserError
from helpers.dataset_writers import (
    FORMAT_WRITERS,
    IMAGE_A,
    IMAGE_B,
    IMAGE_C,
    SAMPLES,
    Sample,
    get_column,
    list_images_and_captions,
    read_images_and_captions,
    write_files,
)
from helpers.stages import prepare_locally


@pytest.fixture(scope="module")
def coco_samples(real_data_directory):
    """Return the COCO subset, without the line breaks that would split a caption in a text file."""
    dataset = prepare_locally(real_data_directory / "coco")
    assert (len(dataset), dataset.summary.caption_count) == (286, 1431)
    image_directory = real_data_directory / "coco/val2017"
    return [
        Sample(name, (image_directory / name).read_bytes(), [" ".join(caption.split()) for caption in captions])
        for name, captions in zip(get_column(dataset, "id"), get_column(dataset, "captions"), strict=True)
    ]


@pytest.mark.parametrize("write_format", FORMAT_WRITERS)
def test_every_format_gives_the_same_items(write_format, tmp_path):
    dataset = prepare_locally(write_format(tmp_path, SAMPLES))
    assert read_images_and_captions(dataset) == list_images_and_captions(SAMPLES)
    assert dataset.summary.rejected_count == 0
    assert set(get_column(dataset, "label")) == {None}


@pytest.mark.parametrize("write_format", FORMAT_WRITERS)
def test_every_format_preserves_coco_images_and_captions(write_format, coco_samples, tmp_path):
    dataset = prepare_locally(write_format(tmp_path, coco_samples))
    assert read_images_and_captions(dataset) == list_images_and_captions(coco_samples)


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"t.csv": "url,caption\nhttps://example.com/a,x"}, "img2dataset"),
        ({"t.jsonl": '{"image": "https://example.com/a.jpg"}'}, "img2dataset"),
        ({"t.csv": "image,path\na,b"}, "any of image, path .* --image-column"),
        ({"t.csv": "bild,wort\na,b", "a.png": IMAGE_A}, "columns are: bild, wort.*--image-column"),
        ({"t.csv": "image,text\na.png,x"}, "a.png, are not in .* --images"),
        ({"t.csv": "image\na.png", "x/a.png": IMAGE_A, "y/a.png": IMAGE_B}, "could be in .*x or .*y"),
        ({"t.csv": "image\na.png", "old.csv": "image\na.png", "a.png": IMAGE_A}, "Any of old.csv, t.csv"),
        ({"t.csv": 'image,text\na.png,"12 inch\na.png,x', "a.png": IMAGE_A}, "Line 2 .* quote"),
        ({"t.csv": "image,text,text\na.png,x,y", "a.png": IMAGE_A}, "two columns"),
        ({"t.json": "{"}, "not valid JSON"),
        ({"t.xlsx": "PK"}, "save it as CSV"),
        ({"t.tar": "junk"}, "damaged"),
    ],
)
def test_error_for_unusable_files_names_the_cause(tmp_path, files, expected_message):
    with pytest.raises(UserError, match=expected_message):
        prepare_locally(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("missing", "does not exist"), ("empty.parquet", "no rows"), ("text.pq", "not a readable")],
)
def test_error_for_missing_empty_or_misnamed_file_names_the_cause(tmp_path, name, expected_message):
    pq.write_table(pa.table({"image": pa.array([], pa.binary())}), tmp_path / "empty.parquet")
    (tmp_path / "text.pq").write_text("image\n")
    with pytest.raises(UserError, match=expected_message):
        prepare_locally(tmp_path / name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(("name", "text"), [("captions.csv", "image,caption\na.png,café"), ("a.txt", "café")])
def test_non_utf8_text_requires_the_encoding_setting(tmp_path, encoding, name, text):
    write_files(tmp_path, {"a.png": IMAGE_A, name: text.encode(encoding)})
    with pytest.raises(UserError, match="--encoding"):
        prepare_locally(tmp_path)
    assert get_column(prepare_locally(tmp_path, encoding=encoding), "captions") == [["café"]]


def test_image_missing_from_metadata_file_is_an_item_without_captions(tmp_path):
    write_files(tmp_path, {"a.png": IMAGE_A, "b.png": IMAGE_B, "metadata.csv": "file_name,text\na.png,one"})
    assert read_images_and_captions(prepare_locally(tmp_path)) == sorted([(IMAGE_A, ["one"]), (IMAGE_B, [])])


def test_image_missing_from_other_table_is_reported_as_skipped(tmp_path):
    write_files(tmp_path, {"a.png": IMAGE_A, "b.png": IMAGE_B, "t.csv": "image\na.png"})
    assert create_read_plan(str(tmp_path), DataSettings()).skipped_files == ["b.png"]


@pytest.mark.parametrize(
    "other_files",
    [
        {"logo.png": IMAGE_C},
        {"train/metadata.csv": "file_name,text\n1.png,x"},
        {"metadata.csv": "file_name,text\ntrain/1.png,x\ntest/1.png,y"},
    ],
)
def test_directory_named_test_is_the_test_split_despite_other_files(tmp_path, other_files):
    dataset = prepare_locally(write_files(tmp_path, {"train/1.png": IMAGE_A, "test/1.png": IMAGE_B, **other_files}))
    assert get_column(dataset.select_split("test"), "id") == ["test/1.png"]
    assert "train/1.png" in get_column(dataset, "id")
