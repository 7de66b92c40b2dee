"""The commands that use a cluster's Jobs API. They need no workspace on this machine."""

import logging
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from crossray.environment import redact_secrets
from crossray.errors import UserError
from crossray_jobs.cli.options import SharedOptions

if TYPE_CHECKING:
    from crossray_cluster.job_client import JobClient
    from crossray_jobs.cli.output import ResultWriter

AddressOption = Annotated[
    str | None, Option(metavar="URL", help="The URL of Ray's dashboard. [default: http://127.0.0.1:8265]")
]

logger = logging.getLogger(__name__)


def submit_command(
    ctx: typer.Context,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Any other command, with its arguments.")],
    address: AddressOption = None,
    detach: Annotated[bool, Option("--detach", help="Return as soon as the job is submitted.")] = False,
    code: Annotated[list[Path] | None, Option(exists=True, help="A module or package to upload with the job.")] = None,
) -> None:
    """Run a command on a cluster as a Ray job, and exit with its code."""
    from crossray_cluster.job_client import JobClient
    from crossray_jobs.cli.error_handling import report_outcome
    from crossray_jobs.cli.job_packaging import package_job

    options: SharedOptions = ctx.obj
    argv = command[1:] if command[:1] == ["crossray"] else command
    if options.as_json and "--json" not in argv:
        argv = [*argv[:1], "--json", *argv[1:]]
    with report_outcome("--json" in argv, options.verbose) as writer:
        client = JobClient(address)
        with tempfile.TemporaryDirectory(prefix="crossray-") as directory:
            job = package_job(ctx.find_root().command, argv, code or [], Path(directory))
            job_id = client.submit_job(argv[0], **job)
        if detach:
            writer.write_result({"job_id": job_id})
            address_argv = ["--address", redact_secrets(address)] if address else []
            writer.suggest_command("follow its log", "jobs", "logs", job_id, "--follow", *address_argv)
        else:
            logger.info(f"Submitted {job_id}")
            _follow_job(client, job_id, writer)


def manage_jobs(
    ctx: typer.Context,
    action: Annotated[Literal["list", "logs", "stop"], Argument(help="The action to take.")] = "list",
    job_id: Annotated[str | None, Argument(help="The job for `logs` and `stop`.")] = None,
    address: AddressOption = None,
    follow: Annotated[
        bool, Option("--follow", help="Show the log until the job ends, and exit with its code.")
    ] = False,
) -> None:
    """List a cluster's jobs, show a job's log, or stop a job."""
    from crossray_cluster.job_client import JobClient
    from crossray_jobs.cli.error_handling import report_outcome

    options: SharedOptions = ctx.obj
    with report_outcome(options.as_json, options.verbose) as writer:
        if (action == "list") == bool(job_id):
            raise UserError("Use `crossray jobs`, `crossray jobs logs JOB_ID` or `crossray jobs stop JOB_ID`.")
        client = JobClient(address)
        if not job_id:
            writer.write_result({"jobs": client.list_jobs()})
        elif action == "stop":
            writer.write_result(client.stop_job(job_id))
        elif follow:
            _follow_job(client, job_id, writer)
        elif options.as_json:
            writer.write_result({"job_id": job_id, "logs": client.get_job_logs(job_id)})
        else:
            writer.stream.write(client.get_job_logs(job_id))


def _follow_job(client: JobClient, job_id: str, writer: ResultWriter) -> None:
    """Copy the job's log to standard error until the job ends, then print its result and exit with its code."""
    from crossray_jobs.cli.error_handling import INTERRUPTED_EXIT_CODE

    try:
        result = client.follow_job(job_id, sys.stderr.write)
    except KeyboardInterrupt:
        logger.info(f"The job continues; `crossray jobs stop {job_id}` stops it.")
        raise typer.Exit(INTERRUPTED_EXIT_CODE) from None
    writer.write_result(result)
    raise typer.Exit(result["exit_code"])
