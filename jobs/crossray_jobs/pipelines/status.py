"""Reports a model's versions, their indexes and its promotion history."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from crossray.index.snapshot import Snapshot
from crossray.index.tombstone_editor import TombstoneEditor
from crossray.registry.versions import TEST_RECALL_TAG, VALIDATION_RECALL_TAG, get_champion_version, require_versions
from crossray.release.history import PROMOTION_RECORD_SERIALIZER, list_promotions
from crossray.workspace import Workspace
from crossray_jobs.context import open_job_context
from crossray_jobs.pipelines.result import PipelineResult


@dataclass(frozen=True)
class VersionStatus(PipelineResult):
    """A registered version, its scores from training, and its latest snapshot. A value that it lacks is None."""

    version: int
    method: str | None
    base: str | None
    validation_mean_recall: float | None
    test_mean_recall: float | None
    indexed_items: int | None
    indexed_as_of: str | None
    index_recall: float | None


@dataclass(frozen=True)
class StatusResult(PipelineResult):
    """A model's champion, its number of removed items, its versions, and its promotions, rejections and rollbacks."""

    name: str
    champion: int | None
    removed: int
    versions: list[VersionStatus]
    history: list[dict[str, Any]]


def get_status(name: str) -> StatusResult:
    """Return the versions, the champion (served version) and the promotion history of the registered model `name`."""
    with open_job_context() as context:
        workspace = context.workspace
        versions = [
            _describe_version(workspace, name, int(version.version), version.tags)
            for version in require_versions(workspace, name)
        ]
        return StatusResult(
            name=name,
            champion=get_champion_version(workspace, name),
            removed=len(TombstoneEditor(workspace.get_tombstones_file(name)).removed_ids),
            versions=versions,
            history=[PROMOTION_RECORD_SERIALIZER.serialize(record) for record in list_promotions(workspace, name)],
        )


def _describe_version(workspace: Workspace, name: str, number: int, tags: dict[str, str]) -> VersionStatus:
    """Return the status of version `number` of `name`, from its MLflow `tags` and its latest search index."""
    snapshot = Snapshot.find_latest(workspace.get_snapshots_directory(name, number))
    read_time = datetime.fromtimestamp(snapshot.manifest.as_of, UTC) if snapshot else None
    return VersionStatus(
        version=number,
        method=tags.get("method"),
        base=tags.get("base"),
        validation_mean_recall=float(tags[VALIDATION_RECALL_TAG]) if VALIDATION_RECALL_TAG in tags else None,
        test_mean_recall=float(tags[TEST_RECALL_TAG]) if TEST_RECALL_TAG in tags else None,
        indexed_items=snapshot.manifest.item_count if snapshot else None,
        indexed_as_of=read_time.isoformat(timespec="seconds") if read_time else None,
        index_recall=snapshot.min_recall if snapshot else None,
    )
