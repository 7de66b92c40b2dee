"""Measures the retrieval quality of a model, with the same candidate selection and reranking as a search."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from crossray.data.dataset import Dataset
from crossray.errors import UserError
from crossray.evaluation.metrics import RetrievalMetrics, compute_retrieval_metrics
from crossray.inference.engine import Engine
from crossray.model.spec import ModelSpec
from crossray.progress import track_progress
from crossray.registry.references import resolve_model_path
from crossray.storage import StoragePath
from crossray_jobs.context import JobContext, open_job_context
from crossray_jobs.options import DataOptions
from crossray_jobs.pipelines.embed import compute_embeddings
from crossray_jobs.pipelines.engine_selection import resolve_model_for_inference
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from crossray_jobs.pipelines.result import PipelineResult
from crossray_jobs.pipelines.tables import DataSource, describe_data_source
from crossray_jobs.settings_loading import SettingsSource


@dataclass(frozen=True)
class Recalls(PipelineResult):
    """The percentage of queries with a correct result among the top 1, 5 and 10."""

    r1: float
    r5: float
    r10: float


@dataclass(frozen=True, kw_only=True)
class RetrievalScores(PipelineResult):
    """Recall in both directions, the mean of those six values, and mean average precision if there are labels."""

    image_to_text: Recalls
    text_to_image: Recalls
    mean_recall: float
    map: float | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluationResult(RetrievalScores):
    """The scores of a model as it is served, in percent, and the numbers of items and captions that were evaluated."""

    without_reranking: RetrievalScores | None = None  # only for a model with a reranker
    items: int
    captions: int
    split: str
    engine: str


def evaluate_model(
    model: str | os.PathLike[str],
    data: DataSource,
    *,
    split: str = "test",
    settings: SettingsSource = None,
    **options: Unpack[DataOptions],
) -> EvaluationResult:
    """Measure the image-to-text and text-to-image recall of `model` on the captioned images in `split` of `data`.

    `model` is `name/3`, `name@alias`, a Hugging Face id or a directory. `split` is train, validation, test or all.
    """
    reference = os.fspath(model)
    with open_job_context(settings, options, DataOptions) as context:
        items = load_evaluation_items(context, [reference], data, split)
        model_directory, engine = resolve_model_for_inference(context, reference, items, allow_validation=False)
        report = compute_evaluation_report(context, model_directory, items, engine)
    if "without_reranking" in report:
        report["without_reranking"] = RetrievalScores(**_convert_recalls(report["without_reranking"]))
    return EvaluationResult(**_convert_recalls(report), split=split, engine=str(engine))


def load_evaluation_items(context: JobContext, references: Iterable[str], data: DataSource, split: str) -> Dataset:
    """Return the captioned images in `split` of `data`, after checking that the models `references` exist."""
    for reference in references:
        resolve_model_path(context.workspace, reference)
    items = load_or_prepare_dataset(context, data).select_split(split).select_paired_items()
    if not items:
        advice = "" if split == "all" else f" in its {split} split (see --split)"
        raise UserError(f"There is no image with a caption in {describe_data_source(data)}{advice}.")
    return items


def compute_metrics(
    context: JobContext, model_directory: StoragePath, items: Dataset, engine: Engine
) -> tuple[RetrievalMetrics, RetrievalMetrics | None]:
    """Return the model's retrieval metrics as it is served, and its metrics without reranking.

    The second value is None if the model has no reranker. Every item in `items` must have an image and a caption.
    """
    embeddings = compute_embeddings(context, model_directory, items, engine)
    pairs, reranker_spec = items.build_pair_index(), ModelSpec.from_directory(model_directory).reranker
    images, texts = embeddings.images.read_output(), embeddings.texts.read_output()
    vector_metrics = compute_retrieval_metrics(pairs, images.vectors, texts.vectors)
    if not reranker_spec:
        return vector_metrics, None
    if not reranker_spec.interpolation_weight:
        return vector_metrics, vector_metrics
    from crossray.evaluation.reranking import RerankingEvaluator
    from crossray.model.device import choose_device
    from crossray.model.serialization import load_reranker

    reranker = load_reranker(model_directory)
    assert reranker
    with track_progress("Reranking", len(images.vectors) + len(texts.vectors), "queries") as report_progress:
        evaluator = RerankingEvaluator(pairs, images, texts, reranker.to(choose_device()), report_progress)
        return evaluator.compute_metrics(reranker_spec), vector_metrics


def compute_evaluation_report(
    context: JobContext, model_directory: StoragePath, items: Dataset, engine: Engine
) -> dict[str, Any]:
    """Return the model's retrieval metrics on `items`, with the item and caption counts, as a nested dictionary."""
    metrics, vector_metrics = compute_metrics(context, model_directory, items, engine)
    report = metrics.to_report()
    if vector_metrics:
        report["without_reranking"] = vector_metrics.to_report()
    return {**report, "items": len(items), "captions": len(items.captions.text_indices)}


def _convert_recalls(report: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `report` in which the recalls of each direction are a `Recalls`."""
    return {**report, **{direction: Recalls(**report[direction]) for direction in ("image_to_text", "text_to_image")}}
