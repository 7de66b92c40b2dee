"""Import this module first to disable the telemetry of the libraries that a benchmark imports afterward."""

from crossray.environment import configure_process

configure_process()
