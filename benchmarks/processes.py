"""Runs the commands that the benchmarks measure, and measures their time and memory."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

CROSSRAY_ARGV = [sys.executable, "-m", "crossray_jobs"]
_MEMORY_SAMPLE_INTERVAL_SECONDS = 10


class CommandUsage(NamedTuple):
    """The duration of a command, and the peak memory of its process tree."""

    seconds: float
    peak_gib: float


def measure_process_tree_bytes(root: psutil.Process) -> int:
    """Return the memory of `root` and its descendants.

    Shared pages count once where the system reports the proportional set size, and otherwise once per process.
    """
    total_bytes = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            total_bytes += getattr(memory, "pss", memory.rss)
    return total_bytes


def measure_command(*argv: object, env: dict[str, str] | None = None) -> CommandUsage:
    """Run `argv` with its output on stderr, and return its time and memory. Exit with its status if it fails."""
    start_time, peak_bytes = time.monotonic(), 0
    with subprocess.Popen(list(map(str, argv)), stdout=sys.stderr, env=env) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, measure_process_tree_bytes(psutil.Process(process.pid)))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_MEMORY_SAMPLE_INTERVAL_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    return CommandUsage(time.monotonic() - start_time, peak_bytes / 2**30)


def run_crossray(*arguments: object) -> dict:
    """Run a `crossray` command with `--json`, and return its result."""
    return json.loads(subprocess.check_output([*CROSSRAY_ARGV, *map(str, arguments), "--json"]))
