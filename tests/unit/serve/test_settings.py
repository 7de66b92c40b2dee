import socket

import pytest

from crossray.errors import UserError
from crossray_serve.settings import ServingSettings, validate_address


def test_non_loopback_host_requires_api_key_or_public(monkeypatch):
    with pytest.raises(UserError, match="CROSSRAY_API_KEY"):
        validate_address(ServingSettings(host="0.0.0.0"), must_be_free=False)
    validate_address(ServingSettings(host="0.0.0.0", public=True), must_be_free=False)
    monkeypatch.setenv("CROSSRAY_API_KEY", "secret")
    validate_address(ServingSettings(host="0.0.0.0"), must_be_free=False)


def test_occupied_port_is_rejected():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(UserError, match="choose another --port"):
        validate_address(ServingSettings(port=server.getsockname()[1]), must_be_free=True)
