"""The file permissions of the data in a local workspace."""

import stat
from pathlib import Path

from crossray_jobs.pipelines.prepare import load_or_prepare_dataset


def test_stored_images_are_readable_by_their_owner_only(harness, base_model):
    root = harness.workspace.root
    root.chmod(0o755)
    harness.promote(harness.register_version(base_model))
    files = [*root.glob("datasets/*/*.*"), *root.glob("indexes/shop/1/*/**/*.*")]
    assert {".pack", ".html", ".arrow"} <= {file.suffix for file in files}
    private_paths = [*filter(Path.is_file, files), *root.glob("datasets/[!.]*"), *root.glob("cache/[!.]*")]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in private_paths} == {0}


def test_setgid_workspace_is_shared_with_its_group(harness):
    harness.workspace.root.chmod(0o2775)
    dataset = load_or_prepare_dataset(harness.create_context(), harness.data)
    assert dataset.directory.stat().st_mode & 0o057 == 0o050
