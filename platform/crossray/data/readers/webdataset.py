"""The reader for WebDataset tar archives, including img2dataset's. It extracts no file and unpickles no member."""

import posixpath
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from crossray.data.readers.file_types import IMAGE_SUFFIXES, SIDECAR_SUFFIXES, get_suffix, is_hidden, is_image_file
from crossray.data.readers.read_tasks import compute_task_count
from crossray.data.readers.records import SourceFile
from crossray.data.readers.sidecars import create_sidecar_row
from crossray.data.row_validation import RawRow
from crossray.data.settings import DataSettings
from crossray.errors import UserError, raise_if_system_failure
from crossray.preprocessing.image import FILE_TOO_LARGE_REASON, MAX_IMAGE_BYTES

_MIN_ARCHIVES_FOR_ONE_TASK_EACH = 16  # fewer tasks would leave a machine's cores idle

Sample = tuple[str, list[tarfile.TarInfo]]  # a key, and the members that have it


@dataclass(frozen=True)
class TarReadTask:
    """Reads the range number `task_index` of an archive's samples, which are divided into `task_count` equal ranges."""

    source: SourceFile
    task_index: int
    task_count: int
    settings: DataSettings

    def read_rows(self) -> Iterator[RawRow]:
        """Yield a row for each of this task's samples. Raise `UserError` if the archive is damaged or truncated."""
        try:
            # `ignore_zeros` reads past the end-of-archive marker, for archives that were joined with `cat`.
            with self.source.path.open("rb") as file, tarfile.open(fileobj=file, ignore_zeros=True) as archive:
                samples = list(_iterate_samples(archive))
                _require_end_marker(archive)
                start = len(samples) * self.task_index // self.task_count
                stop = len(samples) * (self.task_index + 1) // self.task_count
                for sample_index, sample in enumerate(samples[start:stop], start):
                    yield self._read_sample(archive, sample_index, sample)
        except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
            raise_if_system_failure(error, self.source.path)
            raise UserError(f"{self.source.path} is damaged or not a tar: {str(error).splitlines()[0]}") from None

    def _read_sample(self, archive: tarfile.TarFile, sample_index: int, sample: Sample) -> RawRow:
        """Return the row for `sample`, a key and the members of `archive` that hold one image and its metadata."""
        key, members = sample
        if any(member.size > MAX_IMAGE_BYTES for member in members):
            return RawRow(self.source.name, sample_index, image_path=key, reject_reason=FILE_TOO_LARGE_REASON)
        content_by_suffix: dict[str, bytes] = {}
        for member in members:
            suffix, stream = get_suffix(member.name), archive.extractfile(member)
            content = stream.read() if stream else b""
            if suffix == "txt" and suffix in content_by_suffix:  # several caption files, such as k.en.txt and k.de.txt
                content = content_by_suffix[suffix] + b"\n" + content
            content_by_suffix[suffix] = content
        sidecars = {suffix: content for suffix, content in content_by_suffix.items() if suffix in SIDECAR_SUFFIXES}
        row = create_sidecar_row(self.source, sample_index, key, sidecars, self.settings)
        row.image_bytes = next((data for suffix, data in content_by_suffix.items() if suffix in IMAGE_SUFFIXES), None)
        if row.image_bytes is None:
            row.reject_reason = "the sample has no image"
        return row


def create_tar_tasks(sources: list[SourceFile], settings: DataSettings) -> Iterator[TarReadTask]:
    """Yield one task for each archive in `sources`, or several if there are few archives and it is large."""
    for source in sources:
        is_seekable = source.path.suffix.lower() == ".tar"  # a compressed archive is not
        should_divide = is_seekable and len(sources) < _MIN_ARCHIVES_FOR_ONE_TASK_EACH
        task_count = compute_task_count(source.path.stat().st_size) if should_divide else 1
        yield from (TarReadTask(source, task_index, task_count, settings) for task_index in range(task_count))


def _require_end_marker(archive: tarfile.TarFile) -> None:
    """Raise `tarfile.ReadError` unless a block of zeros follows the last member of `archive`.

    `tarfile` reports no error for an archive that was truncated exactly between two members.
    """
    data_end = max((member.offset_data + member.size for member in archive), default=0)
    archive.fileobj.seek(data_end + -data_end % tarfile.BLOCKSIZE)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("its end-of-archive marker is missing")


def _iterate_samples(archive: tarfile.TarFile) -> Iterator[Sample]:
    """Yield the images and their caption, label and JSON files in `archive`, grouped by path up to the first dot.

    The members of a sample need not be adjacent. A member whose name occurred before belongs to a new sample.
    """
    members_by_key: dict[tuple[str, int], list[tarfile.TarInfo]] = {}
    occurrence_counts: Counter[str] = Counter()
    for member in archive:
        name = posixpath.normpath(member.name)
        is_sample_file = is_image_file(name) or get_suffix(name) in SIDECAR_SUFFIXES
        if is_sample_file and (member.isfile() or member.islnk()) and not any(map(is_hidden, name.split("/"))):
            directory, slash, file_name = name.rpartition("/")
            key = directory + slash + file_name.partition(".")[0]
            members_by_key.setdefault((key, occurrence_counts[name]), []).append(member)
            occurrence_counts[name] += 1
    for (key, _), members in members_by_key.items():
        yield from _separate_dotted_names(key, members)


def _separate_dotted_names(key: str, members: list[tarfile.TarInfo]) -> Iterator[Sample]:
    """Yield the tar `members` as one `(key, members)` sample, or as one per image if their stems contain dots.

    An ordinary directory that was packed with `tar` may have `v1.0.jpg` and `v1.1.jpg`, which share the key `v1`. Such
    an image gets its full name as its key, and the sidecars that have its stem or its name.
    """
    images = [member for member in members if is_image_file(member.name)]
    sidecars_by_stem: dict[str, list[tarfile.TarInfo]] = {}
    for member in members:
        if get_suffix(member.name) in SIDECAR_SUFFIXES:
            sidecars_by_stem.setdefault(member.name.rpartition(".")[0], []).append(member)
    image_stems = [image.name.rpartition(".")[0] for image in images]
    stems_with_sidecars = {posixpath.normpath(stem) for stem in image_stems if stem in sidecars_by_stem}
    if len(images) < 2 and stems_with_sidecars <= {key}:
        yield key, members
        return
    for image, stem in zip(images, image_stems, strict=True):
        sidecars = sidecars_by_stem.get(stem, []) + sidecars_by_stem.get(image.name, [])
        yield posixpath.normpath(image.name), [image, *sidecars]
