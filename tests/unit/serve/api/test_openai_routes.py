import base64

import numpy as np
import pytest

from helpers import synthetic_data

IMAGE_URI = f"data:image/png;base64,{base64.b64encode(synthetic_data.draw_bar_image('blue', 'left', 9999)).decode()}"


def test_both_encoding_formats_return_the_librarys_vector(client, reference_encoder):
    numbers, encoded = (
        client.post("/v1/embeddings", json={"input": "red", "encoding_format": name}).json()["data"][0]["embedding"]
        for name in ("float", "base64")
    )
    np.testing.assert_allclose(numbers, reference_encoder.encode_texts("red"), atol=1e-5)
    assert np.frombuffer(base64.b64decode(encoded), "<f4").tolist() == numbers


def test_embeddings_flag_truncated_texts(client):
    response = client.post("/v1/embeddings", json={"input": ["red " * 11, "red " * 12], "model": "shop@champion"})
    assert [entry["truncated"] for entry in response.json()["data"]] == [False, True]


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_message"),
    [
        ({"input": ["a"] * 2049}, 422, "2048"),
        ({"input": ""}, 422, "at least 1"),
        ({"input": IMAGE_URI}, 400, "modality"),
        ({"input": [IMAGE_URI] * 65, "modality": "image"}, 422, "limit is 64"),
        ({"input": [IMAGE_URI, "anVuaw=="], "modality": "image"}, 400, "Input 1"),
        ({"input": "a", "dimensions": 8}, 400, "32 dimensions"),
    ],
)
def test_invalid_request_gets_an_error_that_names_the_cause(client, body, expected_status, expected_message):
    response = client.post("/v1/embeddings", json=body)
    assert response.status_code == expected_status
    assert expected_message in response.json()["error"]["message"]
