"""`crossray run` with several training methods, one of which adds a reranker."""

import httpx
import pytest

from helpers.cli_process import CliProcess, find_free_port, run_cli

pytestmark = pytest.mark.slow

JOB_FILE = """
training:
  method: {late: 1, momentum: 0.5, mutual: 0.2}
  epochs: 2
  batch_size: 14
  learning_rate: 3e-3
resources: {workers: 2, chunk_size: 4, cache_gib: 0, precision: fp32}
"""


def test_combined_methods_with_a_reranker_train_index_and_serve(tmp_path, synthetic_parquet, siglip_checkpoint):
    (tmp_path / "job.yaml").write_text(JOB_FILE)
    text, hit_count = "a blue bar at the left", 150
    arguments = ["run", synthetic_parquet, "--name", "bars", "--base", siglip_checkpoint, "--config", "job.yaml"]
    with CliProcess(tmp_path, *arguments, "--port", find_free_port()) as service:
        search_url = f"{service.read_result()['url']}/v1/search"
        response = httpx.post(search_url, json={"text": text, "k": hit_count}, trust_env=False, timeout=60)
        service.process.terminate()
        service.wait_for_exit()
    assert "Reranking with an interpolation weight of" in service.stderr_path.read_text()

    served_scores = [hit["score"] for hit in response.json()["hits"]]
    local_hits = run_cli(tmp_path, "search", "bars", "--text", text, "-k", hit_count)["hits"]
    assert len(served_scores) == hit_count
    assert served_scores == pytest.approx(sorted((hit["score"] for hit in local_hits), reverse=True), abs=1e-4)

    report = run_cli(tmp_path, "evaluate", "bars/1", synthetic_parquet, "--config", "job.yaml")
    assert report["mean_recall"] > 30  # a random ranking scores 22
    assert report["without_reranking"]["map"] == report["map"]
