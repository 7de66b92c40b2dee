"""Finds captions that do not match their image."""

import os
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from crossray.data.dataset import Dataset
from crossray.errors import UserError
from crossray.index.match_calibration import MATCH_THRESHOLD, TOO_FEW_PAIRS_MESSAGE, fit_match_calibrator
from crossray.inference.embedding_store import DatasetEmbeddings
from crossray.storage import hash_json, parse_path, write_directory
from crossray_jobs.context import open_job_context
from crossray_jobs.options import DataOptions
from crossray_jobs.pipelines.embed import compute_embeddings
from crossray_jobs.pipelines.engine_selection import resolve_model_for_inference
from crossray_jobs.pipelines.evaluate import load_evaluation_items
from crossray_jobs.pipelines.result import PipelineResult
from crossray_jobs.pipelines.tables import DataSource
from crossray_jobs.settings_loading import SettingsSource

_PAIRS_PER_BATCH = 4096


@dataclass(frozen=True)
class SuspectPair(PipelineResult):
    """A caption of the item `id`, and the probability that it matches the item's image."""

    id: str
    caption: str
    probability: float


@dataclass(frozen=True)
class AuditResult(PipelineResult):
    """The numbers of all pairs and of probable mismatches, the worst mismatches, and the file that lists all pairs."""

    pairs: int
    flagged: int
    suspects: list[SuspectPair]
    out: str


def audit_dataset(
    model: str | os.PathLike[str],
    data: DataSource,
    *,
    top: int = 50,
    out: str | os.PathLike[str] | None = None,
    settings: SettingsSource = None,
    **options: Unpack[DataOptions],
) -> AuditResult:
    """Score every image-caption pair in `data` with `model`, and return the `top` most probable mismatches.

    All pairs are written to the new parquet file `out`, in ascending order of their match probability. By default
    the file is written to the workspace.
    """
    reference, output_file = os.fspath(model), parse_path(os.fspath(out)) if out else None
    if top < 0:
        raise UserError(f"top must be at least 0, not {top}.")
    with open_job_context(settings, options, DataOptions) as context:
        if output_file and output_file.exists():
            raise UserError(f"{output_file} exists; specify a new file with --out.")
        items = load_evaluation_items(context, [reference], data, "all")
        model_directory, engine = resolve_model_for_inference(context, reference, items)
        probabilities = _compute_match_probabilities(items, compute_embeddings(context, model_directory, items, engine))
        columns = {
            "id": items.items["id"].take(items.captions.item_indices),
            "caption": items.items["captions"].combine_chunks().flatten(),
            "probability": probabilities,
        }
        table = pa.table(columns).sort_by("probability")
        key = hash_json(str(model_directory), items.summary.fingerprint)
        output_file = output_file or context.workspace.prepare_report_path(f"audit-{key[:12]}.parquet")
        with write_directory(output_file.parent) as local_directory:
            pq.write_table(table, local_directory / output_file.name)
    flagged_count = int((probabilities < MATCH_THRESHOLD).sum())
    suspects = [SuspectPair(**row) for row in table[: min(top, flagged_count)].to_pylist()]
    return AuditResult(len(table), flagged_count, suspects, str(output_file))


def _compute_match_probabilities(items: Dataset, embeddings: DatasetEmbeddings) -> np.ndarray:
    """Return, for each caption in `items`, the calibrated probability that it matches its item's image."""
    calibrator = fit_match_calibrator(embeddings)
    if calibrator is None:
        raise UserError(TOO_FEW_PAIRS_MESSAGE)
    image_indices = items.images.image_indices[items.captions.item_indices]
    batches = []
    for start in range(0, len(image_indices), _PAIRS_PER_BATCH):
        batch = slice(start, start + _PAIRS_PER_BATCH)
        image_vectors = embeddings.images.read_vectors(image_indices[batch])
        text_vectors = embeddings.texts.read_vectors(items.captions.text_indices[batch])
        batches.append(calibrator.compute_probabilities(image_vectors, text_vectors))
    return np.concatenate(batches)
