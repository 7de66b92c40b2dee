"""The two kinds of error: those that the user must fix, and failures of the system."""

import errno

# These describe a path or a file's content, so a retry would give the same result.
_PERMANENT_ERRNOS = (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)


class CrossrayError(Exception):
    """An error with a complete message. A command prints it without a traceback, and exits with `exit_code`."""

    exit_code = 1


class UserError(CrossrayError):
    """A mistake in the input or settings."""

    exit_code = 2


class SystemFailure(CrossrayError):
    """A failure of a machine or service. It says nothing about the input, so it is never cached or recorded."""


class JobError(SystemFailure):
    """A worker or a service failed, and retries did not help."""


class WorkerLostError(JobError):
    """A worker process or its node has died. A retry may succeed."""


class ServiceUnavailableError(SystemFailure):
    """A component of the service is temporarily unavailable. Clients see the message, so it must name no path."""


class ItemNotFoundError(UserError):
    """The index has no item with the requested id."""


class GoldenVectorError(UserError):
    """A tower does not reproduce the golden vectors that were saved with it. `cosine` is the measured similarity."""

    def __init__(self, message: str, cosine: float = 0.0) -> None:  # unpickling passes only the message
        super().__init__(message)
        self.cosine = cosine


class PromotionRejectedError(UserError):
    """A promotion was rejected because it would make the service worse. `report` has the gate's metrics."""

    exit_code = 3

    def __init__(self, message: str, report: dict[str, object]) -> None:
        super().__init__(message)
        self.report = report


def raise_if_system_failure(error: BaseException, subject: object) -> None:
    """Raise `SystemFailure` if `error`, from reading `subject`, is a permission, I/O or out-of-memory failure.

    For any other `error`, such as a missing or corrupt file, do nothing.
    """
    if isinstance(error, SystemFailure):
        raise error
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "Cannot allocate memory" in str(error):
        raise SystemFailure(f"There is not enough memory to read {subject}.") from error
    if isinstance(error, OSError) and error.errno not in _PERMANENT_ERRNOS:
        raise SystemFailure(f"Cannot read {subject}: {error.strerror}.") from error


def describe_full_disk(error: BaseException) -> str | None:
    """Return a message for the user if `error` reports a full disk, and None otherwise.

    It matches the error's text, because Lance, safetensors and SQLite each raise a different error type.
    """
    if "No space left on device" in str(error) or "disk is full" in str(error):
        return "The disk is full. Free some space, for example with `crossray gc`, and run the same command to resume."
    return None
