import base64
import io

import pytest
from PIL import Image

from helpers import synthetic_data
from helpers.workspace import MARKUP

IMAGE = synthetic_data.draw_bar_image("blue", "left", 9999)
IMAGE_BASE64 = base64.b64encode(IMAGE).decode()
JUNK_BASE64 = base64.b64encode(b"junk").decode()
LARGE_BLANK_IMAGE = base64.b64encode(synthetic_data.encode_image(Image.new("1", (5000, 5000)))).decode()


def search_hits(client, **body):
    return client.post("/v1/search", json=body).raise_for_status().json()["hits"]


def list_ids(hits):
    return [hit["id"] for hit in hits]


def test_image_upload_and_vector_queries_return_the_same_hits(client):
    conditions = {"price": {"gt": 5}}
    expected = list_ids(search_hits(client, image=IMAGE_BASE64, filter=conditions))
    embeddings = client.post("/v1/embeddings", json={"input": IMAGE_BASE64, "modality": "image"}).json()
    assert list_ids(search_hits(client, vector=embeddings["data"][0]["embedding"], filter=conditions)) == expected
    upload = client.post("/v1/search", files={"image": IMAGE}, data={"filter": '{"price": {"gt": 5}}'})
    assert list_ids(upload.json()["hits"]) == expected


def test_mix_searches_with_the_weighted_sum_of_its_terms(client, reference_encoder):
    mix = [{"image": IMAGE_BASE64}, {"text": "red stripe left", "weight": 2}, {"text": "blue", "weight": -1}]
    text_vectors = reference_encoder.encode_texts(["red stripe left", "blue"])
    vector = reference_encoder.encode_images(IMAGE) + [2, -1] @ text_vectors
    assert list_ids(search_hits(client, mix=mix)) == list_ids(search_hits(client, vector=vector.tolist()))


def test_batch_keeps_its_order_and_isolates_invalid_queries(client):
    queries = [
        {"image": IMAGE_BASE64},
        {"image": JUNK_BASE64},
        {"item": "absent"},
        {"text": "red", "filter": {"cost": 1}},
        {"mix": [{"text": "red"}, {"image": JUNK_BASE64}]},
        {"text": "red"},
    ]
    results = client.post("/v1/search/batch", json={"queries": queries}).json()["results"]
    statuses = [result["error"]["status"] if "error" in result else 200 for result in results]
    assert statuses == [200, 422, 404, 422, 422, 200]
    for index in (0, -1):
        assert list_ids(results[index]["hits"]) == list_ids(search_hits(client, **queries[index]))


def test_keywords_find_a_product_code_and_return_only_indexed_attributes(client):
    hit = search_hits(client, text="sku-4471", keywords=True, keyword_weight=2)[0]
    assert (hit["id"], hit["text"], hit["attributes"]) == ("SKU-4471/&图", MARKUP, {"price": 71})
    assert hit.keys() == {"id", "score", "text", "label", "group", "attributes", "thumbnail"}
    assert list_ids(search_hits(client, text="red", filter={"label": MARKUP})) == [hit["id"]]


def test_thumbnail_requires_its_signature_instead_of_the_api_key(client):
    url, headers = search_hits(client, keywords="sku-4471")[0]["thumbnail"], {"Authorization": ""}
    assert Image.open(io.BytesIO(client.get(url, headers=headers).content)).size == (32, 32)
    assert client.get(url.partition("&expires")[0], headers=headers).status_code == 401


def test_match_prefers_the_correct_caption(client):
    correct, incorrect = (
        client.post("/v1/match", json={"image": IMAGE_BASE64, "text": text}).json()
        for text in ("a blue bar at the left", "a red bar at the top")
    )
    assert correct["probability"] > incorrect["probability"]
    assert correct["match"] == (correct["probability"] >= 0.5)


@pytest.mark.parametrize(
    ("route", "body", "expected_status", "expected_message"),
    [
        ("search", {}, 422, "exactly one"),
        ("search", {"text": "a", "item": "b"}, 422, "exactly one"),
        ("search", {"text": " "}, 422, "text"),
        ("search", {"mix": [{"text": "a"}, {"text": "\x1f"}]}, 422, "must not be blank"),
        ("search", {"text": "a" * 10_001}, 422, "10000"),
        ("search", {"text": "a", "k": 1001}, 422, "1000"),
        ("search", {"text": "a", "filter": {"cost": 1}}, 422, "cost"),
        ("search", {"text": "a", "filter": {"price": None}}, 422, "is null"),
        ("search", {"text": "a", "filter": {"x": [[]] * 200_000}}, 413, "300,000 JSON values"),
        ("search", {"text": "a", "model": "shop/7"}, 409, "shop/1 is being served"),
        ("search", {"text": "a", "model": "shop@challenger"}, 409, "not an alias"),
        ("search", {"text": "a", "model": "other@champion"}, 409, "not an alias"),
        ("search", {"image": LARGE_BLANK_IMAGE}, 422, "pixels for each byte"),
        ("search", {"vector": [0] * 32}, 422, "zeros"),
        ("search", {"image": JUNK_BASE64}, 422, "not an image"),
        ("search", {"image": "https://example.com/a.jpg"}, 422, "never fetched"),
        ("search", {"image": "A" * 2**25}, 413, "32 MiB"),
        ("search", {"item": "absent"}, 404, "absent"),
        ("search/batch", {"queries": [{"text": "a"}] * 65}, 422, "64"),
        ("match", {"image": JUNK_BASE64, "text": "a"}, 422, "not an image"),
    ],
)
def test_invalid_request_gets_an_error_that_names_the_cause(client, route, body, expected_status, expected_message):
    response = client.post(f"/v1/{route}", json=body)
    assert response.status_code == expected_status
    assert expected_message in response.json()["error"]["message"]
