"""Compares several models on the same items, with confidence intervals and a plot."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from matplotlib.figure import Figure

from crossray.errors import UserError
from crossray.evaluation.bootstrap import bootstrap_mean_recalls, compute_confidence_interval
from crossray.storage import StoragePath, hash_json, parse_path, write_directory
from crossray_jobs.context import open_job_context
from crossray_jobs.options import DataOptions
from crossray_jobs.pipelines.engine_selection import resolve_model_for_inference
from crossray_jobs.pipelines.evaluate import compute_metrics, load_evaluation_items
from crossray_jobs.pipelines.result import PipelineResult
from crossray_jobs.pipelines.tables import DataSource
from crossray_jobs.settings_loading import SettingsSource

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class ModelScores(PipelineResult):
    """One model's scores in percent. Each direction has recall at 1, 5 and 10, and `gain` is over the first model."""

    model: str
    engine: str
    image_to_text: tuple[float, ...]
    text_to_image: tuple[float, ...]
    map: float | None
    mean_recall: float
    without_reranking: float | None
    interval: tuple[float, float]
    gain: float
    gain_interval: tuple[float, float]


@dataclass(frozen=True)
class ComparisonResult(PipelineResult):
    """The scores of each model on the same `items` items, and the path of their plot."""

    split: str
    items: int
    models: list[ModelScores]
    plot: str


def compare_models(
    models: Sequence[str | os.PathLike[str]],
    data: DataSource,
    *,
    split: str = "test",
    plot: str | os.PathLike[str] | None = None,
    settings: SettingsSource = None,
    **options: Unpack[DataOptions],
) -> ComparisonResult:
    """Evaluate `models` on `split` of `data`, with 95% intervals for each mean recall and gain over the first.

    `plot` is a .png, .svg or .pdf file to write. By default the plot is written to the workspace.
    """
    if isinstance(models, str) or not models:
        raise UserError(f"models must be a list of one or more models, not {models!r}.")
    references = list(dict.fromkeys(os.fspath(model) for model in models))
    plot_file = parse_path(os.fspath(plot)) if plot else None
    if plot_file and plot_file.suffix.lower() not in _PLOT_SUFFIXES:
        raise UserError(f"--plot takes a file that ends in {', '.join(_PLOT_SUFFIXES)}, not {plot_file}.")
    with open_job_context(settings, options, DataOptions) as context:
        items = load_evaluation_items(context, references, data, split)
        resolved = [resolve_model_for_inference(context, name, items, allow_validation=False) for name in references]
        results = [compute_metrics(context, directory, items, engine) for directory, engine in resolved]
        bootstrap_samples = bootstrap_mean_recalls([metrics for metrics, _ in results])
        baseline_recall, rows = results[0][0].mean_recall, []
        for index, (metrics, vector_metrics) in enumerate(results):
            report = metrics.to_report()
            row = ModelScores(
                model=references[index],
                engine=str(resolved[index][1]),
                image_to_text=tuple(report["image_to_text"].values()),
                text_to_image=tuple(report["text_to_image"].values()),
                map=report.get("map"),
                mean_recall=metrics.mean_recall,
                without_reranking=vector_metrics.mean_recall if vector_metrics else None,
                interval=compute_confidence_interval(bootstrap_samples[index]),
                gain=metrics.mean_recall - baseline_recall,
                gain_interval=compute_confidence_interval(bootstrap_samples[index] - bootstrap_samples[0]),
            )
            rows.append(row)
        key = hash_json([str(directory) for directory, _ in resolved], items.summary.fingerprint, len(items))
        plot_file = plot_file or context.workspace.prepare_report_path(f"compare-{key[:12]}.png")
        _write_plot(rows, len(items), plot_file)
    return ComparisonResult(split, len(items), rows, str(plot_file))


def _write_plot(rows: list[ModelScores], item_count: int, file: StoragePath) -> None:
    """Plot each model's mean recall as a point, and its confidence interval as a horizontal line."""
    figure = Figure(figsize=(8, 1.2 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(rows):
        axes.hlines(index, *row.interval, color="C0")
        axes.plot(row.mean_recall, index, "o", color="C0")
    axes.set_yticks(range(len(rows)), [row.model for row in rows], parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(f"Mean recall in percent on {item_count:,} items, with its 95% interval")
    axes.grid(axis="x", alpha=0.3)
    with write_directory(file.parent) as local_directory:
        figure.savefig(local_directory / file.name, dpi=150)
