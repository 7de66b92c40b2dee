"""Measures the recall, latency and memory of an index of synthetic vectors, and compares it with autofaiss's default.

    python benchmarks/vector_index.py DIRECTORY --items 1000000 [--autofaiss PYTHON]

DIRECTORY keeps the vectors and the indexes, which take 16 GB for a million items. PYTHON is the interpreter of an
environment with autofaiss. The index is built by the code that `crossray index` runs for a shard. The searches run in a
new process on one thread, twice: the second time, the float32 vectors that they read are in the page cache.
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

import benchmark_environment  # noqa: F401
from crossray.data.dataset import Dataset
from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.index.builder import publish_snapshot
from crossray.index.filters import parse_filter
from crossray.index.query import SearchOptions
from crossray.index.settings import IndexParameters
from crossray.index.shard import Shard, ShardQuery
from crossray.index.snapshot import Snapshot, SnapshotInputs, get_shard_directory
from crossray.index.vector_index import VectorFile
from crossray.inference.embedding_store import DatasetEmbeddings, StoredEmbeddings
from crossray.modality import MODALITIES, Modality
from crossray.model.spec import TowerSpec
from crossray.storage.packs import BlobColumn
from synthetic_vectors import EMBEDDING_DIM, generate_vector_pairs

QUERY_COUNT, K = 500, 10
SELECTIVITIES = (1, 0.5, 0.01, 0.0001)  # the fraction of the items that each filter matches
EXACT_SEARCH_BATCH_SIZE = 50_000
ATTRIBUTE_TYPES = {"quantile": "number"}


def generate_quantiles(item_count: int) -> np.ndarray:
    """Return the attribute that the filters test: evenly spaced values from 0 to 1, in a fixed random order."""
    return np.random.default_rng(0).permutation(item_count) / item_count


def write_vectors(directory: Path, item_count: int) -> None:
    """Write each modality's vectors to `MODALITY/vectors.npy`, a format that autofaiss reads too."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (item_count, EMBEDDING_DIM)}
    with ExitStack() as stack:
        files = []
        for modality in MODALITIES:
            (directory / modality).mkdir(parents=True, exist_ok=True)
            files.append(stack.enter_context((directory / modality / "vectors.npy").open("wb")))
            np.lib.format.write_array_header_1_0(files[-1], header)
        for batches in generate_vector_pairs(item_count, seed=0):
            for file, vectors in zip(files, batches, strict=True):
                file.write(vectors.astype(np.float32).tobytes())


def build_snapshot(directory: Path, item_count: int) -> str:
    """Index the vectors in `directory`, and return a line with the build's time and peak memory."""
    rows, row_bytes = np.arange(item_count), 4 * EMBEDDING_DIM
    embeddings = []
    for modality in MODALITIES:
        header_bytes = (directory / modality / "vectors.npy").stat().st_size - item_count * row_bytes
        offsets, sizes = header_bytes + row_bytes * rows, np.full(item_count, row_bytes)
        blobs = BlobColumn(directory / modality, ["vectors.npy"], np.zeros_like(rows), offsets, sizes)
        embeddings.append(StoredEmbeddings(blobs, TowerSpec("synthetic", 0, EMBEDDING_DIM, 1, EMBEDDING_DIM)))
    ids, nulls = pa.array(map(str, range(item_count))), pa.nulls(item_count, pa.string())
    captions = pa.ListArray.from_arrays(np.arange(item_count + 1, dtype=np.int32), ids.cast(pa.large_string()))
    items = pa.table(
        {
            "id": ids,
            IMAGE_HASH_COLUMN: ids,
            "captions": captions,
            "label": nulls,
            "group": nulls,
            "split": ["train"] * item_count,
            "pack": [""] * item_count,
            "offset": rows,
            "size": rows,
            "path": nulls,
        }
    )
    dataset, inputs = (
        Dataset(directory, None, items),
        SnapshotInputs("", "", "fp32", ATTRIBUTE_TYPES, IndexParameters()),
    )
    start_time = time.perf_counter()
    attributes = {"quantile": pa.array(generate_quantiles(item_count))}
    publish_snapshot(directory / "index", DatasetEmbeddings(dataset, *embeddings), inputs, attributes, 0, None)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"Built both modalities in {time.perf_counter() - start_time:.0f} s, peak {peak_gib:.2f} GiB"


