"""Turns a command's errors into messages and exit codes, and reserves standard output for its result."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import typer

from crossray.environment import redact_secrets
from crossray.errors import CrossrayError, PromotionRejectedError, describe_full_disk
from crossray_jobs.cli.output import ResultWriter
from crossray_jobs.console import show_progress

INTERRUPTED_EXIT_CODE = 130

logger = logging.getLogger(__name__)


@contextmanager
def report_outcome(as_json: bool, verbose: bool) -> Iterator[ResultWriter]:
    """Yield the writer for a command's result. If the block fails, print the error and exit with its code.

    Whatever libraries print during the block goes to standard error.
    """
    writer = ResultWriter(sys.stdout, as_json)
    with show_progress(verbose):
        try:
            with redirect_stdout(sys.stderr):
                yield writer
        except typer.Exit:
            raise
        except Exception as error:
            message = _describe_error(error)
            report = error.report if isinstance(error, PromotionRejectedError) else {}
            if as_json:
                writer.write_result({"error": {"message": redact_secrets(message or repr(error))}, **report})
            elif report:
                writer.write_result(report)
            if not message:
                raise
            logger.debug("The command failed", exc_info=error)
            logger.error(f"Error: {redact_secrets(message)}")
            raise typer.Exit(error.exit_code if isinstance(error, CrossrayError) else 1) from None
        except KeyboardInterrupt:
            logger.info("Stopped. The same command continues from here.")
            raise typer.Exit(INTERRUPTED_EXIT_CODE) from None


def _describe_error(error: Exception) -> str | None:
    """Return the message for an expected kind of `error`, or None for a bug, which is shown with its traceback."""
    if message := describe_full_disk(error):
        return message
    if isinstance(error, MemoryError):
        return "This machine ran out of memory. Free some; the same command then continues."
    if isinstance(error, CrossrayError | OSError):
        return str(getattr(error, "cause", error))  # Ray adds a worker's traceback to the message of its error
    if type(error).__module__.startswith(("mlflow", "sqlalchemy", "sqlite3")):
        return f"MLflow failed (see MLFLOW_TRACKING_URI): {error}"
    if type(error).__module__.startswith(("boto3", "botocore")):  # MLflow uses its own S3 client for artifacts
        return f"S3 failed (see AWS_ENDPOINT_URL): {error}"
    return None
