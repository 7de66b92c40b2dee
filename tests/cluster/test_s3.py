"""Crossray's use of S3, against SeaweedFS and without Ray."""

import os
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from crossray.errors import UserError
from crossray.storage import (
    StorageError,
    acquire_lock,
    acquire_shared_lock,
    download_to_cache,
    find_latest_complete,
    is_complete,
    list_file_sizes,
    release_all_shared_locks,
    release_shared_lock,
    stage_directory,
    try_exclusive_lock,
    write_atomically,
)
from crossray.storage.packs import BlobColumn
from crossray.storage.s3 import leases
from crossray.storage.s3.leases import Lease
from helpers import stages, synthetic_data
from helpers.workspace import ROWS, WorkspaceHarness

pytestmark = pytest.mark.cluster


@pytest.fixture
def data_directory(tmp_path):
    """Six items in each input format."""
    directory, rows = tmp_path / "data", synthetic_data.generate_bar_rows(1)[:6]
    for name in ("images/red", "images/blue", "table/Images", "tars", "parquet"):
        (directory / name).mkdir(parents=True)
    with tarfile.open(directory / "tars" / "000.tar", "w") as tar:
        for index, row in enumerate(rows):
            image_file = directory / "images" / ("red" if index % 2 else "blue") / f"{index} ä.png"
            image_file.write_bytes(row["image"])
            image_file.with_suffix(".txt").write_text(row["captions"][0])
            (directory / "table" / "Images" / f"{index}.png").write_bytes(row["image"])
            for file in (image_file, image_file.with_suffix(".txt")):
                tar.add(file, file.name)
    lines = [f"images\\{index}.PNG;{row['captions'][0]}" for index, row in enumerate(rows)]
    (directory / "table" / "list.csv").write_text("\n".join(["image;caption", *lines, "images/missing.png;missing"]))
    (directory / "images" / ".hidden.png").write_bytes(rows[0]["image"])
    for index in range(2):
        synthetic_data.write_parquet(directory / "parquet" / f"train-{index}.parquet", rows[index::2])
    return directory


@pytest.mark.parametrize(
    "pattern",
    [
        "images",
        "images/",
        "images/*/*.png",
        "**/blue/*.png",
        "table",
        "table/list.csv",
        "tars",
        "parquet/train-{0..1}.parquet",
    ],
)
def test_input_format_reads_the_same_on_s3_and_on_disk(bucket, data_directory, pattern):
    for name in list_file_sizes(data_directory):
        (bucket / name).upload_file(data_directory / name)
    expected = stages.prepare_locally(f"{data_directory}/{pattern}")
    actual = stages.prepare_locally(f"{bucket}/{pattern}")
    assert len(actual) in (3, 6)
    assert actual.summary.fingerprint == expected.summary.fingerprint
    assert actual.summary.reject_reasons == expected.summary.reject_reasons


def test_missing_path_and_invalid_credentials_raise_distinct_errors(bucket, monkeypatch):
    with pytest.raises(UserError, match="does not exist"):
        stages.prepare_locally(f"{bucket}/missing")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"] + "/")  # bypasses the cached client
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "invalid")
    with pytest.raises(StorageError, match=r"S3 rejected"):
        stages.prepare_locally(f"{bucket}/missing")


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([1, 7, 300_000]), min_size=1, max_size=8), st.lists(st.integers(0, 99), max_size=12))
def test_blob_column_reads_any_selection_of_rows(bucket, row_sizes, raw_indices):
    rows = [np.random.default_rng(seed).bytes(size) for seed, size in enumerate(row_sizes)]
    indices = np.array(raw_indices, int) % len(rows)
    assert BlobColumn.write(bucket / "rows.pack", rows).select(indices).read() == [rows[index] for index in indices]


