"""Run a training job on Ray Train, and forward its workers' events to the log, the progress bar and MLflow.

Events travel through a queue actor. `ray.train.report` and `UserCallback` cannot carry a metric for every step: a
report blocks all ranks until the controller's next poll, and the callback runs in the controller, not in the driver.
"""

import logging
import tempfile
import time
import uuid
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any

import ray
from ray.exceptions import RayError
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from crossray.errors import WorkerLostError
from crossray.logs import is_verbose
from crossray.progress import ProgressCallback, track_progress
from crossray.registry.runs import TrackingRun
from crossray_cluster.local import LOOPBACK_COLLECTIVE_VARIABLES
from crossray_cluster.ray_compat import create_file_store_torch_config
from crossray_cluster.resources import ClusterResources
from crossray_cluster.runtime import shared_runtime
from crossray_cluster.session import RaySession
from crossray_jobs.pipelines.train.data_config import DATASET_NAME, PerRankDataConfig
from crossray_jobs.pipelines.train.worker_config import WorkerConfig

# On any thread but the main one, glibc maps each large tensor again, and a step then spends a tenth of its time in page
# faults. A single arena that keeps its memory avoids that.
CPU_ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
_CPU_THREADS_PER_LOADER = 4
_POLL_INTERVAL_SECONDS = 0.5
_FLUSH_INTERVAL_SECONDS = 5
_CANCEL_TIMEOUT_SECONDS = 3

logger = logging.getLogger(__name__)


def run_training(session: RaySession, config: WorkerConfig, run: TrackingRun) -> dict[str, Any]:
    """Train as `config` specifies, log the metrics to `run`, and return the best epoch's validation metrics.

    The checkpoints stay in `config.run_directory`, so a second call resumes.
    """
    shared_runtime.silence_logger("ray.train")
    return session.retry_on_worker_loss(lambda is_retry: _run_attempt(session, config, run))


def _run_attempt(session: RaySession, config: WorkerConfig, run: TrackingRun) -> dict[str, Any]:
    """Run one worker group, sized for the cluster's current resources. Raise `WorkerLostError` if a worker fails."""
    resources = session.wait_for_workers(config.resources.workers)
    worker_count = config.resources.workers or resources.gpu_count or resources.node_count
    if not session.is_embedded:
        logger.info(f"Training on {worker_count} workers; the cluster has {resources.node_count} nodes for them")
    driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    events = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": driver_node})
    with tempfile.TemporaryDirectory(prefix="crossray-", ignore_cleanup_errors=True) as scratch_directory:
        trainer = _build_ray_trainer(session, config, resources, worker_count, events, Path(scratch_directory))
        monitor = _TrainingMonitor(_fit_in_background(trainer), events, run, config.batch_sampler.step_count)
        try:
            return monitor.wait_for_result()
        finally:
            monitor.stop_training()


def _build_ray_trainer(
    session: RaySession,
    config: WorkerConfig,
    resources: ClusterResources,
    worker_count: int,
    events: Queue,
    scratch_directory: Path,
) -> TorchTrainer:
    """Return a trainer with `worker_count` workers, which stores Ray Train's files in `scratch_directory`."""
    use_gpu, config_reference = bool(resources.gpu_count), ray.put(config)
    thread_count = resources.compute_threads_per_process(worker_count)
    loaders_per_rank = thread_count if use_gpu else max(1, thread_count // _CPU_THREADS_PER_LOADER)
    backend = "nccl" if use_gpu else "gloo"
    worker_variables = {} if use_gpu else dict(CPU_ALLOCATOR)
    if session.is_embedded:
        torch_config = create_file_store_torch_config(backend, scratch_directory)
        worker_variables |= LOOPBACK_COLLECTIVE_VARIABLES
    else:
        torch_config = TorchConfig(backend)
    return TorchTrainer(
        _train_on_worker,
        train_loop_config={
            "config_reference": config_reference,
            "events": events,
            "thread_count": thread_count,
            "log_level": "INFO" if is_verbose() else "ERROR",
        },
        torch_config=torch_config,
        scaling_config=ScalingConfig(
            num_workers=worker_count,
            use_gpu=use_gpu,
            resources_per_worker={
                "CPU": resources.compute_cpus_per_process(worker_count),
                **({"GPU": 1} if use_gpu else {}),
            },
            placement_strategy="PACK" if use_gpu else "SPREAD",
        ),
        datasets={DATASET_NAME: session.create_index_dataset(config.batch_sampler.step_count)},
        dataset_config=PerRankDataConfig(config_reference, loaders_per_rank, session.get_runtime_env()),
        run_config=_build_run_config(scratch_directory, session.get_runtime_env(worker_variables)),
    )


def _build_run_config(scratch_directory: Path, worker_runtime_env: dict[str, Any] | None) -> RunConfig:
    """Return a `RunConfig` without retries, which `RaySession.retry_on_worker_loss` performs instead."""
    # The options are dicts because type checkers resolve these two classes to their Ray Train v1 signatures.
    failure_limits: dict[str, Any] = {"max_failures": 0, "controller_failure_limit": 0, "max_preemption_failures": 0}
    options: dict[str, Any] = {
        "name": f"attempt-{uuid.uuid4().hex}",
        "storage_path": str(scratch_directory),
        "worker_runtime_env": worker_runtime_env,
        "failure_config": FailureConfig(**failure_limits),
        "logging_config": LoggingConfig("INFO" if is_verbose() else "CRITICAL"),
    }
    return RunConfig(**options)


def _train_on_worker(arguments: dict[str, Any]) -> None:
    """Call `worker.train_on_worker(**arguments)`. Ray Train runs this function on each worker."""
    from crossray_jobs.pipelines.train.worker import train_on_worker  # the driver and controller need no transformers

    train_on_worker(**arguments)


def _fit_in_background(trainer: TorchTrainer) -> Future[Any]:
    """Call `trainer.fit` on a daemon thread, and return a future for the result.

    On the main thread, `fit` would replace the Ctrl-C handler with one that exits with code 0.
    """
    future: Future[Any] = Future()

    def run_fit() -> None:
        try:
            future.set_result(trainer.fit())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run_fit, daemon=True).start()
    return future


