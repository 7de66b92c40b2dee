"""The promotion log: who made which version the champion, when, and with which metrics.

Each decision is a run in the MLflow experiment `NAME/decisions`.
"""

from __future__ import annotations

import getpass
import json
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal

from crossray.errors import UserError
from crossray.registry.client import (
    get_artifact_destination,
    get_mlflow_client,
    get_or_create_experiment,
    iterate_search_results,
    wait_for_registry,
)
from crossray.registry.versions import CHAMPION_ALIAS, get_champion_version, require_versions
from crossray.serialization import RecordSerializer
from crossray.storage import acquire_lock, verify_locks, write_directory
from crossray.workspace import Workspace

if TYPE_CHECKING:
    from mlflow.entities import Run, RunInfo

PromotionAction = Literal["promoted", "forced", "refused", "rolled back", "moved in MLflow"]

_DECISION_TAG = "crossray.decision"
_USER_TAG = "mlflow.user"
_REPORT_FILE = "gate.json"
_MAX_REASON_LENGTH = 600  # a tag holds 8,000 characters, and JSON may escape one character as twelve
_LOGGED_METRICS = ("items", "mean_recall", "baseline_mean_recall", "gain")


@dataclass(frozen=True)
class PromotionRecord:
    """One decision in the promotion log of a model."""

    number: int  # its position in the log, from 1
    action: PromotionAction
    version: int
    previous_champion: int | None
    reason: str | None
    user: str | None  # None if the alias was moved in MLflow
    timestamp: str  # ISO 8601, in UTC
    metrics: dict[str, float]

    @property
    def changed_champion(self) -> bool:
        """Whether this decision made `version` the champion (the served version), as all but a rejection do."""
        return self.action != "refused"


PROMOTION_RECORD_SERIALIZER = RecordSerializer(
    PromotionRecord,
    number="number",
    action="action",
    version="version",
    previous="previous_champion",
    reason="reason",
    who="user",
    when="timestamp",
    figures="metrics",
)


def list_promotions(workspace: Workspace, name: str) -> list[PromotionRecord]:
    """Return the promotions, rejections and rollbacks of the model `name` that took effect, oldest first."""
    champion = get_champion_version(workspace, name)
    return [_parse_record(run) for run in _list_decision_runs(workspace, name) if _took_effect(run, champion)]


def list_champions(records: list[PromotionRecord]) -> list[int]:
    """Return the champions (served versions) in `records`, oldest first, except those undone by a rollback."""
    champions: list[int] = []
    for record in records:
        if record.action == "rolled back":
            del champions[-1:]
            while champions and champions[-1] != record.version:
                champions.pop()
        elif record.changed_champion:
            champions.append(record.version)
    return champions


def find_rollback_target(records: list[PromotionRecord], eligible_versions: Container[int]) -> int | None:
    """Return the most recent former champion (served version) in `records` among `eligible_versions`, or None."""
    former_champions = list_champions(records)[:-1]
    return next((version for version in reversed(former_champions) if version in eligible_versions), None)


