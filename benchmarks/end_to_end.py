"""Measures the time and peak memory of `crossray run` or `crossray demo`, from an empty workspace to a ready service.

    python benchmarks/end_to_end.py run DATA --name rsicd

If CROSSRAY_HOME is set, it uses and keeps that workspace.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time

import psutil

from processes import CROSSRAY_ARGV, measure_process_tree_bytes


def measure_run(arguments: list[str], workspace_directory: str) -> dict[str, object]:
    """Run `crossray` with `arguments` until it serves. Return its time, its memory and the latest version's status."""
    environment = {**os.environ, "CROSSRAY_HOME": workspace_directory}
    start_time, peak_bytes, output_lines = time.monotonic(), 0, []
    argv = [*CROSSRAY_ARGV, *arguments, "--json"]
    with subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        # The command prints its one line of JSON when the service is ready.
        reader = threading.Thread(target=lambda: output_lines.append(process.stdout.readline()))
        reader.start()
        try:
            while reader.is_alive():
                peak_bytes = max(peak_bytes, measure_process_tree_bytes(psutil.Process(process.pid)))
                reader.join(5)
            minutes = (time.monotonic() - start_time) / 60
        finally:
            process.terminate()
    if process.returncode:
        sys.exit(process.returncode)
    status_argv = [*CROSSRAY_ARGV, "status", json.loads(output_lines[0])["name"], "--json"]
    version = json.loads(subprocess.check_output(status_argv, env=environment))["versions"][-1]
    return {"minutes_to_serving": round(minutes, 1), "peak_gib": round(peak_bytes / 2**30, 2), **version}


def main() -> None:
    if sys.argv[1:] in ([], ["--help"], ["-h"]):
        print(__doc__)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        result = measure_run(sys.argv[1:], os.environ.get("CROSSRAY_HOME") or temporary_directory)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
