"""Detects the format of a user's files, and creates the plan for reading them."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath

from crossray.data.readers import annotations, delimited
from crossray.data.readers.file_listing import list_input_files
from crossray.data.readers.file_types import get_suffix, is_image_file
from crossray.data.readers.image_directory import find_sidecars, get_parent_name, infer_directory_metadata
from crossray.data.readers.parquet import create_parquet_tasks
from crossray.data.readers.read_plan import ReadPlan
from crossray.data.readers.read_tasks import create_row_list_tasks
from crossray.data.readers.records import RecordTable, SourceFile
from crossray.data.readers.webdataset import create_tar_tasks
from crossray.data.row_validation import RawRow
from crossray.data.settings import IMAGES_ONLY_LAYOUT, NO_COLUMN, DataSettings
from crossray.data.splits import infer_split_from_path, parse_split_name
from crossray.errors import UserError

_PARQUET_SUFFIXES = ("parquet", "pq")
_TEXT_TABLE_SUFFIXES = ("csv", "tsv", "tab", "jsonl", "ndjson", "json", "txt", "token")
_TAR_PATTERN = re.compile(r".*\.(tar|tgz|tar\.gz)", re.IGNORECASE)
_METADATA_PATTERN = re.compile(r"(.*/)?metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE)
# The statistics of img2dataset and open_clip, and COCO's annotations for other tasks.
_NON_CAPTION_JSON_PATTERN = re.compile(
    r"(.*/)?(.*_stats|sizes|(instances|person_keypoints|stuff|panoptic|image_info)_.*)\.json"
)
_ADVICE_BY_UNSUPPORTED_SUFFIX = {
    **dict.fromkeys(("xlsx", "xls", "ods", "numbers"), "save it as CSV"),
    **dict.fromkeys(("zip", "7z", "rar"), "unpack it"),
    "arrow": "export it with `Dataset.to_parquet`",
}
_IMAGES_ONLY_ADVICE = f"Pass the file to read, or --set data.layout={IMAGES_ONLY_LAYOUT} to read only the images."


def create_read_plan(source: str, settings: DataSettings) -> ReadPlan:
    """List the files that the path or pattern `source` names, detect their format, and return the plan to read them.

    Tar archives take precedence, then metadata files, parquet files and text tables. Without any of those, each image
    file is one row. No image is decoded here.
    """
    listing = list_input_files(source)
    image_names = [name for name in listing.names if is_image_file(name)]
    other_names = [name for name in listing.names if not is_image_file(name)]
    sidecar_names = find_sidecars(image_names, other_names)
    all_sidecar_names = {name for sidecars in sidecar_names.values() for name in sidecars.values()}
    table_names = [
        name for name in other_names if name not in all_sidecar_names and not _NON_CAPTION_JSON_PATTERN.fullmatch(name)
    ]
    plan = ReadPlan(listing.root, settings, infer_directory_metadata(image_names, settings))
    if settings.layout != IMAGES_ONLY_LAYOUT:
        _add_archives_or_tables(plan, table_names, image_names)

    skipped_image_names: list[str] = []
    if not plan.source_files:
        if not image_names:
            raise UserError(
                f"{source} has no images, and no parquet, tar, CSV or JSON file that lists images."
                f"{_describe_unsupported_file(table_names)}"
            )
        plan.add_images(image_names, sidecar_names)
    elif image_names:
        listed_files = plan.collect_image_files()
        unlisted_names = [name for name in image_names if f"{listing.root}/{name}" not in listed_files]
        if listed_files and any(map(_METADATA_PATTERN.fullmatch, plan.source_files)):
            plan.add_images(unlisted_names, sidecar_names)  # a metadata file need not list its entire directory
        else:
            skipped_image_names = unlisted_names
    read_names = {*plan.source_files, *image_names} - set(skipped_image_names)
    plan.skipped_files = [name for name in listing.names if name not in read_names]
    return plan


def _describe_unsupported_file(names: list[str]) -> str:
    """Return a sentence on how to convert the first of `names` that has a known unsupported format, or ""."""
    for name in names:
        if advice := _ADVICE_BY_UNSUPPORTED_SUFFIX.get(get_suffix(name)):
            return f" {name} has an unsupported format: {advice}."
    return ""


def _add_archives_or_tables(plan: ReadPlan, names: list[str], image_names: list[str]) -> None:
    """Add to `plan` the read tasks for the tar archives among `names`, or else for the tables among them.

    Among tables, metadata files next to `image_names` take precedence, then parquet files, then text tables.
    """
    if tar_names := list(filter(_TAR_PATTERN.fullmatch, names)):
        if len(image_names) > len(tar_names):
            raise UserError(f"{plan.root} has both images and archives, such as {tar_names[0]}. {_IMAGES_ONLY_ADVICE}")
        plan.source_files += tar_names
        plan.tasks += create_tar_tasks([_create_source_file(plan, name) for name in tar_names], plan.settings)
        return

    is_only_file = len(names) == 1 and not image_names
    parquet_names = _select_parquet_files(names, image_names, is_only_file)
    metadata_names = list(filter(_METADATA_PATTERN.fullmatch, names)) if image_names else []
    selected_names = (
        metadata_names or parquet_names or [name for name in names if get_suffix(name) not in _PARQUET_SUFFIXES]
    )
    parquet_name_set = set(parquet_names)
    for name in selected_names:
        if name in parquet_name_set:
            source = _create_source_file(plan, name)
            plan.add_table(source, *create_parquet_tasks(source, plan.settings))
    text_names = [name for name in selected_names if get_suffix(name) in _TEXT_TABLE_SUFFIXES]
    with _append_images_only_advice(bool(image_names)):
        parsed_tables = (_read_text_table(plan, name, is_only_file) for name in text_names)
        tables = [table for table in parsed_tables if table]
    if image_names and not metadata_names:
        _require_one_table_per_split(tables)
    if len(tables) == 1 and tables[0].is_annotation_file:
        # A single file such as COCO's captions_val2017.json is all the data that the user has, not a validation split.
        tables = [replace(tables[0], source=replace(tables[0].source, split=None))]
    for table in tables:
        _add_text_table(plan, table, has_images=bool(image_names))


def _select_parquet_files(names: list[str], image_names: list[str], is_only_file: bool) -> list[str]:
    """Return the `names` to read as parquet tables. `is_only_file` means that the input is a single file."""
    if is_only_file and get_suffix(names[0]) not in (*_TEXT_TABLE_SUFFIXES, *_ADVICE_BY_UNSUPPORTED_SUFFIX):
        return names  # Spark writes parquet files without an extension
    image_directories = {get_parent_name(name) for name in image_names}

    def is_img2dataset_url_table(name: str) -> bool:
        """Return whether `name` is like `00000.parquet`, which lists the URLs of the images in `00000/`."""
        return name.rpartition(".")[0] in image_directories and name[: -len(".parquet")][-1:].isdigit()

    return [name for name in names if get_suffix(name) in _PARQUET_SUFFIXES and not is_img2dataset_url_table(name)]


def _create_source_file(plan: ReadPlan, name: str) -> SourceFile:
    """Return the `SourceFile` for the table or archive `name`, with the split that its path implies."""
    path = PurePosixPath(name)
    file_name = path.name
    if get_suffix(name) in _TEXT_TABLE_SUFFIXES:
        # Only the first and last word count, because people choose names such as blood_test_photos.csv.
        words = re.findall(r"[A-Za-z]+", path.stem)
        file_name = " ".join(words[:1] + words[-1:])
    split = infer_split_from_path([*path.parts[:-1], file_name])
    if split is None and (re.search(r"\d", path.stem) or _METADATA_PATTERN.fullmatch(name)):
        split = parse_split_name(plan.root.name)  # a numbered shard or a metadata file takes the root directory's split
    return SourceFile(plan.root / name, name, None if plan.settings.split_column == NO_COLUMN else split)


def _read_text_table(plan: ReadPlan, name: str, is_only_file: bool) -> RecordTable | None:
    """Parse the text file `name`, or return None if it is a .txt or .json file that does not look like a table.

    A directory may contain a README or unrelated JSON. If `is_only_file`, the file must be a table. The split lists of
    a Flickr token file are added to `plan.source_files`.
    """
    source, suffix, settings = _create_source_file(plan, name), get_suffix(name), plan.settings
    if suffix == "txt" and not is_only_file and not _looks_like_table(source, settings):
        return None
    text = settings.decode_text(source.path.read_bytes(), source.path)
    if suffix in ("jsonl", "ndjson") and not text.lstrip().startswith("["):
        return annotations.read_json_lines(source, text)
    if suffix in ("json", "jsonl", "ndjson"):
        table = annotations.read_json(source, text, settings)
        if table is None and is_only_file:
            raise UserError(f"{source.path} is neither a list of records nor a COCO or Karpathy caption file.")
        return table
    if annotations.is_flickr_token_file(text):
        plan.source_files += [str(file) for file in annotations.find_flickr_split_files(source.path)]
        return annotations.read_flickr_token_file(source, text, settings)
    return delimited.read_delimited(source, text, settings)


def _looks_like_table(source: SourceFile, settings: DataSettings) -> bool:
    """Return whether `source` starts like a Flickr token file, or with at least two recognized column names."""
    with source.path.open("rb") as file:
        prefix = file.read(4096).decode(settings.encoding, errors="replace")
    if annotations.is_flickr_token_file(prefix):
        return True
    return delimited.find_header(prefix.partition("\n")[0], settings).recognized_name_count >= 2


def _require_one_table_per_split(tables: list[RecordTable]) -> None:
    """Raise `UserError` if there are several `tables` and their names do not give each a different split."""
    splits = [table.source.split for table in tables]
    if len(tables) > 1 and (None in splits or len(set(splits)) < len(splits)):
        table_names = ", ".join(table.source.name for table in tables[:10])
        raise UserError(f"Any of {table_names} could describe the images. {_IMAGES_ONLY_ADVICE}")


def _add_text_table(plan: ReadPlan, table: RecordTable, has_images: bool) -> None:
    """Add read tasks for the rows of `table` to `plan`. `has_images` is true if the input has image files."""
    if not table.numbered_records:
        plan.add_table(table.source, None, [])
        return
    with _append_images_only_advice(has_images):
        columns = table.map_columns(plan.settings)
    rows = (_apply_image_location(plan, table.source, row) for row in table.create_rows(columns, plan.settings))
    plan.add_table(table.source, columns, list(create_row_list_tasks(rows)))


def _apply_image_location(plan: ReadPlan, source: SourceFile, row: RawRow) -> RawRow:
    """Set the split and `image_path` of `row` from its image's location under `plan.root`, and return `row`.

    A row without a split takes that of its image's directory. A path that is relative to the table becomes relative to
    the root, so that tables in different directories give different default ids.
    """
    root_prefix = f"{plan.root}/"
    if not row.image_file or not row.image_file.startswith(root_prefix):
        return row
    image_name = row.image_file.removeprefix(root_prefix)
    if not row.split:
        metadata = plan.directory_metadata.get(get_parent_name(image_name))
        row.split = metadata.split if metadata else None
    if image_name == posixpath.join(posixpath.dirname(source.name), row.image_path or ""):
        row.image_path = image_name
    return row


@contextmanager
def _append_images_only_advice(has_images: bool) -> Iterator[None]:
    """If `has_images`, extend a `UserError` raised in the block with advice on how to ignore the tables."""
    try:
        yield
    except UserError as error:
        if not has_images:
            raise
        raise UserError(f"{error} {_IMAGES_ONLY_ADVICE}") from None
