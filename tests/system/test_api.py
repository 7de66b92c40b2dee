"""One real service, called through the clients that users have. tests/unit/serve tests each route without Ray."""

import base64
import io
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from PIL import Image

from crossray.client import Client, ServiceError
from crossray.inference.encoder import Encoder
from helpers import synthetic_data
from helpers.docs import read_code_blocks
from helpers.workspace import API_KEY, MARKUP, ROWS

IMAGE = synthetic_data.draw_bar_image("blue", "left", 9999)
IMAGE_URI = f"data:image/png;base64,{base64.b64encode(IMAGE).decode()}"
TEXTS = ["a red bar at the top", "blue", *(f"stripe number {index}" for index in range(70))]  # several batches


@pytest.fixture
def client(authenticated_service_url):
    with Client(authenticated_service_url, API_KEY, model="shop@champion") as client:
        yield client


def list_ids(results):
    return [hit.id for hit in results.hits]


@pytest.mark.parametrize("path_prefix", ["/v1", ""])
def test_openai_client_gets_the_librarys_vectors(authenticated_service_url, fine_tuned_model, path_prefix):
    encoder = Encoder(fine_tuned_model, "cpu", "fp32")
    with openai.OpenAI(base_url=authenticated_service_url + path_prefix, api_key=API_KEY) as client:
        assert [model.id for model in client.models.list()] == ["shop/1", "shop"]
        texts = client.embeddings.create(model="shop", input=TEXTS)
        np.testing.assert_allclose([entry.embedding for entry in texts.data], encoder.encode_texts(TEXTS), atol=1e-5)
        images = client.embeddings.create(model=texts.model, input=IMAGE_URI, extra_body={"modality": "image"})
        np.testing.assert_allclose(images.data[0].embedding, encoder.encode_images(IMAGE), atol=1e-5)
        with pytest.raises(openai.ConflictError, match="shop/1 is being served"):
            client.with_options(max_retries=0).embeddings.create(model="shop/2", input="red")
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
            client.embeddings.create(model="shop", input=[[1, 2]])


def test_python_client_searches_and_embeds(client):
    expected = list_ids(client.search(image=IMAGE))
    assert list_ids(client.search(vector=client.embed_images([IMAGE]).vectors[0])) == expected
    assert list_ids(client.search(mix=[{"image": IMAGE}, {"text": "red", "weight": 1e-9}])) == expected
    assert client.embed_texts(["red " * 11, "red " * 12]).truncated == [False, True]
    hit = client.search(text="sku-4471", keywords=True, keyword_weight=2, filter={"price": {"gt": 5}}).hits[0]
    assert (hit.id, hit.text, hit.attributes) == ("SKU-4471/&图", MARKUP, {"price": 71})
    assert Image.open(io.BytesIO(httpx.get(hit.thumbnail).content)).size == (32, 32)


def test_python_client_reports_errors(client, authenticated_service_url):
    results = client.search_many([{"image": IMAGE}, {"image": b"junk"}, {"item": "absent"}, {"text": "red"}])
    assert [getattr(result, "status", 200) for result in results] == [200, 422, 404, 200]
    with Client(authenticated_service_url, API_KEY, model="shop/7") as pinned, pytest.raises(ServiceError, match="409"):
        pinned.search(vector=[1] * 32)


def test_service_requires_the_api_key_from_its_environment(http_client):
    assert http_client.get("/metrics").status_code == 200
    assert http_client.get("/metrics", headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_server_closes_a_connection_whose_body_never_arrives(authenticated_service_url):
    with socket.create_connection(("127.0.0.1", httpx.URL(authenticated_service_url).port), timeout=60) as connection:
        headers = f"Host: localhost\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: 99"
        connection.sendall(f"POST /v1/search HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_or_undocumented_response(authenticated_service_url, tmp_path):
    argv = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{authenticated_service_url}/openapi.json",
        "--checks=not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
        "--phases=examples,coverage,fuzzing",
        "--max-examples=60",
        "--seed=0",
        f"--header=Authorization: Bearer {API_KEY}",
    ]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_documented_client_examples_run(authenticated_service_url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CROSSRAY_API_KEY", API_KEY)
    for file_name in ("photo.png", "photo.jpg"):
        (tmp_path / file_name).write_bytes(ROWS[0]["image"])
    variables = {}
    for code in read_code_blocks("py", "serving.md"):
        code = code.replace("http://127.0.0.1:8000", authenticated_service_url).replace('"photos"', '"shop"')
        exec(code.replace('"KEY"', repr(API_KEY)), variables)
    assert len(variables["images"].data[0].embedding) == len(variables["texts"].data[0].embedding) == 32
    assert capsys.readouterr().out.split()[0] == ROWS[0]["id"]
