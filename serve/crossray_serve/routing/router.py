"""Assigns each request to the active release. A request keeps its release until it finishes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from crossray.errors import ServiceUnavailableError
from crossray_serve.metrics import Metrics
from crossray_serve.routing.release_client import ReleaseClient
from crossray_serve.routing.routing_state import ENCODER_NAMES, RoutingState

READY_TIMEOUT_SECONDS = 5
WARMUP_TIMEOUT_SECONDS = 60  # for the first call to a new release's encoders
DRAIN_TIMEOUT_SECONDS = 300  # for the requests that still use the previous release
_DRAIN_POLL_SECONDS = 0.05


class ReleaseRouter:
    """Holds one ingress replica's routing state and the client of its active release."""

    def __init__(self, metrics: Metrics, queue_seconds: float) -> None:
        self.state = RoutingState(sequence_number=-1)
        self.active_client: ReleaseClient | None = None
        self._metrics = metrics
        self._queue_seconds = queue_seconds
        self._draining_clients: list[ReleaseClient] = []
        self._switch_lock = asyncio.Lock()
        self._has_release = asyncio.Event()
        metrics.index_age.set_function(self._compute_index_age)

    async def apply_state(self, state: RoutingState) -> None:
        """Switch to `state` if it is newer than the current one, and wait until no request uses an earlier release."""
        async with self._switch_lock:
            # Each state arrives twice: from the controller's call, and from polling the state store.
            if state.sequence_number > self.state.sequence_number:
                await self._switch_state(state)
        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
        while any(client.active_request_count for client in self._draining_clients) and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._draining_clients.clear()

    @asynccontextmanager
    async def acquire_release(self, model: str | None = None) -> AsyncIterator[ReleaseClient]:
        """Yield the client of the active release, whose encoders keep running until the block ends.

        Raises `VersionMismatchError` if `model` pins another version, and `ServiceUnavailableError` if no release
        becomes active within `READY_TIMEOUT_SECONDS`.
        """
        if not self.active_client:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_release.wait(), READY_TIMEOUT_SECONDS)
        client = self.active_client
        if not client:
            raise ServiceUnavailableError("The service is starting.")
        client.validate_pin(model, self.state.metadata.aliases)
        client.active_request_count += 1
        try:
            yield client
        finally:
            client.active_request_count -= 1

    async def _switch_state(self, state: RoutingState) -> None:
        """Make `state` current and update the metrics. A new release is activated only if its encoders respond."""
        if state.deployment and (not self.active_client or self.active_client.deployment != state.deployment):
            client = await asyncio.to_thread(ReleaseClient, state.deployment, self._metrics, self._queue_seconds)
            await asyncio.wait_for(client.ping_encoders(), WARMUP_TIMEOUT_SECONDS)
            self._activate_client(client)
        self._metrics.load_failures.inc(max(0, state.load_failure_count - self.state.load_failure_count))
        for modality, replica_count in state.replica_counts.items():
            self._metrics.replicas.labels(ENCODER_NAMES[modality]).set(replica_count)
        self.state = state

    def _activate_client(self, client: ReleaseClient) -> None:
        """Route new requests to `client`, and keep the previous client until its requests have finished."""
        if self.active_client:
            self._draining_clients.append(self.active_client)
        self.active_client = client
        self._has_release.set()
        self._metrics.release_info.clear()
        self._metrics.release_info.labels(client.version_name, client.release.snapshot.number).set(1)
        for modality, admission in client.admission.items():
            gauge = self._metrics.pending_inputs.labels(ENCODER_NAMES[modality])
            gauge.set_function(partial(getattr, admission, "pending_count"))

    def _compute_index_age(self) -> float:
        """Return the seconds since the served index's data was read, or NaN before the first release."""
        return time.time() - self.state.data_timestamp if self.active_client else float("nan")
