import pytest

from crossray.data.readers import parquet, read_tasks
from crossray.data.readers.format_detection import create_read_plan
from crossray.data.settings import DataSettings
from helpers.dataset_writers import (
    SAMPLES,
    list_images_and_captions,
    read_images_and_captions,
    write_img2dataset_parquet,
    write_img2dataset_tar,
    write_metadata_csv,
)
from helpers.stages import prepare_locally


@pytest.mark.parametrize("write_format", [write_img2dataset_parquet, write_img2dataset_tar, write_metadata_csv])
def test_dividing_a_file_into_tasks_reads_each_row_once(write_format, tmp_path, monkeypatch):
    for module in (read_tasks, parquet):
        monkeypatch.setattr(module, "TARGET_TASK_BYTES", 2000)
    source = write_format(tmp_path, SAMPLES)
    assert len(create_read_plan(str(source), DataSettings()).tasks) > 2
    assert read_images_and_captions(prepare_locally(source)) == list_images_and_captions(SAMPLES)
