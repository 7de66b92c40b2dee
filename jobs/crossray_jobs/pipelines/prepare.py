"""Validates input data and converts it to a dataset in the workspace."""

import logging
import pickle
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Unpack

import pyarrow as pa

from crossray.data.dataset import FORMAT_VERSION, SUMMARY_SERIALIZER, Dataset
from crossray.data.readers.format_detection import ReadPlan, create_read_plan
from crossray.data.readers.read_tasks import ReadTask
from crossray.data.row_validation import (
    DOWNLOAD_FAILED_REASON,
    ROW_VALIDATION_VERSION,
    VALIDATED_ROW_SCHEMA,
    validate_rows,
)
from crossray.data.truncation import find_truncated_texts
from crossray.data.writer import write_dataset
from crossray.errors import UserError
from crossray.model.spec import ModelSpec
from crossray.preprocessing.image import IMAGE_PREPROCESSING_VERSION
from crossray.progress import track_progress
from crossray.storage import (
    StoragePath,
    acquire_lock,
    hash_json,
    is_complete,
    parse_path,
    stage_directory,
    write_atomically,
)
from crossray_jobs.context import JobContext, open_job_context
from crossray_jobs.options import DataOptions
from crossray_jobs.pipelines.result import PipelineResult
from crossray_jobs.pipelines.tables import DataSource, is_path, resolve_data_path
from crossray_jobs.settings_loading import SettingsSource

_ROWS_PER_PACK = 512
# Up to these limits, threads read the input in the time that Ray takes to start.
_MAX_LOCAL_TASK_COUNT = 64
_MAX_LOCAL_BYTES = 2**30

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparationResult(PipelineResult):
    """The summary of a prepared dataset, in which `rows` equals `kept` plus `rejected`, and the paths of its files."""

    fingerprint: str
    full_fingerprint: str
    source: str
    files: int
    rows: int
    kept: int
    rejected: int
    reasons: dict[str, int]
    items: int
    pictures: int
    regions: bool
    captions: int
    splits: dict[str, int]
    duplicate_pictures: int
    duplicate_captions: int
    conflicting_ids: int
    pictures_in_two_splits: int
    folder: str
    rejects_file: str
    contact_sheet: str


def prepare_dataset(
    data: DataSource, *, settings: SettingsSource = None, **options: Unpack[DataOptions]
) -> PreparationResult:
    """Validate `data` and store it as a dataset in the workspace. The other pipelines do this automatically.

    Args:
        data: A path, pattern or `s3://` URL, an Arrow table, a pandas DataFrame, or a Hugging Face or Ray dataset.
        settings: The path of a job file, or a dictionary such as `{"data.max_reject_rate": 0.5}`.
        **options: The options of `crossray prepare`, such as `caption_column="title"`.
    """
    with open_job_context(settings, options, DataOptions) as context:
        dataset = load_or_prepare_dataset(context, data)
        return PreparationResult(
            **SUMMARY_SERIALIZER.serialize(dataset.summary),
            folder=str(dataset.directory),
            rejects_file=str(dataset.rejects_file),
            contact_sheet=str(dataset.contact_sheet),
        )


def load_or_prepare_dataset(context: JobContext, data: DataSource, log_summary: bool = True) -> Dataset:
    """Return the dataset for `data`, preparing it unless the same files were prepared with the same settings."""
    data_path = resolve_data_path(context, data)
    plan = create_read_plan(data_path, context.settings.data) if is_path(data) else _plan_table_read(context, data_path)
    key = hash_json(FORMAT_VERSION, IMAGE_PREPROCESSING_VERSION, ROW_VALIDATION_VERSION, plan.cache_key)
    # A rescan writes a new directory, since versions and snapshots may refer to the earlier one.
    pointer_file = context.workspace.root / "datasets" / f".{key}.rescanned"
    with acquire_lock(pointer_file.with_name(key)):
        latest_key = pointer_file.read_bytes().decode() if pointer_file.is_file() else key
        current_key = uuid.uuid4().hex if context.settings.data.rescan else latest_key
        directory = context.workspace.lock_dataset_directory(current_key)
        if not is_complete(directory):
            with stage_directory(directory) as staging_directory:
                rows = _run_read_tasks(context, plan, staging_directory)
                write_dataset(staging_directory, rows, data_path, len(plan.source_files))
        if current_key != latest_key:
            write_atomically(pointer_file, current_key.encode())
    dataset = Dataset.open(directory)
    if log_summary:
        _log_summary(dataset, plan.skipped_files)
    _validate_reject_rate(dataset, context.settings.data.max_reject_rate)
    return dataset


def count_truncated_captions(model_directory: StoragePath, dataset: Dataset) -> int:
    """Return the number of captions in `dataset` that exceed the model's token limit, and log it if there are any.

    The count is cached in the dataset's directory for each tokenizer.
    """
    tower = ModelSpec.from_directory(model_directory).text
    key = hash_json(tower.tokenizer_digest, tower.max_sequence_length, dataset.summary.fingerprint)
    cache_file = dataset.directory / f"cut-{key}"
    if not cache_file.is_file():
        is_truncated = find_truncated_texts(model_directory, dataset.captions.texts)
        write_atomically(cache_file, b"%d" % is_truncated[dataset.captions.text_indices].sum())
    if count := int(cache_file.read_bytes()):
        logger.info(f"{count:,} captions exceed the model's {tower.max_sequence_length} tokens and are truncated")
    return count


