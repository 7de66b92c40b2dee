"""Replacements for Ray Serve, so that the service's real routes, encoders and controller run in the test process."""

import asyncio
import pickle
from types import SimpleNamespace

import pytest
import torch
from ray import serve

from crossray_cluster.resources import ClusterResources
from crossray_serve.api.app import create_app
from crossray_serve.controller import rollout
from crossray_serve.deployments import encoder
from crossray_serve.metrics import Metrics
from crossray_serve.routing.router import ReleaseRouter
from crossray_serve.routing.routing_state import INGRESS_NAME, ReleaseDeployment, RoutingState
from crossray_serve.settings import ServingSettings


class InProcessHandle:
    """A deployment handle that calls `replica` directly. Like Ray, it pickles the arguments and the result."""

    def __init__(self, replica):
        self._replica = replica

    def __getattr__(self, method_name):
        async def call_method(*arguments):
            result = await getattr(self._replica, method_name)(*pickle.loads(pickle.dumps(arguments)))
            return pickle.loads(pickle.dumps(result))

        return SimpleNamespace(remote=call_method)


def _batch_individually(**_):
    """Replace `serve.batch`, which works only inside a replica, with a decorator that makes batches of one."""

    def decorate(function):
        async def call_with_one_input(value):
            return (await function([value]))[0]

        return call_with_one_input

    return decorate


def create_encoder_replica(release, modality):
    """Return a real `EncoderDeployment` for `release` on the CPU, without starting Ray."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "configure_replica", lambda: None)
        patch.setattr(encoder, "get_assigned_device", lambda: "cpu")
        patch.setattr(serve, "batch", _batch_individually)
        return encoder.EncoderDeployment(release, modality, torch.get_num_threads(), 1, 32, [])


def create_in_process_app(release, metadata, policy):
    """Return the HTTP application for `release` under the access `policy`, with encoders in this process."""
    deployment = ReleaseDeployment.from_release(release, ServingSettings())
    handles = {
        application_name: InProcessHandle(create_encoder_replica(release, modality))
        for modality, application_name in deployment.encoder_applications.items()
    }
    metrics = Metrics()
    router = ReleaseRouter(metrics, queue_seconds=30)
    state = RoutingState(1, deployment, data_timestamp=release.snapshot.manifest.as_of, metadata=metadata)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serve, "get_deployment_handle", lambda _, application_name: handles[application_name])
        asyncio.run(router.apply_state(RoutingState.from_json(state.to_json())))
    return create_app(router, metrics, policy)


class FakeStateStore:
    """A `RoutingStateStore` in memory. A test may set `data` to simulate a lost or corrupt state."""

    data = None

    def start_actor(self):
        pass

    def write_state(self, state):
        self.data = state.to_json()

    def read_state(self):
        return RoutingState() if self.data is None else RoutingState.from_json(self.data)


class FakeServe:
    """Simulates Ray Serve for `RolloutController`, on a cluster where the ingress of `service_name` is running.

    Attributes:
        release_applications: The status of each encoder and shard application, by name.
        events: "start", "switch" or "delete" for each application started, state broadcast or application deleted.
        ingress_state: The last routing state that the ingress accepted.
        start_error: If set, new applications fail with this message.
        rejected_broadcast_count: How many of the next broadcasts raise.
    """

    def __init__(self, monkeypatch, service_name):
        self.release_applications = {}
        self.events = []
        self.store = FakeStateStore()
        self.ingress_state = None
        self.start_error = None
        self.rejected_broadcast_count = 0
        self._front_application = {service_name: self._build_status(INGRESS_NAME, None)}
        monkeypatch.setattr(serve, "run_many", self._run_applications)
        monkeypatch.setattr(serve, "status", self._get_status)
        monkeypatch.setattr(rollout, "_STATE_RECOVERY_SECONDS", 0)
        monkeypatch.setattr(rollout, "RoutingStateStore", lambda _: self.store)
        monkeypatch.setattr(rollout, "get_cluster_resources", lambda _: ClusterResources(1, 2, 0))
        monkeypatch.setattr(
            rollout, "get_threadsafe_handle", lambda *_: SimpleNamespace(broadcast=self._broadcast_state)
        )
        monkeypatch.setattr(rollout, "delete_application_in_background", self._delete_application)

    @staticmethod
    def _build_status(deployment_name, error):
        traceback = f"Traceback (most recent call last):\nRuntimeError: {error}" if error else ""
        deployment = SimpleNamespace(message=traceback, replica_states={} if error else {"RUNNING": 1})
        status = "DEPLOY_FAILED" if error else "RUNNING"
        return SimpleNamespace(status=status, message="", deployments={deployment_name: deployment})

    def _get_status(self):
        return SimpleNamespace(applications=self._front_application | self.release_applications)

    def _run_applications(self, targets, wait_for_applications_running):
        for target in targets:
            deployment_name = target.name.rpartition("-")[2]
            self.release_applications[target.name] = self._build_status(deployment_name, self.start_error)
            self.events.append("start")

    def _delete_application(self, name):
        del self.release_applications[name]
        self.events.append("delete")

    def _broadcast_state(self, method_name, serialized_state):
        if self.rejected_broadcast_count:
            self.rejected_broadcast_count -= 1
            raise TimeoutError("The ingress did not respond.")
        self.ingress_state = RoutingState.from_json(serialized_state)
        self.events.append("switch")
        return SimpleNamespace(results=lambda timeout_s: [None])
