"""The MLflow run of a training job."""

import time
from collections.abc import Iterator, Mapping
from threading import Lock, Thread
from typing import Any

from mlflow.entities import Dataset, DatasetInput, Metric, Param
from mlflow.exceptions import MlflowException

from crossray.data.dataset import DatasetSummary
from crossray.logs import log_suppressed
from crossray.registry.client import get_mlflow_client, get_or_create_experiment
from crossray.registry.versions import RUN_KEY_TAG
from crossray.workspace import Workspace

_METRICS_PER_REQUEST = 1000


class TrackingRun:
    """The MLflow run with the run key `key` in the experiment of the model `name`. It buffers its metrics.

    The constructor reopens the run that has `key`, so a resumed job continues it. Otherwise it creates the run, and
    logs `settings` and `summary` as its parameters.
    """

    def __init__(
        self, workspace: Workspace, name: str, key: str, settings: Mapping[str, Any], summary: DatasetSummary
    ) -> None:
        """Reopen the MLflow run tagged with `key`, or create it and log `settings` and `summary` as parameters."""
        self._client = get_mlflow_client(workspace)
        self._pending_metrics: list[Metric] = []
        self._flush_thread, self._flush_lock = Thread(), Lock()
        experiment_id = get_or_create_experiment(workspace, name)
        existing_runs = self._client.search_runs([experiment_id], f"tags.`{RUN_KEY_TAG}` = '{key}'", max_results=1)
        run = existing_runs[0] if existing_runs else self._client.create_run(experiment_id, tags={RUN_KEY_TAG: key})
        self.id: str = run.info.run_id
        self._client.update_run(self.id, "RUNNING")
        if not run.data.params:
            self._log_parameters(name, settings, summary)

    def log_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Buffer `metrics` for `step` until the next flush. The keys of nested mappings are joined with dots."""
        timestamp_ms = int(time.time() * 1000)
        self._pending_metrics += [Metric(name, value, timestamp_ms, step) for name, value in _flatten_mapping(metrics)]

    def flush_in_background(self) -> None:
        """Send the buffered metrics in a thread. If MLflow is unreachable, they stay buffered for the next flush."""
        if not self._flush_thread.is_alive():
            self._flush_thread = Thread(target=self._try_flush_metrics, daemon=True)
            self._flush_thread.start()

    def finish(self, status: str) -> None:
        """Send the buffered metrics, and end the run with `status`: "FINISHED", "FAILED" or "KILLED"."""
        self._flush_metrics()
        self._client.set_terminated(self.id, status)

    def _log_parameters(self, name: str, settings: Mapping[str, Any], summary: DatasetSummary) -> None:
        """Log `settings` and the dataset's `summary` as parameters, and the dataset as the run's input `name`."""
        dataset = {"fingerprint": summary.fingerprint, "items": summary.item_count, "splits": summary.split_counts}
        parameters = [Param(key, str(value)) for key, value in _flatten_mapping({**settings, "dataset": dataset})]
        self._client.log_batch(self.id, params=parameters)
        self._client.log_inputs(self.id, [DatasetInput(Dataset(name, summary.fingerprint, "crossray", summary.source))])

    def _try_flush_metrics(self) -> None:
        """Send the buffered metrics to MLflow. On an MLflow error, log a warning and keep the unsent ones."""
        with log_suppressed("MLflow is not answering; training continues and buffers its metrics", MlflowException):
            self._flush_metrics()

    def _flush_metrics(self) -> None:
        """Send the buffered metrics to MLflow in batches, and remove each sent batch from the buffer."""
        with self._flush_lock:
            while batch := self._pending_metrics[:_METRICS_PER_REQUEST]:
                self._client.log_batch(self.id, batch)
                del self._pending_metrics[: len(batch)]


def _flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of the nested mapping `values`, each with its dotted name after `prefix`."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
