"""Loading from a local mock of the Hugging Face hub.

The client runs in subprocesses, because huggingface_hub reads its endpoint from the environment when it is imported.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest
import torch
import transformers

import crossray
from helpers.http_server import serve_http


class HubHandler(BaseHTTPRequestHandler):
    """Serves the files in `server.commits`, which maps each commit hash to a directory. The last commit is `main`.

    If `server.status` is set, every response has that status.
    """

    def do_HEAD(self):
        revision, _, file_name = self.path.partition("/resolve/")[2].partition("/")
        commit = revision if revision in self.server.commits else list(self.server.commits)[-1]
        file = self.server.commits[commit] / file_name
        self.body = file.read_bytes() if file.is_file() else b""
        self.send_response(self.server.status or (200 if file.is_file() else 404))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(self.body).hexdigest())
        self.send_header("Content-Length", str(len(self.body)))
        if not file.is_file():
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)


@pytest.fixture
def hub(siglip_checkpoint):
    with serve_http(HubHandler, commits={"a" * 40: siglip_checkpoint}, status=None) as server:
        yield server


@pytest.fixture
def run_hub_client(hub, tmp_path):
    """A function that runs Python code in a process that uses `hub`, with a download cache for this test only."""
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    return lambda code: subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_all_files_come_from_the_commit_that_was_downloaded_first(hub, run_hub_client, siglip_checkpoint, tmp_path):
    run_hub_client("import huggingface_hub as hub; hub.hf_hub_download('shop/model', 'config.json')").check_returncode()
    updated_checkpoint = shutil.copytree(siglip_checkpoint, tmp_path / "updated")
    torch.manual_seed(1)
    config = transformers.AutoConfig.from_pretrained(siglip_checkpoint)
    transformers.SiglipModel(config).save_pretrained(updated_checkpoint)
    hub.commits["b" * 40] = updated_checkpoint

    process = run_hub_client(
        "import crossray; print(crossray.load('shop/model', 'cpu', 'fp32').encode_texts('red').tolist())"
    )
    assert process.returncode == 0, process.stderr
    expected_vector = crossray.load(str(siglip_checkpoint), "cpu", "fp32").encode_texts("red")
    np.testing.assert_allclose(json.loads(process.stdout), expected_vector, atol=1e-5)


def test_hub_outage_is_a_system_failure(hub, run_hub_client):
    hub.status = 501
    process = run_hub_client("from crossray.model.hub import download_hub_config; download_hub_config('shop/model')")
    assert "SystemFailure: Hugging Face is unavailable" in process.stderr
