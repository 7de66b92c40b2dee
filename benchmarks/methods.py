"""Trains every method on RSICD with its defaults, from one base model and one shared cache, and compares them.

    python benchmarks/methods.py RSICD_DIRECTORY [--set NAME=VALUE ...]

It works in CROSSRAY_HOME and resumes after an interruption. The minutes are the median step time multiplied by the step
count. A query is one text against the test split's images, with the training engine and the thread counts of a serving
replica, without HTTP.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit

from threadpoolctl import threadpool_limits

import benchmark_environment  # noqa: F401
from crossray.data.dataset import Dataset
from crossray.index.builder import publish_snapshot
from crossray.index.query import Query, QueryTerm, SearchOptions
from crossray.index.search import LocalShardSet, SearchIndex
from crossray.index.settings import IndexParameters
from crossray.index.snapshot import SnapshotInputs
from crossray.inference.encoder import Encoder
from crossray.inference.encoder_output import EncoderOutput
from crossray.methods import METHODS
from crossray.model.serialization import load_reranker
from crossray.model.spec import ModelSpec
from crossray.registry.client import get_mlflow_client
from crossray.registry.references import resolve_version
from crossray.registry.versions import VALIDATION_RECALL_TAG, get_version
from crossray.workspace import Workspace
from crossray_cluster.session import RaySession
from crossray_jobs.context import JobContext
from crossray_jobs.pipelines.embed import compute_embeddings
from crossray_jobs.pipelines.engine_selection import resolve_model_for_inference
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from crossray_jobs.settings_loading import load_settings
from processes import run_crossray

MODEL_NAME = "methods"
# These flags leave the base model unchanged. Unlike --epochs=0, they use the other runs' engine and cache.
PRETRAINED_FLAGS = ["--epochs=1", "--set=items=2", "--set=learning_rate=0"]
QUERY_COUNT = 50


def estimate_training_minutes(workspace: Workspace, run_id: str) -> float:
    """Return the median step time of the MLflow run `run_id` multiplied by its number of steps."""
    history = get_mlflow_client(workspace).get_metric_history(run_id, "seconds")
    seconds_by_step = {metric.step: metric.value for metric in history}
    return len(seconds_by_step) * median(seconds_by_step.values()) / 60


def measure_median_ms(function: Callable, arguments: Iterable) -> float:
    """Call `function` once with each of `arguments`, and return the median duration in milliseconds."""
    return 1000 * median(timeit(partial(function, argument), number=1) for argument in arguments)


def measure_query_latency(context: JobContext, reference: str, test_split: Dataset) -> str:
    """Return the table cell with the milliseconds that the model `reference` takes to embed a text and search.

    A reranker is timed even if validation set its interpolation weight to 0.
    """
    model_directory, engine = resolve_model_for_inference(context, reference, test_split, allow_validation=False)
    encoder = Encoder.from_engine(model_directory, engine, int8_thread_count=os.cpu_count())
    spec = ModelSpec.from_directory(model_directory)
    spec = replace(spec, reranker=spec.reranker and replace(spec.reranker, interpolation_weight=0.5))
    inputs = SnapshotInputs(spec.fingerprint, "test", engine.precision, {}, IndexParameters(), engine.graph_names)
    texts = test_split.captions.texts.read()[:QUERY_COUNT]
    embeddings = compute_embeddings(context, model_directory, test_split, engine)
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        snapshot = publish_snapshot(Path(directory), embeddings, inputs, {}, 0, None)
        index = SearchIndex(LocalShardSet(snapshot, Path(directory, "removals")), spec, load_reranker(model_directory))

        def search_index(query: EncoderOutput) -> None:
            index.search(Query([QueryTerm("text", query)], SearchOptions()))

        total_ms = measure_median_ms(lambda text: search_index(encoder.encode_rows("text", [text])), texts)
        if not spec.reranker:
            return f"{total_ms:.0f}"
        queries = list(encoder.encode_rows("text", texts).split_rows())
        vector_queries = [EncoderOutput(query.vectors) for query in queries]  # without tokens, nothing is reranked
        reranking_ms = measure_median_ms(search_index, queries) - measure_median_ms(search_index, vector_queries)
    return f"{total_ms:.0f}, of which {reranking_ms:.1f} to rerank"


def print_table_row(context: JobContext, title: str, result: dict, test_split: Dataset) -> None:
    """Print one model's `result` from `crossray compare`, with its training time and query latency."""
    version = get_version(context.workspace, MODEL_NAME, resolve_version(context.workspace, result["model"]).number)
    vector_recall = result["without_reranking"]
    cells = [
        title,
        version.tags[VALIDATION_RECALL_TAG],
        " / ".join(f"{recall:.1f}" for recall in result["image_to_text"]),
        " / ".join(f"{recall:.1f}" for recall in result["text_to_image"]),
        f"{result['mean_recall']:.2f}" + (f"; {vector_recall:.2f} without reranking" if vector_recall else ""),
        "{:+.1f} ({:+.1f} to {:+.1f})".format(result["gain"], *result["gain_interval"]),
        f"{result['map']:.1f}",
        f"{estimate_training_minutes(context.workspace, version.run_id):.1f}",
        measure_query_latency(context, result["model"], test_split),
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rsicd")
    parser.add_argument("--set", action="append", default=[], help="a setting for every run")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), help="each is compared with the first")
    options = parser.parse_args()
    setting_flags = [f"--set={setting}" for setting in options.set]
    train_arguments = ["train", options.rsicd, "--name", MODEL_NAME, "--epochs=2", *setting_flags]
    flags_by_title = {method: [f"--method={method}"] for method in options.methods} | {"pretrained": PRETRAINED_FLAGS}
    versions = [run_crossray(*train_arguments, *flags)["version"] for flags in flags_by_title.values()]
    references = [f"{MODEL_NAME}/{version}" for version in versions]
    results = run_crossray("compare", *references, options.rsicd, *setting_flags)["models"]

    recall_columns = "Validation | Image to text | Text to image | Mean recall | Gain over the first (95% interval)"
    print(f"| Method | {recall_columns} | mAP | Minutes | Query, ms |\n{'|---' * 9}|")
    with RaySession() as session:
        context = JobContext(Workspace.current(), session, load_settings(None, options.set))
        test_split = load_or_prepare_dataset(context, options.rsicd).select_split("test").select_paired_items()
        for title, result in zip(flags_by_title, results, strict=True):
            print_table_row(context, title, result, test_split)


if __name__ == "__main__":
    main()
