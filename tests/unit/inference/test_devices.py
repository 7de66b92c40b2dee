"""bf16 inference and training on each device agree with fp32 on the CPU. These tests need neither Ray nor MLflow."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from crossray.inference.encoder import Encoder
from crossray.methods import METHODS
from crossray.modality import MODALITIES
from crossray.model.serialization import save_model
from crossray.training.checkpoint import TrainingState
from crossray.training.loop import run_training_loop
from crossray.training.validation import tune_reranker_weight
from helpers.devices import (
    DEVICES,
    IMAGES,
    TEXTS,
    assert_outputs_close,
    preprocess_sample_inputs,
    write_model_with_reranker,
)
from helpers.stages import build_split_loader, build_trainer, compute_first_gradients, iterate_batches

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(scope="module")
def model_directory(checkpoint_per_family, tmp_path_factory):
    return write_model_with_reranker(checkpoint_per_family, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reference_encoder(model_directory):
    return Encoder(model_directory, "cpu", "fp32")


@pytest.fixture
def reset_compiler():
    """Discard the compiled code of earlier tests, and afterwards that of this test."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def flatten_tensors(tensors):
    return torch.cat([tensor.cpu().flatten() for tensor in tensors])


@pytest.mark.parametrize("modality", MODALITIES)
def test_concurrent_threads_get_the_output_of_their_batch(model_directory, reference_encoder, device, modality):
    encoder = Encoder(model_directory, device, "bf16")
    encoder.prepare_for_queries(modality)
    rows = preprocess_sample_inputs(reference_encoder, modality)
    batches = [rows[start:][: 1 + 3 * start] for start in range(40)]
    with ThreadPoolExecutor(3) as executor:
        outputs = executor.map(partial(encoder.encode_rows, modality), batches)
        for output, batch in zip(outputs, batches, strict=True):
            assert_outputs_close(output, reference_encoder.encode_rows(modality, batch))


@pytest.mark.parametrize("input_count", [0, 16, 17, 48])  # the encoder processes 16 batches per internal call
def test_outputs_of_many_batches_stay_in_order(model_directory, reference_encoder, device, monkeypatch, input_count):
    expected_image_vectors = reference_encoder.encode_images(IMAGES)[:input_count]
    expected_text_vectors = reference_encoder.encode_texts(TEXTS)[:input_count]
    monkeypatch.setattr("crossray.inference.encoder.choose_batch_size", lambda *_: 1)
    encoder = Encoder(model_directory, device, "bf16")
    np.testing.assert_allclose(encoder.encode_images(IMAGES[:input_count]), expected_image_vectors, atol=0.02)
    np.testing.assert_allclose(encoder.encode_texts(TEXTS[:input_count]), expected_text_vectors, atol=0.02)


@pytest.mark.parametrize("settings", [{}, {"trained_blocks": "all"}, {"chunk_size": 5}, {"token_share": 0.75}], ids=str)
def test_bf16_gradients_match_fp32(model_directory, dataset, device, settings):
    loader = build_split_loader(model_directory, dataset.select_training_items())

    def compute_flat_gradient(**engine):
        gradients = compute_first_gradients(model_directory, loader, **settings, **engine)
        return flatten_tensors(gradient for name, gradient in gradients.items() if name != "loss")

    expected = compute_flat_gradient(device="cpu", precision="fp32")
    assert torch.cosine_similarity(compute_flat_gradient(device=device, precision="bf16"), expected, dim=0) > 0.97


@pytest.mark.slow
def test_compiled_gradients_match_eager(base_model, dataset, device, reset_compiler):
    loader = build_split_loader(base_model, dataset.select_training_items())
    eager_trainer, compiled_trainer = (
        build_trainer(base_model, loader, device=device, precision="bf16") for _ in range(2)
    )
    for modality in MODALITIES:
        compiled_trainer.model.get_tower(modality).compile_layers()
    gradients = []
    # On a CPU the layers are traced without generating code, which would take minutes and need a C++ compiler.
    with torch.compiler.set_stance(force_backend="aot_eager" if device == "cpu" else None):
        for trainer in (eager_trainer, compiled_trainer):
            trainer.compute_gradients(next(iterate_batches(trainer, loader)))
            gradients.append(flatten_tensors(parameter.grad for parameter in trainer.trainable_parameters.values()))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


def test_compilation_error_falls_back_to_eager_unless_required(base_model, device, monkeypatch, reset_compiler):
    def fail_to_compile(*_):
        raise OSError("no compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_to_compile))
    eager_encoder, required_encoder, optional_encoder = (Encoder(base_model, device, "bf16") for _ in range(3))
    required_encoder.get_tower("text").compile_layers()
    optional_encoder.get_tower("text").compile_layers(required=False)
    with ThreadPoolExecutor(1) as executor:  # Ray Data also calls the encoder from another thread
        with pytest.raises(Exception, match="no compiler"):
            executor.submit(required_encoder.encode_texts, TEXTS).result()
        vectors = executor.submit(optional_encoder.encode_texts, TEXTS).result()
    np.testing.assert_array_equal(vectors, eager_encoder.encode_texts(TEXTS))


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=pytest.mark.slow) if name == "graph" else name for name in METHODS]
)
def test_method_learns_in_bf16_from_cached_layers_after_resuming(base_model, dataset, tmp_path, device, method):
    engine = {"device": device, "precision": "bf16"}
    training_loader, validation_loader = (
        build_split_loader(base_model, dataset.select_split(split), frozen_layer_count=1, **engine)
        for split in ("train", "validation")
    )
    settings = {"epochs": 5, "patience": 5, "learning_rate": 3e-3, "trained_blocks": 3, "method": method, **engine}
    interrupted_state, state = (TrainingState(build_trainer(base_model, training_loader, **settings)) for _ in range(2))
    interrupted_state.trainer.run_step(next(iterate_batches(interrupted_state.trainer, training_loader)))
    interrupted_state.progress.step = 1
    interrupted_state.write_files(tmp_path)

    state.read_files(tmp_path)
    remaining_batches = iterate_batches(state.trainer, training_loader, first_step=1)
    run_training_loop(state, remaining_batches, validation_loader, lambda *_: None, lambda: None, 60)
    recalls = [report["mean_recall"] for report in state.progress.validations]
    assert max(recalls) > recalls[0] + 20
    if state.trainer.model.reranker:
        assert tune_reranker_weight(state.trainer, validation_loader)["mean_recall"] >= max(recalls) - 1

    saved_directory = tmp_path / "model"
    saved_directory.mkdir()
    save_model(state.trainer.model.cpu(), saved_directory)
    expected_vector = Encoder(saved_directory, "cpu", "fp32").encode_texts("red")
    assert Encoder(saved_directory, **engine).encode_texts("red") @ expected_vector > 0.995
