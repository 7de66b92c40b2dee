import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
from ray import serve
from ray.exceptions import RayActorError

from crossray.errors import ServiceUnavailableError
from crossray_serve.metrics import Metrics
from crossray_serve.routing import router as router_module
from crossray_serve.routing.encoder_response import EncoderResponse
from crossray_serve.routing.router import ReleaseRouter
from crossray_serve.routing.routing_state import ReleaseDeployment, RoutingState
from crossray_serve.settings import ServingSettings


@pytest.fixture
def handle(monkeypatch):
    """A mock that stands for the handle of every encoder."""
    handle = SimpleNamespace(ping=mock.AsyncMock(), embed_inputs=mock.AsyncMock())
    monkeypatch.setattr(serve, "get_deployment_handle", lambda *_: handle)
    return handle


@pytest.fixture
def router(handle):
    return ReleaseRouter(Metrics(), queue_seconds=30)


def build_state(sequence_number, release):
    return RoutingState(sequence_number, ReleaseDeployment.from_release(release, ServingSettings()))


def test_switch_routes_new_requests_and_waits_for_earlier_ones(router, release):
    first_state, second_state = build_state(1, release), build_state(2, release)

    async def switch_during_request():
        await router.apply_state(first_state)
        async with router.acquire_release() as earlier_client:
            switch = asyncio.create_task(router.apply_state(second_state))
            while router.state != second_state and not switch.done():
                await asyncio.sleep(0.01)
            async with router.acquire_release() as later_client:
                assert later_client.deployment == second_state.deployment
            await asyncio.sleep(0.1)
            assert earlier_client.deployment == first_state.deployment
            assert not switch.done()
        await asyncio.wait_for(switch, 30)

    asyncio.run(switch_during_request())


def test_older_state_is_ignored(router, release):
    newer_state = build_state(2, release)
    for state in (newer_state, build_state(1, release)):
        asyncio.run(router.apply_state(state))
    assert router.active_client.deployment == newer_state.deployment


def test_release_that_fails_its_ping_is_not_activated(router, handle, release):
    asyncio.run(router.apply_state(first_state := build_state(1, release)))
    handle.ping.remote.side_effect = RayActorError()
    with pytest.raises(RayActorError):
        asyncio.run(router.apply_state(build_state(2, release)))
    assert (router.state, router.active_client.deployment) == (first_state, first_state.deployment)


def test_request_before_the_first_release_is_unavailable(router, monkeypatch):
    monkeypatch.setattr(router_module, "READY_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(ServiceUnavailableError, match="starting"):
        asyncio.run(router.acquire_release().__aenter__())


def test_call_is_retried_twice_when_replicas_die(router, handle, release):
    asyncio.run(router.apply_state(build_state(1, release)))
    handle.embed_inputs.remote.side_effect = [RayActorError(), RayActorError(), EncoderResponse(["an embedding"])]
    assert asyncio.run(router.active_client.embed_inputs("text", ["red"])) == ["an embedding"]
    handle.embed_inputs.remote.side_effect = RayActorError()
    with pytest.raises(ServiceUnavailableError, match="encoder"):
        asyncio.run(router.active_client.embed_inputs("text", ["red"]))