def test_lock_is_mutually_exclusive(bucket):
    counter_file = bucket / "counter"
    counter_file.write_bytes(b"0")

    def increment_counter(_):
        with acquire_lock(counter_file):
            counter_file.write_bytes(b"%d" % (int(counter_file.read_bytes()) + 1))

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(increment_counter, range(6)))
    assert counter_file.read_bytes() == b"6"


@pytest.mark.slow
def test_lease_lasts_while_it_is_renewed_and_an_expired_owner_cannot_write(bucket, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 3)
    lock_file = bucket / "lock"
    first_lease = Lease.try_lock(lock_file)
    time.sleep(5)
    assert Lease.try_lock(lock_file) is None
    first_lease._released.set()  # stops the renewals, as if the process were suspended
    time.sleep(5)
    second_lease = Lease.try_lock(lock_file)
    with pytest.raises(StorageError, match="taken over"):
        write_atomically(bucket / "pointer", b"")
    first_lease.release()
    assert Lease.try_lock(lock_file) is None
    second_lease.release()


def test_staged_directory_is_visible_only_once_complete(bucket):
    with stage_directory(bucket / "001") as staging_directory:
        (staging_directory / "file").write_bytes(b"1")
    with pytest.raises(KeyboardInterrupt), stage_directory(bucket / "002") as staging_directory:
        (staging_directory / "partial").write_bytes(b"2")
        raise KeyboardInterrupt
    assert find_latest_complete(bucket) == bucket / "001"
    with stage_directory(bucket / "002"):
        pass
    assert is_complete(bucket / "002") and not (bucket / "002" / "partial").exists()


def test_shared_lock_blocks_the_exclusive_lock(bucket):
    with try_exclusive_lock(acquire_shared_lock(bucket / "directory")) as is_acquired:
        assert not is_acquired
    release_shared_lock(bucket / "directory")
    with try_exclusive_lock(bucket / "directory") as is_acquired:
        assert is_acquired


def test_download_cache_is_current_and_evicts_only_unlocked_entries(bucket, monkeypatch):
    monkeypatch.setenv("CROSSRAY_COPIES_GIB", str(2500 / 2**30))
    entries = []
    for index in range(4):
        (bucket / "directory" / "file").write_bytes(bytes([index]) * 1000)
        entries.append(download_to_cache(bucket / "directory"))
        assert (entries[-1] / "file").read_bytes()[0] == index
        os.utime(entries[-1], (index, index))
        if index:
            release_shared_lock(entries[-1])
    assert [entry.exists() for entry in entries] == [True, False, False, True]


@pytest.mark.slow
def test_release_commands_work_on_an_s3_workspace(bucket, base_model, fine_tuned_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSRAY_HOME", str(bucket))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    harness = WorkspaceHarness(tmp_path, base_model)
    harness.promote(harness.register_version(base_model))
    second_version = harness.register_version(fine_tuned_model)
    harness.promote(second_version, force=True)
    updated_data = harness.write_rows([{**row, "price": 0} for row in ROWS[1:]])
    assert harness("index", second_version, updated_data, sets=["index.attributes=price"])["embedded"] == 0
    harness("remove", "shop", [ROWS[1]["id"]])
    assert harness("rollback", "shop")["champion"] == 1
    release_all_shared_locks()
    deleted_directories = {entry["folder"] for entry in harness("gc", False)["folders"]}
    assert deleted_directories == {"indexes/shop/1/000001", "indexes/shop/2/000001"}
    assert harness.list_served_ids('{"price": 0}') == {row["id"] for row in ROWS[2:]}
    for _ in range(2):
        harness("embed", "shop", updated_data, f"{bucket}/vectors")
    assert set((bucket / "vectors").list_files()) == {"_crossray", "part-00000.parquet"}
    assert len(pq.read_table((bucket / "vectors" / "part-00000.parquet").open("rb"))) == len(ROWS[2:])
    assert harness("audit", "shop", updated_data, 1, None)["out"].startswith(f"{bucket}/reports/")