def _plan_table_read(context: JobContext, data_path: str) -> ReadPlan:
    """Return the read plan for an in-memory table that was written to `data_path`, which errors do not mention."""
    settings = context.settings.data
    try:
        return create_read_plan(data_path, replace(settings, images=settings.images or str(Path.cwd())))
    except UserError as error:
        raise UserError(str(error).replace(data_path, "the table")) from None


def _log_summary(dataset: Dataset, skipped_files: list[str]) -> None:
    """Log the counts of `dataset`, and warn about `skipped_files`, rejected rows, id conflicts and no captions."""
    summary = dataset.summary
    splits = ", ".join(f"{count:,} {split}" for split, count in summary.split_counts.items())
    logger.info(f"Dataset: {summary.item_count:,} items ({splits}), {summary.caption_count:,} captions")
    if skipped_files:
        logger.warning(f"Skipped {len(skipped_files):,} files, such as {skipped_files[0]!r}")
    if summary.rejected_count:
        logger.warning(
            f"Rejected {summary.rejected_count:,} of {summary.row_count:,} rows; the reasons are in "
            f"{dataset.rejects_file}"
        )
    if summary.conflicting_id_count:
        logger.warning(
            f"{summary.conflicting_id_count:,} items share their id with a different image and are named ID#hash. An "
            "id from a column becomes their group. If that column does not identify items, add --id-column none"
        )
    if not summary.caption_count:
        logger.warning("No captions were found. If a column contains them, name it with --caption-column")


def _validate_reject_rate(dataset: Dataset, max_reject_rate: float) -> None:
    """Raise `UserError` if the fraction of rejected rows exceeds `max_reject_rate`.

    Failed downloads are not counted, since they do not indicate that the files were read incorrectly.
    """
    summary = dataset.summary
    reasons = {reason: count for reason, count in summary.reject_reasons.items() if reason != DOWNLOAD_FAILED_REASON}
    rejected_count = sum(reasons.values())
    row_count = rejected_count + summary.kept_count
    if rejected_count > max_reject_rate * row_count:
        raise UserError(
            f"{rejected_count:,} of {row_count:,} rows were rejected, most because {next(iter(reasons))}. That is over "
            f"{max_reject_rate:.0%}: see {dataset.rejects_file}, or raise data.max_reject_rate to skip them."
        )


def _run_read_tasks(context: JobContext, plan: ReadPlan, directory: StoragePath) -> pa.Table:
    """Read and validate all rows of `plan`, write their images to packs in `directory`, and return the rows.

    Ray Data runs the tasks, unless the input is small or some node cannot read it. A pack is a file of concatenated
    byte strings, each addressed by offset and size.
    """
    tables = [VALIDATED_ROW_SCHEMA.empty_table()]
    is_small = len(plan.tasks) <= _MAX_LOCAL_TASK_COUNT and plan.estimated_bytes <= _MAX_LOCAL_BYTES
    if is_small or not all(context.session.is_visible_on_all_nodes(parse_path(file)) for file in plan.probe_files):
        with ThreadPoolExecutor(pa.cpu_count()) as executor:
            tables += executor.map(lambda task: _run_read_task(task, directory), plan.tasks)
    elif plan.tasks:
        tables += _run_read_tasks_on_ray(context, plan.tasks, directory)
    return pa.concat_tables(tables)


def _run_read_tasks_on_ray(context: JobContext, tasks: list[ReadTask], directory: StoragePath) -> list[pa.Table]:
    """Run `tasks` with Ray Data, storing their images in `directory`, and return each task's validated rows."""
    tables: list[pa.Table] = []
    pickled_tasks = [{"task": pickle.dumps(task)} for task in tasks]
    context.session.wait_for_workers(None, use_gpus=False)
    with track_progress("Validating rows", len(tasks), "read tasks") as report_progress:
        task_dataset = context.session.create_dataset(pickled_tasks)
        results = task_dataset.map_batches(
            _run_pickled_read_tasks,
            fn_args=(directory,),
            batch_size=None,
            batch_format="pyarrow",
            runtime_env=context.session.get_runtime_env(),
        )
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            tables += map(pickle.loads, batch["rows"].to_pylist())
            report_progress(len(tables))
    return tables


def _run_pickled_read_tasks(batch: pa.Table, directory: StoragePath) -> Iterator[pa.Table]:
    """Run each pickled task in `batch` on a Ray worker, and yield a one-row table with its pickled result."""
    for pickled_task in batch["task"].to_pylist():
        rows = _run_read_task(pickle.loads(pickled_task), directory)
        yield pa.table({"rows": pa.array([pickle.dumps(rows)], pa.large_binary())})


def _run_read_task(task: ReadTask, directory: StoragePath) -> pa.Table:
    """Validate the rows of `task`, write their images to packs in `directory`, and return the validated rows.

    A pack is a file of concatenated byte strings, each addressed by offset and size.
    """
    rows, tables = task.read_rows(), [VALIDATED_ROW_SCHEMA.empty_table()]
    while table := validate_rows(islice(rows, _ROWS_PER_PACK), directory / f"{uuid.uuid4().hex}.pack"):
        tables.append(table)
    return pa.concat_tables(tables)
