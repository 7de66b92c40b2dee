"""The read plan: the tasks that read a dataset's input, and the file signatures that identify that input."""

from dataclasses import dataclass, field
from itertools import islice

from crossray.data.readers.column_mapping import ColumnMapping
from crossray.data.readers.image_directory import DirectoryMetadata, SidecarNames, create_directory_tasks
from crossray.data.readers.read_tasks import TARGET_TASK_BYTES, ReadTask, RowListReadTask
from crossray.data.readers.records import SourceFile
from crossray.data.settings import DataSettings
from crossray.errors import UserError
from crossray.storage import StoragePath, find_file_signature, hash_json


@dataclass
class ReadPlan:
    """Everything needed to read one dataset's input. File names are relative to `root`."""

    root: StoragePath
    settings: DataSettings
    directory_metadata: dict[str, DirectoryMetadata]  # of each directory that contains images
    tasks: list[ReadTask] = field(default_factory=list)
    source_files: list[str] = field(default_factory=list)  # the tables, archives and sidecars, but no image files
    skipped_files: list[str] = field(default_factory=list)  # files that matched the source but will not be read
    _image_file_lists: list[RowListReadTask] = field(default_factory=list)  # the rows whose images are separate files
    _table_by_has_captions: dict[bool, StoragePath] = field(default_factory=dict)

    @property
    def cache_key(self) -> str:
        """A hash that changes with any file that will be read, and with any setting that affects the dataset."""
        image_signature_hashes = [rows.signature_hash for rows in self._image_file_lists]
        # The root is included because default ids are paths relative to it.
        return hash_json(
            str(self.root), self._list_source_signatures(), image_signature_hashes, self.settings.serialize()
        )

    @property
    def estimated_bytes(self) -> int:
        """The approximate total size of the files that will be read."""
        source_bytes = sum(size for _, size, _ in self._list_source_signatures())
        return source_bytes + len(self._image_file_lists) * TARGET_TASK_BYTES

    @property
    def probe_files(self) -> list[str]:
        """The paths of at most one source file and one image file, to test whether a node can read the input."""
        image_files = (row.image_file for rows in self._image_file_lists for row in rows.read_rows())
        existing_image_files = (file for file in image_files if file and find_file_signature(file))
        return [*(str(self.root / name) for name in self.source_files[:1]), *islice(existing_image_files, 1)]

    def add_table(self, source: SourceFile, columns: ColumnMapping | None, tasks: list[ReadTask]) -> None:
        """Add the `tasks` that read the table `source`. `columns` is None for a table without rows.

        Raise `UserError` if some tables have a caption column and others do not, which suggests a misnamed column.
        """
        self.source_files.append(source.name)
        self.tasks += tasks
        self._image_file_lists += [task for task in tasks if isinstance(task, RowListReadTask)]
        if columns and (columns.captions or source.split != "test"):  # a competition's test split has no captions
            self._table_by_has_captions[bool(columns.captions)] = source.path
        if len(self._table_by_has_captions) > 1:
            raise UserError(
                f"{self._table_by_has_captions[True]} has a caption column, but {self._table_by_has_captions[False]} "
                "has none with a recognized name. Rename its caption column."
            )

    def add_images(self, image_names: list[str], sidecar_names: SidecarNames) -> None:
        """Add tasks that read each of `image_names` as one row, together with its sidecars.

        A sidecar is a caption, label or JSON file that has the same name as an image.
        """
        for task in create_directory_tasks(
            self.root, image_names, sidecar_names, self.directory_metadata, self.settings
        ):
            self.tasks.append(task)
            self._image_file_lists.append(task.image_rows)
        self.source_files += sorted({name for image in image_names for name in sidecar_names.get(image, {}).values()})

    def collect_image_files(self) -> set[str | None]:
        """Return the image file paths of all rows added so far. The set includes None if a row has no image file."""
        return {row.image_file for rows in self._image_file_lists for row in rows.read_rows()}

    def _list_source_signatures(self) -> list[tuple[str, int, int | str]]:
        """Return each source file's path, size, and timestamps or ETag. The last two are 0 if the file is missing."""
        signatures: list[tuple[str, int, int | str]] = []
        for name in self.source_files:
            file = str(self.root / name)
            size, change_marker = find_file_signature(file) or (0, 0)
            signatures.append((file, size, change_marker))
        return signatures
