import asyncio
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from ray import serve

from crossray_serve.api.middleware import AccessPolicy
from crossray_serve.controller import rollout
from crossray_serve.deployments import ingress
from crossray_serve.routing.routing_state import RegistryMetadata
from crossray_serve.settings import ServingSettings


@pytest.fixture
def start_ingress(fake_serve, monkeypatch):
    """A coroutine function that runs the constructor of a deployed service's ingress on `fake_serve`."""
    monkeypatch.setattr(ingress, "configure_replica", lambda: None)
    monkeypatch.setattr(ingress, "RoutingStateStore", lambda _: fake_serve.store)
    monkeypatch.setattr(ingress, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(sys, "set_int_max_str_digits", lambda _: None)
    monkeypatch.setattr(serve, "get_deployment_handle", lambda *_: SimpleNamespace(ping=mock.AsyncMock()))

    async def start_ingress():
        replica = object.__new__(ingress.Ingress)  # only Ray Serve can call a class whose constructor is async
        await replica.__init__("shop", AccessPolicy("key", is_public=False), ServingSettings(), controller=object())

    return start_ingress


def test_ingress_starts_before_the_first_release(start_ingress):
    asyncio.run(asyncio.wait_for(start_ingress(), 30))


@pytest.mark.parametrize("stored_data", [None, b"another version's state"])
def test_ingress_waits_while_encoders_of_another_version_serve(
    start_ingress, fake_serve, create_controller, release, stored_data
):
    create_controller().start_service(release, RegistryMetadata())
    new_controller = create_controller()
    fake_serve.store.data = stored_data

    async def upgrade_service():
        constructor = asyncio.create_task(start_ingress())
        await asyncio.sleep(0.2)
        assert not constructor.done()
        new_controller.start_service(release, RegistryMetadata())
        await asyncio.wait_for(constructor, 30)

    asyncio.run(upgrade_service())


def test_ingress_restores_a_lost_state_for_the_next_controller(
    start_ingress, fake_serve, create_controller, release, monkeypatch
):
    monkeypatch.setattr(rollout, "_STATE_RECOVERY_SECONDS", 30)
    first_controller = create_controller()
    first_controller.start_service(release, RegistryMetadata())
    successor = create_controller()

    async def lose_state():
        await start_ingress()
        fake_serve.store.data = None
        assert await asyncio.to_thread(successor.attach_to_running_service)

    asyncio.run(lose_state())
    assert successor.state.deployment == first_controller.state.deployment
