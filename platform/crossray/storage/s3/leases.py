"""Locks on S3. A lease is an object that is created only if it is absent, and is valid while its owner rewrites it.

A lease's age is measured with the server's clock alone, so the clocks of the machines need not agree.
"""

from __future__ import annotations

import threading
import time
import uuid
from contextlib import suppress
from email.utils import parsedate_to_datetime

from crossray.errors import UserError
from crossray.logs import log_suppressed
from crossray.storage.s3.client import PreconditionFailedError, StorageError, disable_retries
from crossray.storage.s3.path import S3Path

LEASE_SECONDS = 60  # after its last renewal, until a lease expires
_RENEWALS_PER_LEASE = 6
_TRUSTED_FRACTION = 0.75  # of LEASE_SECONDS, during which the owner writes without verifying the lease

_exclusive_leases: set[Lease] = set()
_checked_buckets: set[str] = set()


class Lease:
    """A lease that this process owns. A background thread renews it until `release` is called.

    The constructor writes `file` with the PutObject parameters in `condition`. Only an `exclusive` lease can be taken
    over by another process.
    """

    def __init__(self, file: S3Path, exclusive: bool, **condition: str) -> None:
        """Write the lock object `file` with the PutObject `condition`, and start a thread that renews it."""
        self._file, self._is_exclusive, self._owner_id = file, exclusive, uuid.uuid4().hex.encode()
        self._released, self._write_lock = threading.Event(), threading.Lock()
        self._write_object(**condition)
        if exclusive:
            _exclusive_leases.add(self)
        threading.Thread(target=self._renew_until_released, daemon=True).start()

    @classmethod
    def try_lock(cls, file: S3Path) -> Lease | None:
        """Return the exclusive lease on `file`, or None if another owner's lease on it has not expired.

        A lease is an S3 object that acts as a lock, and expires unless its owner rewrites it.
        """
        _require_conditional_writes(file)
        with suppress(PreconditionFailedError, FileNotFoundError):
            return cls(file, exclusive=True, IfNoneMatch="*")
        with suppress(PreconditionFailedError, FileNotFoundError):
            age_seconds, etag = _read_age_and_etag(file)
            return cls(file, exclusive=True, IfMatch=etag) if age_seconds > LEASE_SECONDS else None
        return None

    def release(self) -> None:
        """Stop the renewals, and delete the lease unless another process has taken it over.

        A lease is an S3 object that acts as a lock, and expires unless its owner rewrites it.
        """
        self._released.set()
        _exclusive_leases.discard(self)
        description = f"Cannot release a lock on S3, which expires in {LEASE_SECONDS} seconds"
        with (
            self._write_lock,
            disable_retries(),
            log_suppressed(description, StorageError),
            suppress(FileNotFoundError),
        ):
            if self._file.read_bytes().startswith(self._owner_id):
                self._file.unlink()

    def verify(self) -> None:
        """Raise `StorageError` if another process has taken over the lease.

        After an outage or a pause, the lease is renewed here, which succeeds if nobody took it meanwhile. A lease is an
        S3 object that acts as a lock, and expires unless its owner rewrites it.
        """
        with self._write_lock:
            if time.time() - self._renewal_time > _TRUSTED_FRACTION * LEASE_SECONDS:
                try:
                    self._write_object(IfMatch=self._etag)
                except (PreconditionFailedError, FileNotFoundError):
                    raise StorageError(f"Another command has taken over the lock {self._file}.") from None

    def _write_object(self, **condition: str) -> None:
        """Write the lock object with the PutObject `condition`, and store its new ETag and renewal time.

        Its content is the owner's id and a nonce. The nonce changes the ETag, so a takeover with an older ETag fails.
        """
        start_time = time.time()
        try:
            response = self._file.send_request("put_object", Body=self._owner_id + uuid.uuid4().bytes, **condition)
        except PreconditionFailedError:  # boto3 may have retried a write that did arrive
            response = self._file.send_request("get_object")
            if not response["Body"].read().startswith(self._owner_id):
                raise
        self._etag, self._renewal_time = response["ETag"], start_time

    def _renew_until_released(self) -> None:
        """Rewrite the lock object periodically until `release` is called, so that it does not expire."""
        description = "Cannot renew a lock on S3"
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with self._write_lock, disable_retries(), log_suppressed(description, StorageError, FileNotFoundError):
                if not self._released.is_set():
                    condition = {"IfMatch": self._etag} if self._is_exclusive else {}
                    self._write_object(**condition)


def verify_locks() -> None:
    """Raise `StorageError` if this process has lost one of its exclusive locks. Call it before publishing anything."""
    for lease in list(_exclusive_leases):
        lease.verify()


def is_lease_active(file: S3Path) -> bool:
    """Return whether the lock object `file` exists and was renewed within the last `LEASE_SECONDS`."""
    try:
        age_seconds, _ = _read_age_and_etag(file)
    except FileNotFoundError:
        return False
    return age_seconds <= LEASE_SECONDS


def _read_age_and_etag(file: S3Path) -> tuple[float, str]:
    """Return the seconds since `file` was written, by the server's clock, and its ETag."""
    response = file.send_request("head_object")
    server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
    return (server_time - response["LastModified"]).total_seconds(), response["ETag"]


def _require_conditional_writes(file: S3Path) -> None:
    """Raise `UserError` if the bucket of `file` ignores conditions on writes. Each bucket is tested once."""
    if file.bucket in _checked_buckets:
        return
    probe = file.with_name(f".{uuid.uuid4().hex}.probe")
    probe.write_bytes(b"")
    try:
        for header, condition in {"If-None-Match": {"IfNoneMatch": "*"}, "If-Match": {"IfMatch": '"0"'}}.items():
            with suppress(PreconditionFailedError):
                probe.send_request("put_object", Body=b"", **condition)
                raise UserError(
                    f"The store of s3://{file.bucket} ignores {header} on writes, so two commands could take the "
                    "same lock. Set CROSSRAY_HOME to a store with conditional writes, or to a shared directory."
                )
    finally:
        probe.unlink()
    _checked_buckets.add(file.bucket)
