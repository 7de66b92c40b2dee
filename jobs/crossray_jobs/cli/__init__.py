"""The `crossray` command line. It parses arguments, calls the Python API and prints the results.

Heavy imports wait until a command runs, so that `--help` is instant.
"""

from crossray_jobs.cli.application import app

__all__ = ["app"]