def write_ground_truth(directory: Path, item_count: int) -> None:
    """Write the queries of each modality, and their exact top `K` for each target modality and filter."""
    shard_directory = get_shard_directory(Snapshot.find_latest(directory / "index").directory, 0)
    quantiles = generate_quantiles(item_count)
    queries = np.vstack(next(generate_vector_pairs(QUERY_COUNT, seed=1))).astype(np.float32)
    ground_truth = {}
    for target in MODALITIES:
        vectors = VectorFile(shard_directory / f"{target}.f32", EMBEDDING_DIM)
        candidates = {selectivity: [] for selectivity in SELECTIVITIES}
        for start in range(0, item_count, EXACT_SEARCH_BATCH_SIZE):
            scores = queries @ vectors.read_range(start, EXACT_SEARCH_BATCH_SIZE).T
            for selectivity in SELECTIVITIES:
                rows = np.flatnonzero(quantiles[start : start + EXACT_SEARCH_BATCH_SIZE] < selectivity)
                top_rows = rows[np.argpartition(-scores[:, rows], min(K, len(rows) - 1))[:, :K]]
                candidates[selectivity].append((start + top_rows, np.take_along_axis(scores, top_rows, 1)))
        for selectivity, batches in candidates.items():
            rows, scores = map(np.hstack, zip(*batches, strict=True))
            top_rows = np.take_along_axis(rows, np.argsort(-scores)[:, :K], 1)
            ground_truth[f"{target}-{selectivity}"] = top_rows.reshape(2, QUERY_COUNT, K)
    for index, modality in enumerate(MODALITIES):
        np.save(directory / f"{modality}-queries.npy", queries.reshape(2, QUERY_COUNT, EMBEDDING_DIM)[index])
        np.save(directory / f"{modality}-exact.npy", ground_truth["image-1"][index])
    np.savez(directory / "truth.npz", **ground_truth)


def measure_queries(
    shard: Shard, modality: Modality, queries: np.ndarray, options: SearchOptions, expected_ids: np.ndarray
) -> tuple[float, list[float]]:
    """Search with `queries` twice, and return their recall and the mean milliseconds per query of each repetition."""
    shard.search(ShardQuery(modality, queries[0], options))  # computes and caches the filter's mask
    milliseconds = []
    for _ in range(2):
        start_time = time.perf_counter()
        results = [shard.search(ShardQuery(modality, query, options)) for query in queries]
        milliseconds.append(1000 * (time.perf_counter() - start_time) / len(queries))
    actual_ids = [[int(candidate.hit["id"]) for candidate in candidates] for candidates in results]
    recall = np.mean([np.isin(expected, actual) for expected, actual in zip(expected_ids, actual_ids, strict=True)])
    return recall, milliseconds


def measure_searches(directory: Path) -> dict[str, float]:
    """Print the recall and latency of each direction and filter. Return the unfiltered recalls of image searches."""
    import faiss  # noqa: F401  (imported first, so that the library does not count as the index's memory)

    snapshot, ground_truth = Snapshot.find_latest(directory / "index"), np.load(directory / "truth.npz")
    initial_bytes = psutil.Process().memory_info().rss
    shard, image_recalls = Shard(snapshot, 0, directory / "no-tombstones"), {}
    print("| Direction | Stored recall | " + " | ".join(f"{fraction:.2%} match" for fraction in SELECTIVITIES) + " |")
    for target in MODALITIES:
        for index, modality in enumerate(MODALITIES):
            cells, queries = [], np.load(directory / f"{modality}-queries.npy")
            for selectivity in SELECTIVITIES:
                conditions = {"quantile": {"lt": selectivity}} if selectivity < 1 else {}
                options = SearchOptions(target, K, parse_filter(conditions, ATTRIBUTE_TYPES))
                expected_ids = ground_truth[f"{target}-{selectivity}"][index]
                recall, milliseconds = measure_queries(shard, modality, queries, options, expected_ids)
                if target == "image" and selectivity == 1:
                    image_recalls[modality] = recall
                cells.append(f"{recall:.3f}, {milliseconds[0]:.2f} and {milliseconds[1]:.2f} ms")
            tuning = snapshot.manifest.shard_tunings[0][target][modality]
            print(f"| {modality} to {target} | {tuning} | {' | '.join(cells)} |")
    index_gib = (psutil.Process().memory_info().rss - initial_bytes) / 2**30
    print(f"Memory: {index_gib / len(MODALITIES):.2f} GiB per modality")
    return image_recalls


def run_in_new_process(function: Callable, *arguments: object) -> Any:
    """Return `function(*arguments)` from a new process, whose memory is not affected by earlier work."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--items", type=int, default=10**6)
    parser.add_argument("--autofaiss")
    options = parser.parse_args()
    directory = options.directory.resolve() / str(options.items)
    if not (directory / "text" / "vectors.npy").exists():
        write_vectors(directory, options.items)
    if not Snapshot.find_latest(directory / "index"):
        print(run_in_new_process(build_snapshot, directory, options.items), flush=True)
    if not (directory / "truth.npz").exists():
        write_ground_truth(directory, options.items)
    original_environment = dict(os.environ)
    os.environ["OMP_NUM_THREADS"] = "1"
    recalls = run_in_new_process(measure_searches, directory)
    if options.autofaiss:
        script = Path(__file__).with_name("baselines") / "autofaiss_index.py"
        subprocess.check_call([options.autofaiss, script, directory, json.dumps(recalls)], env=original_environment)


if __name__ == "__main__":
    main()
