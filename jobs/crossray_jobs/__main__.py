"""Runs the command line as `python -m crossray_jobs`, which is how a submitted job starts."""

from crossray_jobs.cli import app

app(prog_name="crossray")
