"""The actor that holds the routing state, on a real Ray."""

import time
from contextlib import suppress

import psutil
import pytest

from crossray_cluster.session import RaySession
from crossray_serve.errors import RoutingStateError
from crossray_serve.routing import state_store
from crossray_serve.routing.routing_state import RoutingState
from crossray_serve.routing.state_store import RoutingStateStore


@pytest.fixture(scope="module")
def ray_session():
    with RaySession() as session:
        session.start()
        yield


@pytest.fixture
def store(ray_session, monkeypatch, request):
    """A store that holds the state with the sequence number 2, for a service named after the test."""
    monkeypatch.setattr(state_store, "_TIMEOUT_SECONDS", 120)  # the actor may start slowly on a busy machine
    store = RoutingStateStore(request.node.name)
    store.write_state(RoutingState(2))
    yield store
    store.delete_state()


def test_other_clients_read_the_latest_state_of_their_service(store, request):
    store.write_state(RoutingState(1))
    assert RoutingStateStore(request.node.name).read_state() == RoutingState(2)
    assert RoutingStateStore("another").read_state() == RoutingState()


def test_deleted_state_is_no_longer_read(store, request):
    reader = RoutingStateStore(request.node.name)
    assert reader.read_state() == RoutingState(2)
    store.delete_state()
    deadline, state = time.monotonic() + 60, None
    while state != RoutingState():
        assert time.monotonic() < deadline
        with suppress(RoutingStateError):  # the reader's first call after the deletion goes to the dead actor
            state = reader.read_state()


def test_hung_actor_is_restarted_after_repeated_timeouts(store):
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if ":_RoutingStateActor" in " ".join(process.cmdline()):
                process.suspend()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(state_store, "_TIMEOUT_SECONDS", 0.05)
        for _ in range(state_store._MAX_WRITE_TIMEOUTS):
            with pytest.raises(RoutingStateError):
                store.write_state(RoutingState(3))
    store.write_state(RoutingState(4))
    assert store.read_state() == RoutingState(4)
