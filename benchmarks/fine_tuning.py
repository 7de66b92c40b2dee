"""Compares the image-text pairs per second of Crossray and open_clip when every layer of SigLIP B/16 is trained.

    python benchmarks/fine_tuning.py RSICD_DIRECTORY [--batch 32] [--steps 4]

open_clip trains on one caption per image, and runs before and after Crossray. The captions are numbered so that all are
distinct. The rates exclude the first step.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import benchmark_environment  # noqa: F401
from baseline_runner import (
    BASELINE_ENVIRONMENT,
    BASELINE_PRECISION,
    MODEL,
    build_open_clip_argv,
    format_median_and_range,
    format_ratios,
)
from crossray.registry.client import get_mlflow_client
from crossray.registry.versions import get_version
from crossray.workspace import Workspace
from processes import CROSSRAY_ARGV, measure_command
from rsicd import write_sample


def measure_open_clip(data: Path, batch_size: int) -> tuple[float, float]:
    """Train open_clip for one epoch on `data`, and return its pairs per second and its peak GiB."""
    argv = [*build_open_clip_argv("open_clip_training.py"), data, BASELINE_PRECISION]
    usage = measure_command(*argv, f"--batch={batch_size}", "--unlocked=0", "--rate=2e-5", env=BASELINE_ENVIRONMENT)
    return batch_size / median(np.load(data.with_name("open_clip.npz"))["seconds"][1:]), usage.peak_gib


def measure_crossray(data: Path, batch_size: int, caption_count: int) -> tuple[float, float]:
    """Train for one epoch with `caption_count` captions per image, and return the pairs per second and the peak GiB."""
    settings = ["trained_blocks=all", f"batch_size={batch_size}", f"captions_per_picture={caption_count}", "epochs=1"]
    name, flags = f"with-{caption_count}", [f"--set={setting}" for setting in settings]
    usage = measure_command(*CROSSRAY_ARGV, "train", data, "--name", name, "--base", MODEL, *flags)
    workspace = Workspace.current()
    history = get_mlflow_client(workspace).get_metric_history(get_version(workspace, name, 1).run_id, "seconds")
    return batch_size * caption_count / median(metric.value for metric in history if metric.step > 1), usage.peak_gib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rsicd", type=Path)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CROSSRAY_HOME"], data = directory, Path(directory, "sample.parquet")
        rows = write_sample(options.rsicd, data, {"train": options.batch * options.steps, "validation": 4, "test": 2})
        for row_index, row in enumerate(rows):
            row["captions"] = [f"{5 * row_index + index} {text}" for index, text in enumerate(row["captions"])]
        pq.write_table(pa.Table.from_pylist(rows), data)
        rate_before, _ = measure_open_clip(data, options.batch)
        results = {
            "one caption": measure_crossray(data, options.batch, 1),
            "five captions": measure_crossray(data, options.batch, 5),
        }
        rate_after, baseline_peak_gib = measure_open_clip(data, options.batch)
    baseline_rates = [rate_before, rate_after]
    print("| | Pairs per second | Ratio | Peak GiB |\n|---|---|---|---|")
    print(f"| open_clip | {format_median_and_range(baseline_rates, 2)} | | {baseline_peak_gib:.1f} |")
    for name, (rate, peak_gib) in results.items():
        print(f"| Crossray, {name} | {rate:.2f} | {format_ratios([rate], baseline_rates)} | {peak_gib:.1f} |")


if __name__ == "__main__":
    main()
