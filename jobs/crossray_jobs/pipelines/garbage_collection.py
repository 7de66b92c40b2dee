"""Deletes the workspace directories that no release, rollback or running job needs."""

import logging
from dataclasses import dataclass
from typing import Any

from crossray.progress import format_size
from crossray.release import garbage_collection
from crossray_jobs.context import open_job_context
from crossray_jobs.pipelines.result import PipelineResult

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GarbageCollectionResult(PipelineResult):
    """The number of bytes freed, and the name and size of each deleted directory."""

    bytes: int
    folders: list[dict[str, Any]]


def collect_garbage(*, dry_run: bool = False) -> GarbageCollectionResult:
    """Delete the unused datasets, caches, checkpoints and index builds, and return them. `dry_run` only lists them."""
    with open_job_context() as context:
        directories = garbage_collection.collect_garbage(context.workspace, dry_run)
    byte_count = sum(directory.byte_count for directory in directories)
    logger.info(f"{'Would free' if dry_run else 'Freed'} {format_size(byte_count)}")
    return GarbageCollectionResult(byte_count, [directory.serialize() for directory in directories])
