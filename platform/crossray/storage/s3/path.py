"""`S3Path`: the subset of `pathlib.Path` that Crossray uses, for S3 objects and for prefixes as directories."""

from __future__ import annotations

import io
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from crossray.storage.s3.client import call_with_retries, map_concurrently

S3_SCHEME = "s3://"
_READ_AHEAD_BYTES = 4 * 2**20


class ObjectStat(NamedTuple):
    """An object's metadata, with the field names of `os.stat_result` where it has them."""

    st_size: int
    st_mtime: float
    etag: str


@dataclass(frozen=True, order=True)
class S3Path:
    """An object or a prefix in a bucket. Its members behave like those of `pathlib.Path` with the same names."""

    bucket: str
    key: str = ""  # without a leading or trailing slash

    @classmethod
    def from_url(cls, url: str) -> S3Path:
        """Parse `url`, which has the form `s3://bucket/key`."""
        bucket, _, key = url.removeprefix(S3_SCHEME).partition("/")
        return cls(bucket, key.strip("/"))

    def __str__(self) -> str:
        return f"{S3_SCHEME}{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> Any:
        """Append `name`. As with `Path`, an absolute path or a URL replaces this path."""
        if name.startswith(S3_SCHEME):
            return S3Path.from_url(name)
        if name.startswith("/"):
            return Path(posixpath.normpath(name))
        return S3Path(self.bucket, posixpath.normpath(f"/{self.key}/{name}").strip("/"))

    @property
    def name(self) -> str:
        """The last component of the key."""
        return self.key.rpartition("/")[2]

    @property
    def stem(self) -> str:
        """The last component of the key, without its extension."""
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        """The extension of the key, with its dot, or "" if it has none."""
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> S3Path:
        """The path without the last component of its key. The bucket's root is its own parent."""
        return S3Path(self.bucket, self.key.rpartition("/")[0])

    def as_uri(self) -> str:
        """Return this path as `s3://bucket/key`."""
        return str(self)

    def with_name(self, name: str) -> S3Path:
        """Return the path `name` in the same directory as this path."""
        return S3Path(self.bucket, self.parent._prefix + name)

    def resolve(self) -> S3Path:
        """Return this path: S3 has no symbolic links."""
        return self

    def is_symlink(self) -> bool:
        """Return False: S3 has no symbolic links."""
        return False

    def stat(self) -> ObjectStat:
        """Return the object's size, modification time and ETag. Raise `FileNotFoundError` if it does not exist."""
        response = self.send_request("head_object")
        return ObjectStat(response["ContentLength"], response["LastModified"].timestamp(), response["ETag"])

    def is_file(self) -> bool:
        """Return whether an object has exactly this key."""
        try:
            return bool(self.key and self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        """Return whether any object has this prefix."""
        return any(page.get("Contents") for page in self._list_pages(self._prefix, MaxKeys=1))

    def exists(self) -> bool:
        """Return whether this path is an object, or the prefix of at least one object."""
        return self.is_file() or self.is_dir()

    def list_entries(self, name_prefix: str = "") -> dict[str, ObjectStat | None]:
        """Return the direct children whose names start with `name_prefix`. A subdirectory's metadata is None."""
        entries: dict[str, ObjectStat | None] = {}
        for page in self._list_pages(self._prefix + name_prefix, Delimiter="/"):
            entries |= {child["Prefix"][len(self._prefix) : -1]: None for child in page.get("CommonPrefixes", ())}
            entries |= self._parse_objects(page)
        return entries

    def list_files(self) -> dict[str, ObjectStat]:
        """Return the metadata of all objects under this directory, by relative name."""
        pages = self._list_pages(self._prefix)
        return {name: status for page in pages for name, status in self._parse_objects(page).items()}

    def iterdir(self) -> Iterator[S3Path]:
        """Return an iterator over the objects and subdirectories directly in this directory."""
        return (self / name for name in self.list_entries())

    def glob(self, pattern: str) -> Iterator[S3Path]:
        """Yield the paths that match `pattern`. A directory component without a wildcard costs no request."""
        component, _, remainder = pattern.partition("/")
        if component == "**":
            directories = {str(parent) for name in self.list_files() for parent in PurePosixPath(name).parents}
            matches, remainder = [self / directory for directory in sorted(directories)], remainder or "*"
        elif remainder and not set(component) & set("*?["):
            matches = [self / component]
        else:
            matches = [self / name for name in self.list_entries() if fnmatchcase(name, component)]
        for match in matches:
            yield from match.glob(remainder) if remainder else [match]

    def read_bytes(self, start: int = 0, size: int | None = None) -> bytes:
        """Return the object's content, or if `size` is given, at most `size` bytes from the offset `start`."""
        options = {} if size is None else {"Range": f"bytes={start}-{start + size - 1}"}
        try:
            return call_with_retries(
                self, lambda s3: bytes(s3.get_object(Bucket=self.bucket, Key=self.key, **options)["Body"].read())
            )
        except EOFError:
            return b""

    def open(self, mode: str, buffering: int = _READ_AHEAD_BYTES) -> IO[bytes]:
        """Return a seekable stream that reads `buffering` bytes ahead. `mode` must be "rb"."""
        assert mode == "rb", f"mode={mode!r} is not supported; write with `write_atomically` or `write_directory`"
        return io.BufferedReader(_RangeReader(self), max(1, buffering))

    def write_bytes(self, data: bytes) -> None:
        """Create or replace this object with `data`."""
        self.send_request("put_object", Body=data)

    def upload_file(self, file: Path) -> None:
        """Upload the local `file` as this object."""
        call_with_retries(self, lambda s3: s3.upload_file(str(file), self.bucket, self.key))

    def download_file(self, file: Path) -> None:
        """Download this object to the local `file`, and create its parent directories."""
        file.parent.mkdir(parents=True, exist_ok=True)
        call_with_retries(self, lambda s3: s3.download_file(self.bucket, self.key, str(file)))

    def copy_to(self, target: S3Path) -> None:
        """Copy this object to `target` within the server."""
        call_with_retries(self, lambda s3: s3.copy({"Bucket": self.bucket, "Key": self.key}, target.bucket, target.key))

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing: a prefix exists as soon as an object has it."""

    def unlink(self) -> None:
        """Delete this object. A missing object is no error."""
        self.send_request("delete_object")

    def delete_all(self) -> None:
        """Delete all objects under this directory."""
        map_concurrently(lambda name: S3Path(self.bucket, self._prefix + name).unlink(), self.list_files())

    def send_request(self, operation: str, **options: Any) -> Any:
        """Call the boto3 method named `operation` on this object with `options`, and return the response."""
        return call_with_retries(self, lambda s3: getattr(s3, operation)(Bucket=self.bucket, Key=self.key, **options))

    @property
    def _prefix(self) -> str:
        """The prefix of the keys under this directory: the key with a trailing slash, or "" for the bucket's root."""
        return f"{self.key}/" if self.key else ""

    def _list_pages(self, prefix: str, **options: Any) -> Iterator[Any]:
        """Yield the pages of the listing of `prefix`. A page may be empty although more pages follow."""
        while True:
            page = call_with_retries(self, lambda s3: s3.list_objects_v2(Bucket=self.bucket, Prefix=prefix, **options))
            yield page
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _parse_objects(self, page: Any) -> dict[str, ObjectStat]:
        """Return the metadata of the objects in the listing `page`, by name relative to this directory."""
        return {
            entry["Key"][len(self._prefix) :]: ObjectStat(
                entry["Size"], entry["LastModified"].timestamp(), entry["ETag"]
            )
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")  # web consoles create such keys to show an empty directory
        }


class _RangeReader(io.RawIOBase):
    """A seekable stream over an object, which sends one range request for each read."""

    def __init__(self, path: S3Path) -> None:
        """Request the size of the object at `path`, and start at offset 0."""
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def readable(self) -> bool:
        """Return True: the stream supports reading."""
        return True

    def seekable(self) -> bool:
        """Return True: the stream supports random access."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to `offset`, relative to `whence`, and return the new position. No request is sent."""
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` with one range request, and return the number of bytes read, or 0 at the end of the object."""
        size = min(len(buffer), self._size - self._position)
        if size <= 0:
            return 0
        data = self._path.read_bytes(self._position, size)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
