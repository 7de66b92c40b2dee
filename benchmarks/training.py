"""Measures how long Crossray takes to reach the validation recall that open_clip has after 30 minutes on RSICD.

    python benchmarks/training.py RSICD_DIRECTORY [--set KEY=VALUE] [--keep DIRECTORY]

Both train the top two blocks and the heads of SigLIP B/16, from the same file on the same cores. The same code then
evaluates both on the full validation split. Crossray runs its quick recipe, and is timed for the entire command: first
with an empty cache, and again with the cache of that run.
"""

import argparse
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import numpy as np

import benchmark_environment  # noqa: F401
from baseline_runner import BASELINE_ENVIRONMENT, BASELINE_PRECISION, MODEL, build_open_clip_argv
from crossray.data.pairs import PairIndex
from crossray.evaluation.metrics import compute_retrieval_metrics
from crossray.registry.references import resolve_model_path
from crossray.workspace import Workspace
from processes import CROSSRAY_ARGV, measure_command, run_crossray
from rsicd import ALL_IMAGES, write_sample

RECIPE = Path(__file__).parents[1] / "jobs" / "recipes" / "quick.yaml"


def run_open_clip(data: Path, validation_rows: list[dict], options: argparse.Namespace) -> tuple[float, float]:
    """Train open_clip on `data`, unless its result was kept, and return its seconds and validation mean recall."""
    minutes, batch_size, learning_rate = options.minutes, options.baseline_batch, options.baseline_rate
    result_file = data.with_name(f"open_clip-{minutes:g}-{batch_size}-{learning_rate}.npz")
    if not result_file.exists():
        argv = [*build_open_clip_argv("open_clip_training.py"), data, BASELINE_PRECISION]
        flags = [f"--minutes={minutes}", f"--batch={batch_size}", f"--rate={learning_rate}"]
        usage = measure_command(*argv, *flags, env=BASELINE_ENVIRONMENT)
        print(f"open_clip's peak memory: {usage.peak_gib:.1f} GiB", flush=True)
        data.with_name("open_clip.npz").rename(result_file)
    result = np.load(result_file)
    captions = [caption for row in validation_rows for caption in row["captions"]]
    no_ids = np.full(len(validation_rows), -1)
    pairs = PairIndex(
        image_indices=np.arange(len(validation_rows)),
        group_ids=no_ids,
        label_ids=no_ids,
        text_indices=np.searchsorted(result["captions"], captions),
        item_indices=np.array([index for index, row in enumerate(validation_rows) for _ in row["captions"]]),
    )
    report = compute_retrieval_metrics(pairs, result["images"], result["texts"]).to_report()
    return result["seconds"].sum(), report["mean_recall"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rsicd", type=Path)
    parser.add_argument("--minutes", type=float, default=30, help="open_clip's training time")
    parser.add_argument("--baseline-batch", type=int, default=32, help="open_clip's batch size")
    parser.add_argument("--baseline-rate", type=float, default=1e-4, help="open_clip's peak learning rate")
    parser.add_argument("--set", action="append", default=[], help="an additional setting for Crossray")
    parser.add_argument("--keep", type=Path, help="a directory that keeps open_clip's result for later runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(options.keep or temporary_directory, "training")
        os.environ["CROSSRAY_HOME"] = str(directory)
        resolve_model_path(Workspace.current(), MODEL)  # imports the model, which is not timed for open_clip either
        data = directory / "rsicd.parquet"
        rows = write_sample(options.rsicd, data, {"train": ALL_IMAGES, "validation": ALL_IMAGES, "test": 2})
        validation_rows = [row for row in rows if row["split"] == "validation"]
        baseline_seconds, baseline_recall = run_open_clip(data, validation_rows, options)
        print("| | Minutes | Speedup | Validation mean recall | Peak GiB |\n|---|---|---|---|---|")
        print(f"| open_clip | {baseline_seconds / 60:.1f} | | {baseline_recall:.2f} | |", flush=True)

        for subdirectory in ("cache", "datasets", "engines"):
            shutil.rmtree(directory / subdirectory, ignore_errors=True)
        # Like open_clip, Crossray must not select an epoch by the items on which it is evaluated.
        flags = [f"--set={setting}" for setting in ("keep=loss", "validation_items=2", *options.set)]
        train_argv = [*CROSSRAY_ARGV, "train", data, "--base", MODEL, "--config", RECIPE, *flags]
        names = {title: uuid.uuid4().hex for title in ("Crossray", "Crossray, with the cache")}
        usages = {title: measure_command(*train_argv, "--name", name) for title, name in names.items()}
        for title, (seconds, peak_gib) in usages.items():
            recall = run_crossray("evaluate", f"{names[title]}/1", data, "--split=validation")["mean_recall"]
            speedup = f"{baseline_seconds / seconds:.2f}" if recall >= baseline_recall else "not reached"
            print(f"| {title} | {seconds / 60:.1f} | {speedup} | {recall:.2f} | {peak_gib:.1f} |", flush=True)


if __name__ == "__main__":
    main()
