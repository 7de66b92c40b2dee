"""The readers under the prepare pipeline, which adds the dataset cache and the limit on rejected rows."""

import json

import pytest

from crossray.errors import UserError
from crossray.workspace import Workspace
from crossray_jobs.context import JobContext
from crossray_jobs.pipelines.prepare import count_truncated_captions, load_or_prepare_dataset
from crossray_jobs.settings_loading import load_settings
from helpers.dataset_writers import (
    IMAGE_A,
    IMAGE_B,
    SAMPLES,
    get_column,
    iterate_downloads,
    read_images_and_captions,
    write_files,
)
from helpers.synthetic_data import write_parquet
from helpers.workspace import FakeRaySession


def run_prepare(source, *overrides):
    """Return the dataset that the pipeline prepares from `source`. Each of `overrides` is a `KEY=VALUE` setting."""
    context = JobContext(Workspace.current(), FakeRaySession(), load_settings(None, overrides))
    return load_or_prepare_dataset(context, str(source))


def test_reject_rate_is_limited_and_reports_count_and_escape_every_row(tmp_path):
    lines = ["image,text", "<b>.png,<script>x</script>", "<b>.png,nan", "=cmd.png,x", "truncated.png,x", "<b>.png,a,b"]
    write_files(tmp_path, {"<b>.png": IMAGE_A, "truncated.png": IMAGE_A[:99], "t.csv": "\n".join(lines)})
    with pytest.raises(UserError, match=r"3 of 5 rows .*20%.*rejects\.csv"):
        run_prepare(tmp_path)
    dataset = run_prepare(tmp_path, "max_reject_rate=0.6")
    summary = dataset.summary
    assert (summary.file_count, summary.row_count, summary.kept_count, summary.item_count) == (4, 5, 2, 1)
    assert len(summary.reject_reasons) == 3
    html = dataset.contact_sheet.read_text()
    assert "&lt;script&gt;x" in html and "<img" in html
    assert "<script" not in html and "<b>.png" not in html
    assert '"\'=cmd.png","the file does not exist' in dataset.rejects_file.read_text()


def test_failed_downloads_are_rejected_but_exempt_from_the_reject_rate(tmp_path):
    rows = [{**metadata, "jpg": image} for metadata, image in iterate_downloads(SAMPLES)]
    rows[1:] = [{**row, "jpg": None, "status": "failed_to_download"} for row in rows[1:]]
    summary = run_prepare(write_parquet(tmp_path / "00000.parquet", rows)).summary
    assert (summary.item_count, summary.rejected_count) == (1, 11)


def test_dataset_is_cached_until_an_image_that_a_table_lists_changes(tmp_path):
    record = {"image": "a.png", "text": "a lone surrogate \ud83d"}
    write_files(tmp_path, {"a.png": IMAGE_A, "t.jsonl": json.dumps(record)})
    assert run_prepare(tmp_path).directory == run_prepare(tmp_path).directory
    write_files(tmp_path, {"a.png": IMAGE_B})
    [(image, _)] = read_images_and_captions(run_prepare(tmp_path))
    assert image == IMAGE_B


def test_dataset_is_cached_until_a_sidecar_is_added(tmp_path):
    write_files(tmp_path, {"a.png": IMAGE_A})
    assert run_prepare(tmp_path).directory == run_prepare(tmp_path).directory
    write_files(tmp_path, {"a.txt": "new"})
    assert get_column(run_prepare(tmp_path), "captions") == [["new"]]


def test_same_images_under_another_root_are_cached_separately(tmp_path):
    write_files(tmp_path, {"images/a.png": IMAGE_A, "images/b.png": IMAGE_B})
    assert get_column(run_prepare(tmp_path), "id")[0] == "images/a.png"
    assert get_column(run_prepare(tmp_path / "images"), "id")[0] == "a.png"


def test_captions_over_the_token_limit_are_counted(tmp_path, base_model):
    rows = [{"image": IMAGE_A, "captions": ["red " * 11, "red " * 12, "RED " * 12, "red"]}]
    assert count_truncated_captions(base_model, run_prepare(write_parquet(tmp_path / "a.parquet", rows))) == 2
