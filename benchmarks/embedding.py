"""Compares `crossray embed` with open_clip and sentence-transformers, on RSICD's images and its distinct captions.

    python benchmarks/embedding.py RSICD_DIRECTORY [--inputs 6000] [--rounds 1]

The baselines run before and after each run of Crossray. Their rate is the steady state, including decoding. Crossray
starts each run with no prepared or cached data, and with an int8 engine that was built on other inputs.
"""

import argparse
import json
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import benchmark_environment  # noqa: F401
import crossray
from baseline_runner import (
    BASELINE_ENVIRONMENT,
    BASELINE_PRECISION,
    MODEL,
    build_open_clip_argv,
    format_median_and_range,
    format_ratios,
)
from crossray.preprocessing.text import normalize_text
from processes import CROSSRAY_ARGV, measure_command
from rsicd import ALL_IMAGES, write_sample

BASELINES = ("open_clip", "sentence-transformers")
BASELINE_INPUT_COUNTS = {"image": 96, "caption": 384}
COMPARED_VECTOR_COUNT = 64  # this many vectors of each run are compared with fp32


def measure_steady_rate(cache_directory: Path) -> float:
    """Return the rows per second of a run, from the write times of the middle three fifths of its cache files."""
    files = cache_directory.glob("*/*.parquet")
    writes = sorted((file.stat().st_mtime, pq.read_metadata(file).num_rows) for file in files)
    # Each core writes a file at about the same time, so the interval covers a multiple of the core count.
    core_count = os.cpu_count() or 1
    first = len(writes) // 5
    last = first + len(writes) * 3 // 5 // core_count * core_count
    return sum(row_count for _, row_count in writes[first + 1 : last + 1]) / (writes[last][0] - writes[first][0])


def compare_embedding_rates(column: str, values: list, workspace_directory: Path, round_count: int) -> None:
    """Embed `values` as the "image" or "caption" `column` with each library, and print a table of the rates."""
    data, baseline_data = workspace_directory / "inputs.parquet", workspace_directory / "baseline-inputs.parquet"
    output_directory = workspace_directory / "out"
    pq.write_table(pa.table({"id": list(map(str, range(len(values)))), column: values}), data, row_group_size=100)
    pq.write_table(pa.table({column: values[: BASELINE_INPUT_COUNTS[column]]}), baseline_data)
    model = crossray.load(MODEL, "cpu", "fp32")
    fp32_vectors = (model.encode_images if column == "image" else model.encode_texts)(values[:COMPARED_VECTOR_COUNT])
    rates_by_name, detail_cells, command_rates = defaultdict(list), {}, []

    def record_run(name: str, rate: float, peak_gib: float, vectors: np.ndarray) -> None:
        rates_by_name[name].append(rate)
        mean_cosine = (vectors[:COMPARED_VECTOR_COUNT] * fp32_vectors).sum(1).mean()
        detail_cells[name] = f"{peak_gib:.1f} | {mean_cosine:.4f}"

    def run_baselines() -> None:
        for name in BASELINES:
            arguments = [name, BASELINE_PRECISION, baseline_data, column, workspace_directory]
            usage = measure_command(*build_open_clip_argv("encoding.py"), *arguments, env=BASELINE_ENVIRONMENT)
            rate = json.loads((workspace_directory / "rate.json").read_text())
            record_run(name, rate, usage.peak_gib, np.load(workspace_directory / "vectors.npy"))

    run_baselines()
    for _ in range(round_count):
        for subdirectory in ("cache", "datasets"):
            shutil.rmtree(workspace_directory / subdirectory, ignore_errors=True)
        flags = [] if column == "image" else ["--image-column=none"]
        usage = measure_command(*CROSSRAY_ARGV, "embed", MODEL, data, output_directory, *flags)
        rows = pq.read_table(output_directory).slice(0, COMPARED_VECTOR_COUNT).to_pylist()
        vectors = np.array([row["image_vector"] or row["text_vectors"][0] for row in rows])
        record_run("Crossray", measure_steady_rate(workspace_directory / "cache"), usage.peak_gib, vectors)
        command_rates.append(len(values) / usage.seconds)
        run_baselines()
    best_baseline_rates = max((rates_by_name[name] for name in BASELINES), key=median)
    print(f"| {column} | Per second | Ratio to the best baseline | Peak GiB | Cosine to fp32 |\n" + "|---" * 5 + "|")
    for name, rates in [*rates_by_name.items(), ("Crossray, entire command", command_rates)]:
        speed, ratio = format_median_and_range(rates, 2), format_ratios(rates, best_baseline_rates)
        print(f"| {name} | {speed} | {ratio} | {detail_cells[name.partition(',')[0]]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rsicd", type=Path)
    parser.add_argument("--inputs", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(os.environ.setdefault("CROSSRAY_HOME", temporary_directory))
        rows = write_sample(options.rsicd, directory / "train.parquet", {"train": ALL_IMAGES})
        calibration_data = directory / "calibration.parquet"
        write_sample(options.rsicd, calibration_data, {"validation": 256})
        if not any(directory.glob("engines/[0-9]*")):
            measure_command(*CROSSRAY_ARGV, "embed", MODEL, calibration_data, directory / "out", "--set=precision=int8")
        images = list(dict.fromkeys(row["image"] for row in rows))
        texts = list(dict.fromkeys(normalize_text(text) for row in rows for text in row["captions"]))
        for column, values in (("image", images), ("caption", texts)):
            compare_embedding_rates(column, values[: options.inputs], directory, options.rounds)


if __name__ == "__main__":
    main()
