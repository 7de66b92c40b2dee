"""Installs the baselines that Crossray is compared with, and formats the comparisons."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import torch

from crossray.model.device import choose_precision
from crossray_jobs.pipelines.train.fit import CPU_ALLOCATOR

MODEL = "google/siglip-base-patch16-224"
BASELINE_PRECISION = choose_precision(torch.device("cpu"))  # emulated bf16 would slow a baseline down
# The baselines get the allocator settings of Crossray's training workers, and send no telemetry.
BASELINE_ENVIRONMENT = os.environ | CPU_ALLOCATOR | {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
_SCRIPTS_DIRECTORY = Path(__file__).parent / "baselines"
_ENVIRONMENTS_DIRECTORY = Path(".peers")
_COMMON_PACKAGES = [f"torch=={torch.__version__.partition('+')[0]}", "torchvision", "sentencepiece", "protobuf"]
_PACKAGES = {
    "open_clip": ["open_clip_torch==4.3.0", "sentence-transformers", "pyarrow"],
    "infinity": ["infinity-emb[server,torch,logging]==0.0.78", "pillow", "timm"],
}
_INTERPRETERS = {"infinity": "python3.12"}  # the last Python with wheels of the numpy version that Infinity requires


def install_baseline(name: str) -> Path:
    """Create the virtual environment of the baseline `name` unless it exists, and return its `bin` directory."""
    directory = (_ENVIRONMENTS_DIRECTORY / name).resolve()
    if not directory.exists():
        subprocess.run([_INTERPRETERS.get(name, sys.executable), "-m", "venv", directory], check=True)
        packages = [*_COMMON_PACKAGES, *_PACKAGES[name]]
        subprocess.run([directory / "bin" / "pip", "install", "--quiet", *packages], check=True)
    return directory / "bin"


def build_open_clip_argv(script_name: str) -> list[Path]:
    """Return the command line that runs a script of `baselines/` in open_clip's environment, installing it first."""
    return [install_baseline("open_clip") / "python", _SCRIPTS_DIRECTORY / script_name]


def format_median_and_range(values: list[float], digits: int = 1) -> str:
    """Format `values` as "median (min to max)", or as the one value if there is only one."""
    value_range = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):.{digits}f}{value_range}"


def format_ratios(values: list[float], baseline_values: list[float]) -> str:
    """Format the median and range of the ratios of each of `values` to each of `baseline_values`."""
    return format_median_and_range([value / baseline for value in values for baseline in baseline_values], 2)
