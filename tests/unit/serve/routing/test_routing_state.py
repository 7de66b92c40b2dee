import json

import pytest

from crossray.release.release import Release
from crossray.workspace import Workspace
from crossray_serve.errors import RoutingStateError
from crossray_serve.routing.routing_state import (
    ROUTING_FORMAT,
    RegistryMetadata,
    ReleaseDeployment,
    RoutingState,
    is_release_application,
)
from crossray_serve.settings import ServingSettings


def test_routing_state_is_versioned_json(format_1):
    deployment = ReleaseDeployment.from_release(Release.from_reference(Workspace.current(), "shop"), ServingSettings())
    state = RoutingState(7, deployment, "an error", 1, {"text": 2}, 3.5, RegistryMetadata(["champion"], {"test": 9.5}))
    assert RoutingState.from_json(state.to_json()) == state
    content = json.loads(state.to_json())
    assert content["deployment"]["release"]["version"] == 2
    previous_format = json.dumps({**content, "format": ROUTING_FORMAT - 1}).encode()
    for unreadable in (b"\x80\x05 a pickle", previous_format, b"[]"):
        with pytest.raises(RoutingStateError):
            RoutingState.from_json(unreadable)


def test_application_names_identify_their_service(release):
    names = ReleaseDeployment.from_release(release, ServingSettings()).applications
    assert all(is_release_application(name, "shop") for name in [*names, "shop-1-1-0a1b2c-picture"])
    assert not any(is_release_application(name, "shop-1") for name in names)
    assert not is_release_application("shop", "shop")
