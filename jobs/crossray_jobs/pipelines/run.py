"""Runs all stages from input data to a champion with a current index, and skips those that are already done."""

import logging
import time
from dataclasses import dataclass, replace
from typing import Unpack

from crossray.data.dataset import Dataset
from crossray.errors import PromotionRejectedError, UserError
from crossray.registry.client import wait_for_registry
from crossray.registry.references import ResolvedVersion, resolve_version
from crossray.registry.versions import get_champion_version
from crossray.release.history import list_promotions
from crossray.release.release import Release
from crossray_jobs.context import JobContext, open_job_context
from crossray_jobs.options import RunOptions
from crossray_jobs.pipelines.index import refresh_snapshot, select_attributes
from crossray_jobs.pipelines.promote import run_promotion
from crossray_jobs.pipelines.result import PipelineResult
from crossray_jobs.pipelines.tables import DataSource
from crossray_jobs.pipelines.train.driver import load_training_dataset, train_and_register
from crossray_jobs.settings_loading import SettingsSource

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult(PipelineResult):
    """The release that a service of the model `name` serves: the champion's version and its latest snapshot."""

    name: str
    version: int
    snapshot: int
    champion: int


def run_pipeline(
    data: DataSource,
    *,
    name: str,
    allow_stale_index: bool = False,
    settings: SettingsSource = None,
    **options: Unpack[RunOptions],
) -> RunResult:
    """Train a version of the model `name` on `data`, index `data` with it and promote it, like `run --no-serve`.

    If the gate rejects the version, the current champion stays and indexes `data`. If there is no champion yet, the
    pretrained base becomes the champion. With `allow_stale_index`, a current champion whose index rejects `data`
    keeps its index, and the error is logged instead of raised.
    """
    with open_job_context(settings, options, RunOptions) as context:
        read_time = time.time()
        dataset = load_training_dataset(context, name, data)
        select_attributes(None, dataset, context.settings.index)  # a mistyped attribute fails before training
        if context.settings.training.epochs and not dataset.select_paired_items():
            logger.warning("No image has a caption, so the base model is served without fine-tuning")
            context = _disable_training(context)
        version = _train_and_promote(context, name, dataset, read_time)
        champion = resolve_version(context.workspace, name)
        if champion != version:
            logger.info(f"{champion} stays the champion")
            try:
                _index_dataset(context, champion, dataset, read_time)
            except UserError as error:
                if not allow_stale_index:
                    raise
                logger.warning(str(error))
        release = Release.from_reference(context.workspace, name)
    return RunResult(name, release.version.number, release.snapshot.number, champion=release.version.number)


def _train_and_promote(context: JobContext, name: str, dataset: Dataset, read_time: float) -> ResolvedVersion:
    """Train a version of `name` on `dataset`, index it, promote it if it passes the checks, and return it.

    If it is rejected and no version is served yet, the pretrained base is registered and returned instead, unless the
    run has custom towers or no epochs, which raises the rejection.
    """
    workspace, settings = context.workspace, context.settings
    version = resolve_version(workspace, f"{name}/{train_and_register(context, name, dataset)}")
    _index_dataset(context, version, dataset, read_time)
    promotions = list_promotions(workspace, name)
    was_champion = any(record.version == version.number and record.changed_champion for record in promotions)
    if was_champion and get_champion_version(workspace, name):  # running the command again must not undo a rollback
        return version
    try:
        run_promotion(context, version)
    except PromotionRejectedError as rejection:
        if get_champion_version(workspace, name):
            logger.warning(str(rejection))
        elif settings.towers.image or settings.towers.text or not settings.training.epochs:
            raise
        else:
            logger.warning(f"{rejection}\nThe base model is served without fine-tuning instead")
            return _train_and_promote(_disable_training(context), name, dataset, read_time)
    return version


def _disable_training(context: JobContext) -> JobContext:
    """Return a copy of `context` with `training.epochs` set to 0, so that the base model is not fine-tuned."""
    return context.replace_settings(training=replace(context.settings.training, epochs=0))


def _index_dataset(context: JobContext, version: ResolvedVersion, dataset: Dataset, read_time: float) -> None:
    """Build or refresh the index of `version` from `dataset`, log the changes, and wait until MLflow is reachable."""
    _, changes = refresh_snapshot(context, version, dataset, read_time)
    logger.info(
        "Index: {items:,} items ({embedded:,} embedded, {reused:,} reused, {removed:,} removed)".format(**changes)
    )
    wait_for_registry(context.workspace)
