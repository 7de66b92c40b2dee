"""The reader for a directory of images, with optional sidecar files and subdirectories for splits and classes.

All file and directory names in this module are relative to the root of the data, and the root itself is "".
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from crossray.data.readers.file_types import SIDECAR_SUFFIXES, get_suffix
from crossray.data.readers.read_tasks import RowListReadTask, create_row_list_tasks
from crossray.data.readers.records import SourceFile
from crossray.data.readers.sidecars import create_sidecar_row
from crossray.data.row_validation import RawRow
from crossray.data.settings import NO_COLUMN, DataSettings
from crossray.data.splits import infer_split_from_path
from crossray.storage import StoragePath, fold_name

SidecarNames = dict[str, dict[str, str]]  # image name -> sidecar suffix -> sidecar name


class DirectoryMetadata(NamedTuple):
    """The split and label that a directory's path implies for the images in it."""

    split: str | None
    label: str | None


@dataclass(frozen=True)
class DirectoryReadTask:
    """Reads the sidecars of the images that `image_rows` lists."""

    root: StoragePath
    image_rows: RowListReadTask
    sidecar_names: SidecarNames
    settings: DataSettings

    def read_rows(self) -> Iterator[RawRow]:
        """Yield a row for each image. A sidecar's split or label overrides that of the image's directory.

        A sidecar is a caption, label or JSON file that has the same name as an image.
        """
        for image_row in self.image_rows.read_rows():
            image_name = image_row.source_name
            sidecars = {
                suffix: (self.root / name).read_bytes()
                for suffix, name in self.sidecar_names.get(image_name, {}).items()
            }
            source = SourceFile(self.root, image_name, image_row.split)
            row = create_sidecar_row(source, 0, image_name, sidecars, self.settings)
            # A row without `image_path` comes from img2dataset, whose directories are shards and not classes.
            label = image_row.label if row.label is None and row.image_path else row.label
            yield replace(row, image_file=image_row.image_file, label=label)


def get_parent_name(name: str) -> str:
    """Return the name of the directory that contains the file `name`."""
    return name.rpartition("/")[0]


def find_sidecars(image_names: list[str], other_names: list[str]) -> SidecarNames:
    """Return each image's sidecars (same-named files, such as `a.txt` for `a.jpg`) in `other_names`, by suffix.

    Names match in any letter case, but an exact match takes precedence.
    """
    sidecars_by_stem: SidecarNames = {}
    for name in other_names:
        if (suffix := get_suffix(name)) in SIDECAR_SUFFIXES:
            sidecars_by_stem.setdefault(name.rpartition(".")[0], {})[suffix] = name
    sidecars_by_folded_stem = {fold_name(stem): sidecars for stem, sidecars in sidecars_by_stem.items()}
    sidecar_names: SidecarNames = {}
    for image_name in image_names:
        for stem in (image_name.rpartition(".")[0], image_name):
            if sidecars := sidecars_by_stem.get(stem) or sidecars_by_folded_stem.get(fold_name(stem)):
                sidecar_names[image_name] = sidecar_names.get(image_name, {}) | sidecars
    return sidecar_names


def create_directory_tasks(
    root: StoragePath,
    image_names: list[str],
    sidecar_names: SidecarNames,
    directory_metadata: Mapping[str, DirectoryMetadata],
    settings: DataSettings,
) -> Iterator[DirectoryReadTask]:
    """Yield tasks that together read `image_names` under `root`, and their caption, label and JSON sidecar files."""

    def create_image_row(name: str) -> RawRow:
        """Return the row for the image file `name`, with the split and label that its directory implies."""
        split, label = directory_metadata[get_parent_name(name)]
        return RawRow(name, 0, image_file=f"{root}/{name}", split=split, label=label)

    for image_rows in create_row_list_tasks(map(create_image_row, image_names)):
        names = (row.source_name for row in image_rows.read_rows())
        task_sidecar_names = {name: sidecar_names[name] for name in names if name in sidecar_names}
        yield DirectoryReadTask(root, image_rows, task_sidecar_names, settings)


def infer_directory_metadata(image_names: list[str], settings: DataSettings) -> dict[str, DirectoryMetadata]:
    """Return the split and label of each directory that contains one of `image_names`.

    The top-level directories are splits only if there are several and all have split names, because `train` may also be
    a class. The path below the split is the label, unless it is the same for all directories.
    """
    directories = {get_parent_name(name) for name in image_names}
    paths = _strip_common_ancestors({directory: directory for directory in directories if directory})
    top_level_names = {path.partition("/")[0] for path in paths.values()}
    split_by_top_level_name = {name: infer_split_from_path([name]) for name in top_level_names}
    splits: dict[str, str | None] = {}
    if all(split_by_top_level_name.values()) and len(set(split_by_top_level_name.values())) > 1:
        splits = {directory: split_by_top_level_name[path.partition("/")[0]] for directory, path in paths.items()}
        paths_below_splits: dict[str, str] = {}
        for name in top_level_names:
            split_paths = {directory: path for directory, path in paths.items() if path.startswith(f"{name}/")}
            paths_below_splits |= _strip_common_ancestors(split_paths)
        paths = paths_below_splits
    labels = paths if len(set(paths.values())) > 1 and settings.label_column != NO_COLUMN else {}
    if settings.split_column == NO_COLUMN:
        splits = {}
    return {directory: DirectoryMetadata(splits.get(directory), labels.get(directory)) for directory in directories}


def _strip_common_ancestors(paths: dict[str, str]) -> dict[str, str]:
    """Remove the leading components that all values of `paths` share, always keeping each path's last component."""
    common_component_count = len(os.path.commonprefix([path.split("/")[:-1] for path in paths.values()]))
    return {directory: path.split("/", common_component_count)[-1] for directory, path in paths.items()}
