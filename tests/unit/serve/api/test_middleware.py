import time
from urllib.parse import urlsplit

import pytest
from starlette.datastructures import Headers

from crossray_serve.api.middleware import AccessPolicy


def get_status(policy, url, **headers):
    scope = {"path": urlsplit(url).path, "query_string": urlsplit(url).query.encode()}
    rejection = policy.check_request(scope, Headers(headers))
    return rejection.status_code if rejection else 200


def test_thumbnail_signature_is_valid_for_one_item_until_it_expires(monkeypatch):
    policy = AccessPolicy("secret", is_public=False)
    url = policy.build_thumbnail_url("a b&id=图#", "0" * 32)
    assert get_status(policy, url) == 200
    for altered_url in (url.replace("a%20", "c%20"), f"{url}&id=x", url[:-1], url.replace("thumbnail", "release")):
        assert get_status(policy, altered_url) == 401
    assert get_status(AccessPolicy("other", is_public=False), url) == 401
    expired_time = time.time() + 7201
    monkeypatch.setattr(time, "time", lambda: expired_time)
    assert get_status(policy, url) == 401


@pytest.mark.parametrize(("host", "expected"), [("localhost:80", 200), ("[::1]:80", 200), ("example.com", 403)])
def test_service_without_api_key_rejects_other_host_names_unless_public(host, expected):
    assert get_status(AccessPolicy(None, is_public=False), "/v1/search", host=host) == expected
    assert get_status(AccessPolicy(None, is_public=True), "/v1/search", host=host) == 200
