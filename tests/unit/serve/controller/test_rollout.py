import time

import pytest

from crossray.errors import JobError
from crossray_serve.controller import rollout
from crossray_serve.routing.routing_state import RegistryMetadata

METADATA = RegistryMetadata(aliases=["champion"])


@pytest.fixture
def controller(create_controller, fake_serve, release):
    """A controller that has started its first release."""
    controller = create_controller()
    controller.start_service(release, METADATA)
    fake_serve.events.clear()
    return controller


def assert_serves_only(fake_serve, deployment):
    assert fake_serve.ingress_state.deployment == fake_serve.store.read_state().deployment == deployment
    assert set(fake_serve.release_applications) == set(deployment.applications)


def test_previous_encoders_are_deleted_only_after_the_switch(controller, fake_serve, release):
    previous_state = controller.state
    controller.roll_out_release(release, METADATA)
    assert fake_serve.events == ["start", "start", "switch", "delete", "delete"]
    assert controller.state.deployment != previous_state.deployment
    assert controller.state.sequence_number > previous_state.sequence_number
    assert_serves_only(fake_serve, controller.state.deployment)


def test_deferred_state_reaches_the_ingress_first_and_the_store_later(create_controller, fake_serve, release):
    controller = create_controller()
    controller.start_service(release, METADATA, defer_publishing=True)
    assert (fake_serve.ingress_state.deployment, fake_serve.store.data) == (controller.state.deployment, None)
    controller.update_state(error="a later change")
    assert_serves_only(fake_serve, controller.state.deployment)


def test_failed_load_keeps_the_previous_release_and_names_the_cause(controller, fake_serve, release):
    previous_deployment, fake_serve.start_error = controller.state.deployment, "the weights are corrupt"
    with pytest.raises(JobError, match=r"^the weights are corrupt$"):
        controller.roll_out_release(release, RegistryMetadata())
    assert_serves_only(fake_serve, previous_deployment)
    assert (fake_serve.ingress_state.load_failure_count, fake_serve.ingress_state.metadata) == (1, METADATA)


def test_failed_switch_restores_the_previous_release(controller, fake_serve, release):
    previous_deployment, fake_serve.rejected_broadcast_count = controller.state.deployment, 1
    with pytest.raises(TimeoutError):
        controller.roll_out_release(release, RegistryMetadata())
    assert_serves_only(fake_serve, previous_deployment)
    assert controller.state.metadata == METADATA


def test_first_release_stays_published_after_a_failed_switch(create_controller, fake_serve, release):
    fake_serve.rejected_broadcast_count = 1
    with pytest.raises(TimeoutError):
        create_controller().start_service(release, METADATA)
    assert set(fake_serve.store.read_state().deployment.applications) == set(fake_serve.release_applications)


@pytest.mark.parametrize(("settings", "has_current_config"), [({}, True), ({"max_batch_size": 8}, False)])
def test_new_controller_attaches_to_running_encoders(
    controller, create_controller, fake_serve, settings, has_current_config
):
    successor = create_controller(**settings)
    assert successor.attach_to_running_service()
    assert (successor.state.deployment, fake_serve.events) == (controller.state.deployment, [])
    assert successor.has_current_config == has_current_config


def test_new_controller_finishes_an_interrupted_rollout(controller, create_controller, fake_serve, release):
    previous_applications = dict(fake_serve.release_applications)
    controller.roll_out_release(release, METADATA)
    fake_serve.release_applications |= previous_applications
    fake_serve.events.clear()
    assert create_controller().attach_to_running_service()
    assert fake_serve.events == ["switch", "delete", "delete"]
    assert_serves_only(fake_serve, controller.state.deployment)


@pytest.mark.parametrize("stored_data", [None, b"another version's state"])
def test_upgrade_keeps_old_encoders_until_every_ingress_has_switched(
    controller, create_controller, fake_serve, release, stored_data
):
    successor = create_controller()
    fake_serve.store.data, fake_serve.rejected_broadcast_count = stored_data, 2
    assert not successor.attach_to_running_service()
    successor.start_service(release, METADATA)
    assert fake_serve.events == ["start", "start", "switch", "delete", "delete"]
    assert successor.state.sequence_number > controller.state.sequence_number


def test_failed_upgrade_keeps_old_encoders(controller, create_controller, fake_serve, release):
    successor = create_controller()
    fake_serve.store.data, fake_serve.start_error = None, "out of memory"
    with pytest.raises(JobError):
        successor.start_service(release, METADATA)
    assert set(fake_serve.release_applications) == set(controller.state.deployment.applications)


def test_lost_state_is_republished_with_replica_counts(create_controller, fake_serve, release, monkeypatch):
    monkeypatch.setattr(rollout, "_REFRESH_SECONDS", 0.01)
    create_controller().start_service(release, METADATA)
    for _ in range(2):  # the second time, the state has not changed
        fake_serve.store.data, deadline = None, time.monotonic() + 30
        while fake_serve.store.read_state().replica_counts != {"image": 1, "text": 1}:
            assert time.monotonic() < deadline
            time.sleep(0.01)
