from prometheus_client.parser import text_string_to_metric_families

from helpers.workspace import MARKUP


def read_samples(client, name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == f"crossray_{name}"]


def sum_samples(client, name, labels):
    return sum(sample.value for sample in read_samples(client, name) if labels.items() <= sample.labels.items())


def test_api_key_is_required_except_for_probes_and_page(client):
    paths = ["/", "/page/app.js", "/healthz", "/readyz", "/metrics", "/docs", "/v1/models", "/v1/release", "/health"]
    responses = [client.get(path, headers={"Authorization": "Bearer wrong"}) for path in paths]
    assert [response.status_code for response in responses] == [200] * 4 + [401] * 5


def test_release_route_describes_index_and_history(client):
    details = client.get("/v1/release").json()
    assert details["release"] == {"name": "shop", "version": 1, "snapshot": 1}
    assert (details["items"], details["width"], details["attributes"]) == (73, 32, {"price": "number"})
    assert MARKUP in details["labels"]
    [record] = details["history"]
    assert (record.keys(), record["action"]) == ({"when", "version", "action", "gain"}, "promoted")


def test_metrics_count_requests_stages_and_cache_hits(client):
    series = [
        ("cache_lookups_total", {"result": "hit"}),
        ("stage_seconds_count", {"stage": "encode_text"}),
        ("requests_total", {"route": "/v1/search", "status": "200", "release": "shop/1"}),
    ]
    before = [sum_samples(client, *one_series) for one_series in series]
    first, second = (client.post("/v1/search", json={"text": text}).json() for text in ("green bar 5", "GREEN bar 5"))
    after = [sum_samples(client, *one_series) for one_series in series]
    assert first == second
    assert [new - old for new, old in zip(after, before, strict=True)] == [1, 1, 2]
    assert sum_samples(client, "index_age_seconds", {}) > 0


def test_encoder_label_has_its_documented_values(client):
    assert {sample.labels["encoder"] for sample in read_samples(client, "waiting_inputs")} == {"picture", "text"}