@dataclass
class PromotionLog:
    """The promotion log of the model `name`, locked for writing. Get it from `open_promotion_log`."""

    workspace: Workspace
    name: str
    champion: int | None
    records: list[PromotionRecord]

    def record_decision(
        self, action: PromotionAction, version: int, reason: str | None = None, report: Mapping[str, Any] = {}
    ) -> None:
        """Append `action` on `version` to the log, with its `reason` and the gate's `report`.

        A promotion or a rollback also moves the champion alias, which commits the decision: if the process is killed
        here, the decision counts only if the alias has moved.
        """
        wait_for_registry(self.workspace)
        client = get_mlflow_client(self.workspace)
        run_info = self._create_run(action, version, reason)
        self._log_report(run_info, report)
        if action not in ("refused", "moved in MLflow"):
            if get_champion_version(self.workspace, self.name) != self.champion:
                client.set_terminated(run_info.run_id, "KILLED")
                raise UserError(f"The champion of {self.name} was changed in MLflow meanwhile; run the command again.")
            verify_locks()
            client.set_registered_model_alias(self.name, CHAMPION_ALIAS, str(version))
            self.champion = version
        client.set_terminated(run_info.run_id)
        self.records.append(_parse_record(client.get_run(run_info.run_id)))

    def _create_run(self, action: PromotionAction, version: int, reason: str | None) -> RunInfo:
        """Create the MLflow run that records `action`, such as a promotion, on `version`, and return its `RunInfo`."""
        is_external = action == "moved in MLflow"
        decision = {
            "number": self.records[-1].number + 1 if self.records else 1,
            "action": action,
            "version": version,
            "previous": _find_last_champion(self.records) if is_external else self.champion,
            "reason": reason and reason[:_MAX_REASON_LENGTH],
        }
        tags = {_DECISION_TAG: json.dumps(decision)}
        if not is_external:
            tags[_USER_TAG] = getpass.getuser()
        experiment_id = get_or_create_experiment(self.workspace, _get_experiment_name(self.name))
        client = get_mlflow_client(self.workspace)
        return client.create_run(experiment_id, tags=tags, run_name=f"{action}: version {version}").info

    def _log_report(self, run_info: RunInfo, report: Mapping[str, Any]) -> None:
        """Log the main values of `report` as the run's metrics, and all of `report` as an artifact."""
        if not report:
            return
        client = get_mlflow_client(self.workspace)
        for metric in _LOGGED_METRICS:
            if report.get(metric) is not None:
                client.log_metric(run_info.run_id, metric, report[metric])
        if destination := get_artifact_destination(self.workspace, self.name, run_info.artifact_uri):
            with write_directory(destination) as local_directory:
                (local_directory / _REPORT_FILE).write_text(json.dumps(dict(report), indent=2))
        else:
            client.log_dict(run_info.run_id, dict(report), _REPORT_FILE)


@contextmanager
def open_promotion_log(workspace: Workspace, name: str) -> Iterator[PromotionLog]:
    """Lock the promotion log of the model `name`, bring it up to date, and yield it.

    MLflow's aliases have neither compare-and-set nor a history, so the lock and the log provide both. The runs of
    killed processes are closed, and a move of the alias in MLflow is recorded.
    """
    require_versions(workspace, name)
    with acquire_lock(workspace.root / "promotions" / name):
        champion = get_champion_version(workspace, name)
        for run in _list_decision_runs(workspace, name):
            if run.info.status == "RUNNING":
                status = "FINISHED" if _took_effect(run, champion) else "KILLED"
                get_mlflow_client(workspace).set_terminated(run.info.run_id, status)
        log = PromotionLog(workspace, name, champion, list_promotions(workspace, name))
        if champion and champion != _find_last_champion(log.records):
            log.record_decision("moved in MLflow", champion)
        yield log


def _get_experiment_name(name: str) -> str:
    """Return the name of the MLflow experiment that holds the promotion log of the model `name`."""
    return f"{name}/decisions"


def _find_last_champion(records: list[PromotionRecord]) -> int | None:
    """Return the version that `records` last made the champion (the served version), or None if there is none."""
    return next((record.version for record in reversed(records) if record.changed_champion), None)


def _list_decision_runs(workspace: Workspace, name: str) -> list[Run]:
    """Return the MLflow runs of all promotions, rejections and rollbacks of the model `name`, oldest first."""
    client = get_mlflow_client(workspace)
    experiment = client.get_experiment_by_name(_get_experiment_name(name))
    runs = iterate_search_results(client.search_runs, [experiment.experiment_id]) if experiment else ()
    return sorted((run for run in runs if _DECISION_TAG in run.data.tags), key=lambda run: _parse_record(run).number)


def _took_effect(run: Run, champion: int | None) -> bool:
    """Return whether the promotion decision `run` finished, or is unfinished but made its version `champion`."""
    record = _parse_record(run)
    has_moved_alias = record.changed_champion and record.version == champion
    return bool(run.info.status == "FINISHED" or (run.info.status == "RUNNING" and has_moved_alias))


def _parse_record(run: Run) -> PromotionRecord:
    """Return the promotion decision that the MLflow `run` stores in its tags, start time and metrics."""
    timestamp = datetime.fromtimestamp(run.info.start_time / 1000, UTC).isoformat(timespec="seconds")
    metadata = {"who": run.data.tags.get(_USER_TAG), "when": timestamp, "figures": run.data.metrics}
    return PROMOTION_RECORD_SERIALIZER.deserialize(json.loads(run.data.tags[_DECISION_TAG]) | metadata)
