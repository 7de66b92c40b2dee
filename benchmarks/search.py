"""Compares text search over 100,000 items through HTTP with Infinity, a server that only embeds the text.

    python benchmarks/search.py RSICD_DIRECTORY [--items 100000] [--rounds 2]

It creates the champion `large` in CROSSRAY_HOME if that is missing. Embedding so many images would take hours, so the
vectors are noisy mixtures of real ones. Each query is a different RSICD caption. The clients share the servers' cores.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import benchmark_environment  # noqa: F401
import crossray
from baseline_runner import (
    BASELINE_ENVIRONMENT,
    BASELINE_PRECISION,
    MODEL,
    format_median_and_range,
    format_ratios,
    install_baseline,
)
from crossray.inference.encoder_output import EncoderOutput
from crossray.inference.feature_cache import FeatureCache
from crossray.preprocessing.text import normalize_text
from crossray.registry.references import resolve_model_path
from crossray.workspace import Workspace
from crossray_cluster.session import RaySession
from crossray_jobs.context import JobContext
from crossray_jobs.pipelines.engine_selection import select_engine
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from crossray_jobs.settings_loading import load_settings
from processes import CROSSRAY_ARGV, measure_command, measure_process_tree_bytes
from rsicd import ALL_IMAGES, write_sample

MODEL_NAME, PORT = "large", 8018
URL = f"http://127.0.0.1:{PORT}"
REAL_IMAGE_COUNT = 256
COMPARED_TEXT_COUNT = 16  # this many embeddings of each server are compared with fp32
CLIENT_COUNTS, SECONDS_PER_CLIENT_COUNT, MAX_P99_SECONDS = (1, 2, 4, 6, 8, 12, 16), 8, 0.3


class Server(NamedTuple):
    """How to start a server, and the route and JSON field with which to send it a text."""

    argv: list
    route: str
    text_field: str
    environment: dict[str, str] | None = None


def create_champion(workspace: Workspace, rows: list[dict], item_count: int) -> None:
    """Index and promote `item_count` items, after putting synthetic vectors for their images into the cache."""
    real_rows = rows[:REAL_IMAGE_COUNT]
    items = []
    for index in range(item_count):
        row = real_rows[index % REAL_IMAGE_COUNT]
        items.append({"id": str(index), "image": row["image"] + b"%d" % index, "caption": row["captions"][0]})
    data = workspace.root / "large.parquet"
    pq.write_table(pa.Table.from_pylist(items), data, row_group_size=1000)
    model = crossray.load(MODEL, "cpu")
    with RaySession() as session:
        context = JobContext(workspace, session, load_settings(None, ["precision=int8"]))
        dataset = load_or_prepare_dataset(context, str(data))
        engine = select_engine(context, resolve_model_path(workspace, MODEL), dataset)
    real_vectors, generator = model.encode_images([row["image"] for row in real_rows]), np.random.default_rng(0)
    keys = dataset.images.keys.to_pylist()
    vectors = sum(
        weight * real_vectors[generator.integers(REAL_IMAGE_COUNT, size=len(keys))] for weight in (0.6, 0.3, 0.1)
    )
    vectors += 0.01 * generator.standard_normal(vectors.shape, np.float32)
    cache = FeatureCache(workspace.lock_cache_directory(engine.compute_cache_key("image", model.spec.image)))
    cache.add_rows(keys, EncoderOutput(vectors / np.linalg.norm(vectors, axis=1)[:, None]).serialize_rows())
    flags = ["--name", MODEL_NAME, "--base", MODEL, "--epochs=0", "--set=precision=int8", "--no-serve"]
    usage = measure_command(*CROSSRAY_ARGV, "run", data, *flags)
    print(f"Indexed and promoted in {usage.seconds:.0f} s and {usage.peak_gib:.1f} GiB")


async def measure_server(server: Server, texts: Iterator[str], fp32_vectors: dict[str, np.ndarray]) -> dict[str, float]:
    """Start `server`, send it `texts` from more and more clients, and return its metrics by title.

    The throughput is the highest with a p99 latency within `MAX_P99_SECONDS`, and the median latency is one client's.
    """

    async def post_json(route: str, body: dict) -> dict:
        async with session.post(URL + route, json=body, raise_for_status=True) as response:
            return await response.json()

    async def embed_when_ready(text: str) -> list[float]:
        while process.poll() is None:
            with suppress(aiohttp.ClientError):
                return (await post_json("/embeddings", {"input": text}))["data"][0]["embedding"]
            await asyncio.sleep(1)
        sys.exit(f"The server exited with status {process.returncode} before it was ready.")

    async def run_client(deadline: float, latencies: list[float]) -> None:
        while (request_time := time.monotonic()) < deadline:
            await post_json(server.route, {server.text_field: next(texts)})
            latencies.append(time.monotonic() - request_time)

    process = subprocess.Popen(list(map(str, server.argv)), stdout=sys.stderr, env=server.environment)
    try:
        async with aiohttp.ClientSession() as session:
            cosines = [np.dot(await embed_when_ready(text), vector) for text, vector in fp32_vectors.items()]
            throughput, metrics = 0.0, {}
            for client_count in CLIENT_COUNTS:
                latencies, start_time = [], time.monotonic()
                deadline = start_time + SECONDS_PER_CLIENT_COUNT
                await asyncio.gather(*(run_client(deadline, latencies) for _ in range(client_count)))
                metrics.setdefault("median ms", 1000 * np.median(latencies))
                if np.percentile(latencies, 99) > MAX_P99_SECONDS:
                    break
                throughput = max(throughput, len(latencies) / (time.monotonic() - start_time))
        memory_gib = measure_process_tree_bytes(psutil.Process(process.pid)) / 2**30
        return {"requests per second": throughput, **metrics, "GiB": memory_gib, "cosine": np.mean(cosines)}
    finally:
        process.terminate()
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rsicd", type=Path)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    workspace = Workspace.current()
    rows = write_sample(options.rsicd, workspace.root / "train.parquet", {"train": ALL_IMAGES})
    np.random.default_rng(0).shuffle(rows)
    if not workspace.get_collection_directory(MODEL_NAME).exists():
        create_champion(workspace, rows, options.items)
    texts = list(dict.fromkeys(normalize_text(text) for row in rows for text in row["captions"]))
    compared_texts, query_texts = texts[:COMPARED_TEXT_COUNT], texts[COMPARED_TEXT_COUNT:]
    vectors = crossray.load(MODEL, "cpu", "fp32").encode_texts(compared_texts)
    fp32_vectors = dict(zip(compared_texts, vectors, strict=True))
    dtype = "bfloat16" if BASELINE_PRECISION == "bf16" else "float32"
    infinity_argv = [install_baseline("infinity") / "infinity_emb", "v2", "--model-id", MODEL, "--dtype", dtype]
    infinity_argv += ["--engine=torch", "--no-bettertransformer", "--host=127.0.0.1", "--log-level=warning"]
    servers = {
        "Infinity": Server([*infinity_argv, f"--port={PORT}"], "/embeddings", "input", BASELINE_ENVIRONMENT),
        "Crossray": Server([*CROSSRAY_ARGV, "serve", MODEL_NAME, f"--port={PORT}"], "/v1/search", "text"),
    }
    results = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        for name, server in servers.items():
            for metric, value in asyncio.run(measure_server(server, iter(query_texts), fp32_vectors)).items():
                results[metric][name].append(value)
    print(f"| On {os.cpu_count()} cores | Infinity | Crossray | Ratio |\n|---|---|---|---|")
    for metric, values in results.items():
        cells = " | ".join(format_median_and_range(values[name], 3) for name in servers)
        print(f"| {metric} | {cells} | {format_ratios(values['Crossray'], values['Infinity'])} |")


if __name__ == "__main__":
    main()
