"""Builds autofaiss's default index of the image vectors, and measures its latency at Crossray's recall.

`benchmarks/vector_index.py` runs this in autofaiss's own environment. The arguments are its data directory, and a JSON
object with the recall to reach for each query modality.
"""

import json
import sys
import time
from pathlib import Path

import faiss
import numpy as np
from autofaiss import build_index


def build_or_reuse_index(directory: Path, index_file: Path) -> dict:
    """Build `index_file` unless an earlier run did, and return its factory key, default parameters and build time."""
    metadata_file = directory / "autofaiss.json"
    if not metadata_file.exists():
        start_time = time.perf_counter()
        _, info = build_index(
            str(directory / "image"),
            index_path=str(index_file),
            index_infos_path=str(directory / "infos.json"),
            verbose=40,
        )
        seconds = time.perf_counter() - start_time
        metadata = {"key": info["index_key"], "default": info["index_param"], "seconds": seconds}
        metadata_file.write_text(json.dumps(metadata))
    return json.loads(metadata_file.read_text())


def main(directory: Path, target_recalls: dict[str, float]) -> None:
    """Raise the search parameter until the index reaches each of `target_recalls`, and print the latency there."""
    index_file = directory / "autofaiss.index"
    metadata = build_or_reuse_index(directory, index_file)
    index = faiss.read_index(str(index_file))
    print(f"autofaiss: {metadata}, {index_file.stat().st_size / 2**30:.2f} GiB")
    faiss.omp_set_num_threads(1)
    is_hnsw = "HNSW" in metadata["key"].split(",")[0] and "IVF" not in metadata["key"]
    parameter = "efSearch" if is_hnsw else "nprobe"
    for modality, target_recall in target_recalls.items():
        queries = np.load(directory / f"{modality}-queries.npy")
        expected_ids = np.load(directory / f"{modality}-exact.npy")
        for value in np.unique(np.geomspace(10, 10_000, 31).astype(int)):
            faiss.ParameterSpace().set_index_parameters(index, f"{parameter}={value}")
            start_time = time.perf_counter()
            actual_ids = [index.search(query[None], 10)[1][0] for query in queries]
            milliseconds = 1000 * (time.perf_counter() - start_time) / len(queries)
            recall = np.mean(
                [np.isin(expected, actual).mean() for expected, actual in zip(expected_ids, actual_ids, strict=True)]
            )
            if recall >= target_recall:
                break
        print(f"autofaiss, {modality} to image: recall {recall:.3f} at {parameter}={value}, {milliseconds:.2f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
