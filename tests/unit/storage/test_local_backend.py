"""The storage functions on a local disk. tests/cluster/test_s3.py covers the S3 backend."""

import os
from collections import Counter

import pytest

from crossray.errors import UserError
from crossray.storage import (
    FileWatcher,
    find_common_directory,
    find_file_signature,
    find_ignoring_case,
    find_latest_complete,
    measure_freed_bytes,
    parse_path,
    read_change_token,
    read_file_prefix,
    read_file_signature,
    read_manifest,
    stage_directory,
    walk_files,
    write_atomically,
    write_manifest,
)


def test_interrupted_staging_leaves_no_directory(tmp_path):
    with stage_directory(tmp_path / "001") as staging_directory:
        (staging_directory / "file").write_bytes(b"1")
    with pytest.raises(KeyboardInterrupt), stage_directory(tmp_path / "002") as staging_directory:
        (staging_directory / "file").write_bytes(b"2")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [tmp_path / "001"] == [find_latest_complete(tmp_path)]


def test_manifest_with_another_format_version_is_rejected(tmp_path):
    write_manifest(tmp_path / "manifest.json", 2, {"key": 1})
    assert read_manifest(tmp_path / "manifest.json", 2) == {"key": 1}
    with pytest.raises(UserError, match="has format 2"):
        read_manifest(tmp_path / "manifest.json", 1)


def test_only_a_regular_file_has_a_signature_or_a_prefix(tmp_path):
    file, pipe = tmp_path / "file", tmp_path / "pipe"
    file.write_bytes(b"content")
    os.mkfifo(pipe)
    assert find_file_signature(str(file)) == read_file_signature(file)
    assert read_file_prefix(str(file), 3) == b"con"
    for path in (pipe, tmp_path, tmp_path / "absent"):
        assert find_file_signature(str(path)) is None
        with pytest.raises(FileNotFoundError):
            read_file_prefix(str(path), 3)


def test_change_token_differs_after_a_write_with_the_same_size_and_mtime(tmp_path):
    file, tokens = tmp_path / "file", set()
    for content in (b"a", b"b"):
        write_atomically(file, content)
        os.utime(file, (0, 0))
        tokens.add(read_change_token(file))
    assert len(tokens) == 2


def test_hard_linked_file_is_freed_with_its_last_link(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    (first / "file").write_bytes(b"content")
    (second / "file").hardlink_to(first / "file")
    deleted_link_counts = Counter()
    assert [measure_freed_bytes(directory, deleted_link_counts) for directory in (first, second)] == [0, 7]


def test_walk_files_applies_its_filters_and_stops_at_a_link_cycle(tmp_path):
    for name in ("images/a.png", "images/b.txt", "skipped/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "images" / "cycle").symlink_to(tmp_path)
    names = walk_files(tmp_path, lambda name: name != "skipped", lambda name: name.endswith(".png"))
    assert list(names) == [f"{tmp_path}/images/a.png"]


def test_find_ignoring_case_corrects_every_component(tmp_path):
    (tmp_path / "Images").mkdir()
    (tmp_path / "Images" / "caf\N{LATIN SMALL LETTER E WITH ACUTE}.png").touch()
    assert find_file_signature(find_ignoring_case(f"{tmp_path}/images/CAFE\N{COMBINING ACUTE ACCENT}.PNG"))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["/data/a/b", "/data/ab"], "/data"),
        (["s3://bucket/a/b", "s3://bucket/a/c"], "s3://bucket/a"),
        (["s3://bucket", "s3://bucket/a"], "s3://bucket"),
        (["s3://bucket/a", "s3://other/a"], None),
        (["/data", "s3://bucket/a"], None),
    ],
)
def test_common_directory_needs_one_store(names, expected):
    assert find_common_directory([parse_path(name) for name in names]) == (expected and parse_path(expected))


def test_file_watcher_returns_none_while_the_file_is_unreadable(tmp_path):
    file = tmp_path / "file"
    file.write_text("first")
    watcher = FileWatcher(file, lambda _: file.read_text(), "Cannot read the watched file")
    assert watcher.get_content(max_age_seconds=30) == "first"
    file.unlink()
    assert watcher.get_content(max_age_seconds=30) is None
    file.write_text("second")
    assert watcher.get_content(max_age_seconds=30) == "second"
