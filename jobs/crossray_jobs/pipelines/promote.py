"""Changes a model's champion, by a promotion through the gate or by a rollback."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any, Unpack

from safetensors import SafetensorError

from crossray.data.dataset import Dataset
from crossray.errors import CrossrayError, PromotionRejectedError, UserError
from crossray.index.diff import describe_excessive_drop
from crossray.index.settings import IndexSettings
from crossray.index.snapshot import Snapshot
from crossray.index.tombstones import Tombstones
from crossray.modality import MODALITIES
from crossray.registry.references import ResolvedVersion, resolve_version
from crossray.registry.versions import list_versions
from crossray.release.history import PromotionAction, PromotionLog, find_rollback_target, open_promotion_log
from crossray.release.release import Release
from crossray.storage import acquire_lock, is_complete, require_readable
from crossray_jobs.context import JobContext, open_job_context
from crossray_jobs.options import PromotionOptions
from crossray_jobs.pipelines.gate import GateResult, evaluate_gate
from crossray_jobs.pipelines.index import refresh_snapshot
from crossray_jobs.pipelines.result import PipelineResult
from crossray_jobs.pipelines.tables import DataSource, resolve_data_path
from crossray_jobs.settings_loading import SettingsSource

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromotionResult(PipelineResult):
    """The new champion. The other fields hold the gate's comparison with `baseline`, and are None if it made none.

    `gain` is the difference in mean recall, `interval` is its 95% confidence interval and `spread` its standard error.
    """

    name: str
    champion: int
    baseline: str | None = None
    items: int | None = None
    mean_recall: float | None = None
    baseline_mean_recall: float | None = None
    gain: float | None = None
    interval: tuple[float, float] | None = None
    spread: float | None = None
    slices: list[dict[str, Any]] | None = None
    guards: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class RollbackResult(PipelineResult):
    """The champion after a rollback, and the champion that it replaced."""

    name: str
    champion: int
    previous: int | None


def promote_version(
    model: str,
    *,
    data: DataSource | None = None,
    force: bool = False,
    settings: SettingsSource = None,
    **options: Unpack[PromotionOptions],
) -> PromotionResult:
    """Make the registered version `model` the champion (the served version), if it passes the gate's quality checks.

    Args:
        model: `name/3` or `name@alias`. The version must have an index.
        data: The data on which the gate compares the models. The default is the test split of the version's dataset.
        force: Whether to promote a version that fails the gate's quality checks.

    Raises:
        PromotionRejectedError: The version was rejected. The error's `report` has the gate's metrics.
    """
    with open_job_context(settings, options, PromotionOptions) as context:
        version = resolve_version(context.workspace, model)
        if data is not None:
            gate_settings = replace(context.settings.gate, data=resolve_data_path(context, data))
            context = context.replace_settings(gate=gate_settings)
        return run_promotion(context, version, force)


def rollback_version(name: str) -> RollbackResult:
    """Make the previously served version of the model `name` the champion again, without the quality checks."""
    with open_job_context() as context, open_promotion_log(context.workspace, name) as promotion_log:
        previous = promotion_log.champion
        registered_numbers = {int(version.version) for version in list_versions(context.workspace, name)}
        number = find_rollback_target(promotion_log.records, registered_numbers - {previous})
        if number is None:
            raise UserError(f"{name} has no earlier champion that is still registered.")
        release = _load_valid_release(context, promotion_log, resolve_version(context.workspace, f"{name}/{number}"))
        _switch_champion(context, promotion_log, release, "rolled back", None, {})
    return RollbackResult(name, number, previous)


def run_promotion(context: JobContext, version: ResolvedVersion, force: bool = False) -> PromotionResult:
    """Make `version` the champion (the served version) if it passes the quality checks, and log the decision.

    A rejection raises `PromotionRejectedError`. With `force`, failed quality checks do not cause a rejection.
    """
    with open_promotion_log(context.workspace, version.name) as promotion_log:
        release = _load_valid_release(context, promotion_log, version)
        served_snapshot = _find_newest_served_snapshot(context, promotion_log)
        if promotion_log.champion == version.number:  # an alias that was moved in MLflow can have a stale index
            _refresh_stale_index(context, release, served_snapshot)
            logger.info(f"{version} is the champion already")
            return PromotionResult(version.name, version.number)
        if data_loss := _describe_data_loss(context, release, served_snapshot):
            raise _record_rejection(promotion_log, version, f"its index is not complete: {data_loss}.", {})
        try:
            champion = None
            if promotion_log.champion:
                champion = resolve_version(context.workspace, f"{version.name}/{promotion_log.champion}")
            result = evaluate_gate(context, release, champion)
        except (UserError, FileNotFoundError) as error:  # as when the champion's own files are damaged
            if not force:
                raise
            result = GateResult([f"it could not be evaluated: {error}"])
        reason = "; ".join(result.failed_checks) or result.summary
        if result.failed_checks and not force:
            raise _record_rejection(promotion_log, version, f"{reason}. --force overrides this.", result.report)
        action: PromotionAction = "forced" if result.failed_checks else "promoted"
        _switch_champion(context, promotion_log, release, action, reason, result.report)
    logger.info(f"{version} is the champion{', although' if result.failed_checks else ':'} {reason}")
    return PromotionResult(version.name, version.number, **result.report)


def _load_valid_release(context: JobContext, promotion_log: PromotionLog, version: ResolvedVersion) -> Release:
    """Return `version` with its search index, after checking the index files and the model's output.

    Each tower must reproduce the reference embeddings that were saved with it. If a check fails, record the rejection
    and raise `PromotionRejectedError`, even for a forced promotion.
    """
    from crossray.model.serialization import load_reranker

    try:
        release = Release.from_version(context.workspace, version)
        release.validate_snapshot()
        load_reranker(version.directory)
        for modality in MODALITIES:  # a new encoder for each, so that only one tower is in memory
            release.load_encoder().get_tower(modality)
    except (UserError, FileNotFoundError, SafetensorError) as error:
        require_readable(version.directory)
        require_readable(context.workspace.get_snapshots_directory(version.name, version.number))
        raise _record_rejection(promotion_log, version, str(error), {}) from None
    return release


def _record_rejection(
    promotion_log: PromotionLog, version: ResolvedVersion, reason: str, report: dict[str, Any]
) -> PromotionRejectedError:
    """Record that `version` was rejected for `reason`, and return the error to raise."""
    promotion_log.record_decision("refused", version.number, reason, report)
    error_report = {"name": version.name, "champion": promotion_log.champion, **report}
    return PromotionRejectedError(f"{version} is refused: {reason}", error_report)


def _find_newest_served_snapshot(context: JobContext, promotion_log: PromotionLog) -> Snapshot | None:
    """Return the index snapshot with the newest data among all versions that were ever served, or None."""
    champions = {record.version for record in promotion_log.records if record.changed_champion}
    return Snapshot.find_newest(context.workspace.get_collection_directory(promotion_log.name), champions)


def _describe_data_loss(context: JobContext, release: Release, served_snapshot: Snapshot | None) -> str | None:
    """Return an error clause if replacing the index `served_snapshot` by that of `release` would lose data.

    Data is lost if an attribute disappears or changes type, or if over `index.max_drop` of the items are missing.
    Return None otherwise, and also if `release` has the older index, because promotion refreshes that one.
    """
    manifest, max_drop = release.snapshot.manifest, context.settings.index.max_drop
    if not served_snapshot or served_snapshot.manifest.as_of > manifest.as_of or max_drop >= 1:
        return None
    lost_attributes = dict(served_snapshot.manifest.inputs.attributes.items() - manifest.inputs.attributes.items())
    if lost_attributes:
        return (
            f"clients would lose the attribute {min(lost_attributes)!r} or see its type change; if that is intended, "
            "add --allow-drop"
        )
    ids = release.snapshot.read_items(["id"])["id"]
    return describe_excessive_drop(served_snapshot, ids, Tombstones.from_file(release.tombstones_file), max_drop)


def _switch_champion(
    context: JobContext,
    promotion_log: PromotionLog,
    release: Release,
    action: PromotionAction,
    reason: str | None,
    report: dict[str, Any],
) -> None:
    """Update the index of `release` to the newest served data, and make its version the served one (champion).

    The current champion's index is locked meanwhile, so that a concurrent refresh of it is not lost.
    """
    with acquire_lock(context.workspace.get_snapshots_directory(promotion_log.name, promotion_log.champion or 0)):
        try:
            _refresh_stale_index(context, release, _find_newest_served_snapshot(context, promotion_log))
        except (CrossrayError, OSError) as error:
            if action != "rolled back":  # a rollback must succeed even if the refresh fails
                raise
            reason = f"its index could not be brought up to date: {error}"
            logger.warning(
                f"{release.version} has older data, as {reason}. `crossray promote {release.version}` tries again"
            )
        promotion_log.record_decision(action, release.version.number, reason, report)


def _refresh_stale_index(context: JobContext, release: Release, served_snapshot: Snapshot | None) -> None:
    """Rebuild the index of `release` from the data and settings of the index `served_snapshot`, if that is newer."""
    if not (served_snapshot and release.snapshot.is_staler_than(served_snapshot)):
        return
    manifest = served_snapshot.manifest
    dataset_directory = context.workspace.lock_dataset_directory(manifest.dataset_key)
    if not is_complete(dataset_directory):
        raise UserError(
            f"The index of {release.version} is older than the one being served, whose dataset is no longer in the "
            f"workspace; first run `crossray index {release.version} DATA`."
        )
    logger.info(f"Bringing the index of {release.version} up to date")
    settings = IndexSettings(list(manifest.inputs.attributes), max_drop=1, **asdict(manifest.inputs.parameters))
    dataset = Dataset.open(dataset_directory)
    refresh_snapshot(context.replace_settings(index=settings), release.version, dataset, manifest.as_of)
