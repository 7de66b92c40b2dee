"""Builds the Ray Serve applications of one release, and sizes them for the cluster."""

from typing import Any

from ray import serve

from crossray.errors import UserError
from crossray.modality import MODALITIES, Modality
from crossray_cluster.resources import ClusterResources
from crossray_serve.deployments.encoder import EncoderDeployment
from crossray_serve.deployments.shard import ShardDeployment
from crossray_serve.routing.routing_state import ENCODER_NAMES, SHARD_NAME, ReleaseDeployment
from crossray_serve.settings import ServingSettings

LOGGING_CONFIG = {"log_level": "WARNING", "enable_access_log": False}
_REPLICA_OPTIONS = {"logging_config": LOGGING_CONFIG, "max_constructor_retry_count": 2, "health_check_period_s": 5}
_MAX_THREAD_COUNT = 4
_ONGOING_BATCHES_PER_REPLICA = 4
_QUEUED_BATCHES_PER_REPLICA = 8
_ENCODERS_DURING_ROLLOUT = 2 * len(MODALITIES)  # those of the active release and of the next one


def build_run_targets(
    deployment: ReleaseDeployment,
    settings: ServingSettings,
    resources: ClusterResources,
    replica_counts: dict[Modality, int],
) -> list[serve.RunTarget]:
    """Return the encoder and shard applications of `deployment`, for `serve.run_many`.

    Each encoder starts with its number in `replica_counts`, so that it can take over the current load.
    """
    release, shard_names = deployment.release, deployment.shard_applications
    # Each encoder gets half of a node: torch's threads spin at barriers, and stall if the other takes their cores.
    thread_count = max(1, min(resources.cores_per_node // len(MODALITIES), _MAX_THREAD_COUNT))
    applications = {}
    for modality, name in deployment.encoder_applications.items():
        options = build_encoder_options(settings, resources, thread_count, replica_counts.get(modality, 0))
        # OpenVINO's threads do not spin, so the text encoder's int8 graph can use more than half.
        int8_thread_count = min(resources.cores_per_node, _MAX_THREAD_COUNT) if modality == "text" else thread_count
        applications[name] = serve.deployment(EncoderDeployment, name=ENCODER_NAMES[modality], **options).bind(
            release, modality, thread_count, int8_thread_count, settings.max_batch_size, shard_names
        )
    for shard_index, name in enumerate(shard_names):
        actor_options = {"num_cpus": 0, "memory": release.snapshot.memory_bytes // len(shard_names)}
        options = {"num_replicas": settings.shard_replicas, "ray_actor_options": actor_options, **_REPLICA_OPTIONS}
        applications[name] = serve.deployment(ShardDeployment, name=SHARD_NAME, **options).bind(release, shard_index)
    return [serve.RunTarget(application, name, route_prefix=None) for name, application in applications.items()]


def build_encoder_options(
    settings: ServingSettings, resources: ClusterResources, thread_count: int, current_replica_count: int
) -> dict[str, Any]:
    """Return the options of `serve.deployment` for an encoder whose replicas each use `thread_count` threads.

    At its maximum size, a release reserves half of the cluster, so that the next release can load next to it.
    Raises `UserError` if `settings.min_replicas` does not fit in that half.
    """
    gpus_per_replica = settings.gpus_per_replica if resources.gpu_count else 0
    max_core_count = resources.max_node_count * resources.cores_per_node
    replicas_per_node = max(1, resources.cores_per_node // thread_count)
    # With a limit on replicas per node, the autoscaler adds a node once an encoder's threads fill the existing ones.
    scales_by_node = resources.autoscales and resources.max_node_count > 1 and not gpus_per_replica

    if gpus_per_replica:
        capacity = resources.max_gpu_count * int(1 / gpus_per_replica) // _ENCODERS_DURING_ROLLOUT
    elif scales_by_node:
        capacity = resources.max_node_count * replicas_per_node
    else:
        capacity = max(2, max_core_count // thread_count)
    max_replicas = max(settings.min_replicas, settings.max_replicas or capacity)
    if (gpus_per_replica or scales_by_node) and resources.has_known_limits:
        if settings.min_replicas > capacity:
            raise UserError(
                f"serving.min_replicas={settings.min_replicas} exceeds the {capacity} replicas of each encoder that "
                "fit the cluster with two releases loaded; lower it, or on GPUs, serving.gpus_per_replica."
            )
        max_replicas = min(max_replicas, capacity)

    cores_per_replica = (
        resources.cores_per_node / replicas_per_node if scales_by_node else max_core_count / max_replicas
    )
    reserved_cpus = cores_per_replica / _ENCODERS_DURING_ROLLOUT
    return {
        "autoscaling_config": {
            "min_replicas": settings.min_replicas,
            "initial_replicas": min(max_replicas, max(settings.min_replicas, current_replica_count)),
            "max_replicas": max_replicas,
            "target_ongoing_requests": settings.target_ongoing_requests,
            "upscale_delay_s": settings.upscale_delay_s,
            "downscale_delay_s": settings.downscale_delay_s,
            "look_back_period_s": 15,
        },
        "max_ongoing_requests": _ONGOING_BATCHES_PER_REPLICA * settings.max_batch_size,
        "max_queued_requests": _QUEUED_BATCHES_PER_REPLICA * settings.max_batch_size * max_replicas,
        "ray_actor_options": {"num_cpus": min(1, int(1000 * reserved_cpus) / 1000), "num_gpus": gpus_per_replica},
        **({"max_replicas_per_node": replicas_per_node} if scales_by_node else {}),
        **_REPLICA_OPTIONS,
    }