class _TrainingMonitor:
    """Handles the events of one worker group in the driver, until `fit_future` completes."""

    def __init__(self, fit_future: Future[Any], events: Queue, run: TrackingRun, step_count: int) -> None:
        self._fit_future, self._events, self._run, self._step_count = fit_future, events, run, step_count
        self._leader: Any = None  # the actor handle of rank 0
        self._best_metrics: dict[str, Any] = {}
        self._loss_label = ""

    def wait_for_result(self) -> dict[str, Any]:
        """Return the best epoch's validation metrics, or raise the error that ended the training."""
        last_flush_time, is_finished = time.monotonic(), False
        with track_progress("Training", self._step_count, "steps") as report_progress:
            while not is_finished:
                is_finished = bool(wait([self._fit_future], timeout=_POLL_INTERVAL_SECONDS).done)
                for step, event in self._events.get_nowait_batch(self._events.size()):
                    self._handle_event(step, event, report_progress)
                if time.monotonic() - last_flush_time >= _FLUSH_INTERVAL_SECONDS:
                    self._run.flush_in_background()
                    last_flush_time = time.monotonic()
            if failure := self._fit_future.exception():
                raise WorkerLostError(_describe_failure(failure)) from failure
        return self._best_metrics

    def stop_training(self) -> None:
        """Stop the queue, and the workers if they still run, since Ray may outlive this call.

        Ray Train has no public way to abort a run, but it stops all workers when one dies. A rank 0 that has not
        reported its handle yet fails at its first event instead.
        """
        is_running = not self._fit_future.done()
        if is_running and self._leader is None:
            with suppress(RayError):
                for _, event in self._events.get_nowait_batch(self._events.size()):
                    self._leader = event.get("leader", self._leader)
        self._events.shutdown(force=True)
        if is_running and self._leader is not None:
            ray.kill(self._leader)
            wait([self._fit_future], timeout=_CANCEL_TIMEOUT_SECONDS)

    def _handle_event(self, step: int, event: dict[str, Any], report_progress: ProgressCallback) -> None:
        """Apply one `event` that rank 0 sent at `step`: show the progress, log its metrics, or raise its error."""
        if "leader" in event:
            self._leader = event["leader"]
            return
        if "loss" in event:
            self._loss_label = f"loss {event['loss']:.3f}"
        report_progress(step, self._loss_label)
        if "error" in event:
            raise event["error"]
        if "resumed" in event:
            logger.info(f"Resuming at step {step:,} of {self._step_count:,}")
            return
        if "validation" in event:
            prefix = f"After epoch {event['epoch']}" if event["epoch"] else "Before training"
            logger.info(f"{prefix}: validation mean recall {event['validation']['mean_recall']:.2f}")
        self._best_metrics = event.get("best", self._best_metrics)
        self._run.log_metrics(step, event)


def _describe_failure(failure: BaseException) -> str:
    """Return Ray Train's message for `failure`, followed by the remedy."""
    memory_hint = "Set a smaller resources.chunk_size. " if "memory" in str(failure).lower() else ""
    return f"{str(failure).strip()}\n{memory_hint}The same command resumes from the last checkpoint."
