"""Read tasks: picklable units of work, each of which reads a consecutive range of input rows."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from crossray.data.row_validation import RawRow
from crossray.storage import find_file_signature, hash_bytes

TARGET_TASK_BYTES = 16 * 2**20
_MAX_TASKS_PER_STREAM = 8
_MAX_IMAGES_PER_TASK = 512


class ReadTask(Protocol):
    """A part of the input that one thread or Ray task reads."""

    def read_rows(self) -> Iterator[RawRow]:
        """Yield this task's rows in source order."""


def compute_task_count(byte_count: int) -> int:
    """Return the number of read tasks for `byte_count` bytes of input that can only be read sequentially.

    The count is capped, because each task must scan past the rows of the tasks before it.
    """
    return max(1, min(_MAX_TASKS_PER_STREAM, byte_count // TARGET_TASK_BYTES))


@dataclass(frozen=True)
class RowListReadTask:
    """A task whose rows were parsed during planning, and whose images are separate files."""

    pickled_rows: bytes  # more compact than the objects, and the driver holds the rows of all tasks
    signature_hash: str  # changes when any of the image files changes

    @classmethod
    def from_rows(cls, rows: list[RawRow], image_signatures: list[object]) -> RowListReadTask:
        """Return a task with the pickled `rows` and a hash of `image_signatures`, which detects changed image files.

        A signature is the size in bytes, plus the timestamps of a local file or the ETag of an S3 object.
        """
        return cls(pickle.dumps(rows), hash_bytes(repr(image_signatures).encode()))

    def read_rows(self) -> Iterator[RawRow]:
        """Return an iterator over the unpickled rows. Their image files are read later, during validation."""
        return iter(pickle.loads(self.pickled_rows))


def create_row_list_tasks(rows: Iterable[RawRow]) -> Iterator[RowListReadTask]:
    """Divide `rows` into tasks of about `TARGET_TASK_BYTES` of image files and at most `_MAX_IMAGES_PER_TASK` images.

    Consecutive rows with the same image file stay in one task, so that the image is decoded only once.
    """
    task_rows: list[RawRow] = []
    image_signatures: list[object] = []
    byte_count = 0
    for row in rows:
        starts_new_image = not task_rows or not row.image_file or row.image_file != task_rows[-1].image_file
        if starts_new_image:
            if byte_count >= TARGET_TASK_BYTES or len(image_signatures) >= _MAX_IMAGES_PER_TASK:
                yield RowListReadTask.from_rows(task_rows, image_signatures)
                task_rows, image_signatures, byte_count = [], [], 0
            signature = find_file_signature(row.image_file or "")
            image_signatures.append((row.image_file, *signature) if signature else row.image_file)
            byte_count += signature[0] if signature else 0
        task_rows.append(row)
    if task_rows:
        yield RowListReadTask.from_rows(task_rows, image_signatures)
