"""Training, serving and embedding with the int8 engine, and a graceful shutdown of the service."""

import base64
import json
import socket
import time

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest

import crossray
from helpers import synthetic_data
from helpers.cli_process import CliProcess, find_free_port, run_cli

pytestmark = pytest.mark.slow


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def request_embedding(url, **request_body):
    response = httpx.post(f"{url}/v1/embeddings", json=request_body, trust_env=False, timeout=60)
    return response.json()["data"][0]["embedding"]


def terminate_during_request(service, port):
    """Send SIGTERM to `service` while a request's body is incomplete, and return the response's status line."""
    body = json.dumps({"text": "a red bar"}).encode()
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(f"POST /v1/search HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body[:5])
        time.sleep(1)  # the server gives no signal when it has read the headers
        service.process.terminate()
        service.wait_until(lambda: not is_port_open(port), timeout=15)
        connection.sendall(body[5:])
        return connection.recv(len("HTTP/1.1 200"))


def test_int8_vectors_agree_everywhere_and_the_service_drains_on_sigterm(
    require_openvino, siglip_checkpoint, tmp_path, monkeypatch
):
    # The int8 accuracy validation needs more distinct captions than the synthetic rows have.
    rows = [
        {**row, "captions": [*row["captions"], f"number {index}"]}
        for index, row in enumerate(synthetic_data.generate_bar_rows())
    ]
    text, image = rows[0]["captions"][0], rows[0]["image"]
    data_path, port = synthetic_data.write_parquet(tmp_path / "bars.parquet", rows), find_free_port()
    settings = [f"--set={setting}" for setting in ("precision=int8", "batch_size=14", "learning_rate=3e-3")]
    training_arguments = [data_path, "--name=bars", "--base", siglip_checkpoint, *settings]

    run_cli(tmp_path, "train", *training_arguments)
    report = run_cli(tmp_path, "evaluate", "bars/1", data_path)
    [version] = run_cli(tmp_path, "status", "bars")["versions"]
    assert (report["engine"], round(report["mean_recall"], 2)) == ("int8", version["test_mean_recall"])

    with CliProcess(tmp_path, "run", *training_arguments, "--port", port) as service:
        url = service.read_result()["url"]
        run_cli(tmp_path, "gc")  # must keep the graphs that the service uses
        data_uri = f"data:image/png;base64,{base64.b64encode(image).decode()}"
        served_vectors = [request_embedding(url, input=text), request_embedding(url, input=data_uri, modality="image")]
        assert terminate_during_request(service, port) == b"HTTP/1.1 200"
        service.wait_for_exit()
    assert "Engine: int8" in service.stderr_path.read_text()

    assert run_cli(tmp_path, "embed", "bars", data_path, "vectors")["engine"] == "int8"
    written_row = pq.read_table(tmp_path / "vectors").to_pylist()[0]
    written_vectors = [written_row["text_vectors"][0], written_row["image_vector"]]

    monkeypatch.setenv("CROSSRAY_HOME", str(tmp_path / "workspace"))
    encoder = crossray.load("bars", "cpu")
    expected_vectors = np.array([encoder.encode_texts(text), encoder.encode_images(image)])
    for vectors in (written_vectors, served_vectors):
        assert np.vecdot(vectors, expected_vectors).min() > 0.999
