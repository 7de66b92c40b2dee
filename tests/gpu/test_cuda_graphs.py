"""CUDA graphs give the same output as eager execution. These tests need neither Ray nor MLflow."""

import pytest

from crossray.inference.cuda_graphs import MAX_CUDA_GRAPH_BATCH_SIZE, CudaGraphRunner
from crossray.inference.encoder import Encoder
from crossray.modality import MODALITIES
from helpers.devices import assert_outputs_close, preprocess_sample_inputs, write_model_with_reranker

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def model_directory(checkpoint_per_family, tmp_path_factory):
    return write_model_with_reranker(checkpoint_per_family, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("modality", MODALITIES)
def test_query_output_does_not_depend_on_previous_batches(model_directory, modality):
    reference_encoder, encoder = Encoder(model_directory, "cpu", "fp32"), Encoder(model_directory, "cuda", "bf16")
    encoder.prepare_for_queries(modality)
    rows = preprocess_sample_inputs(reference_encoder, modality)
    # Small batches follow large ones, which leave stale rows and tokens in the graphs' input buffers.
    for start, count in [(0, 32), (13, 1), (0, 1), (14, 3), (5, 17), (1, 47), (28, 2)]:
        batch = rows[start : start + count]
        assert_outputs_close(encoder.encode_rows(modality, batch), reference_encoder.encode_rows(modality, batch))


def test_only_small_batches_are_replayed_from_graphs(siglip_checkpoint, tmp_path, monkeypatch):
    encoder = Encoder(write_model_with_reranker(siglip_checkpoint, tmp_path), "cuda", "bf16")
    encoder.prepare_for_queries("text")
    replayed_batch_sizes, replay = [], CudaGraphRunner.__call__

    def record_and_replay(runner, inputs):
        replayed_batch_sizes.append(len(inputs.values))
        return replay(runner, inputs)

    monkeypatch.setattr(CudaGraphRunner, "__call__", record_and_replay)
    for batch_size in (1, MAX_CUDA_GRAPH_BATCH_SIZE, MAX_CUDA_GRAPH_BATCH_SIZE + 1):
        encoder.encode_rows("text", [b"red"] * batch_size)
    assert replayed_batch_sizes == [1, MAX_CUDA_GRAPH_BATCH_SIZE]
