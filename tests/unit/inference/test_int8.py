"""Building and running an int8 graph."""

import numpy as np
import pytest

import crossray
from crossray.inference import int8
from crossray.inference.encoder import Encoder
from crossray.inference.engine import choose_int8_layer_count
from crossray.model.serialization import load_tower
from helpers import synthetic_data, tiny_models

pytestmark = pytest.mark.usefixtures("require_openvino")


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_graph_approximates_fp32_with_and_without_vnni_in_any_batch(family, tmp_path, monkeypatch):
    fp32_encoder = crossray.load(str(tiny_models.write_checkpoint(tmp_path / "checkpoint", family)), "cpu", "fp32")
    model_directory = fp32_encoder.model_directory
    images = [row["image"] for row in synthetic_data.generate_bar_rows(4)]
    layer_count = choose_int8_layer_count(fp32_encoder.spec.image)
    graph_directory = tmp_path / f"{layer_count}-graph"
    graph_directory.mkdir()
    calibration_rows = [fp32_encoder.preprocess_image(image) for image in images[::4]]
    int8.build_int8_graph(load_tower(model_directory, "image"), layer_count, calibration_rows, graph_directory)

    def encode_in_int8(has_vnni):
        monkeypatch.setattr(int8, "_has_vnni", lambda: has_vnni)
        encoder = Encoder(model_directory, "cpu", "fp32", {"image": graph_directory})
        vectors = encoder.encode_images(images)
        np.testing.assert_allclose(encoder.encode_images(images[5]), vectors[5], atol=1e-4)
        return vectors

    convolution_vectors, matmul_vectors = encode_in_int8(has_vnni=False), encode_in_int8(has_vnni=True)
    # The upper bound shows that the graph, and not the fp32 layers, computed the vectors.
    assert 0.99 < (convolution_vectors * fp32_encoder.encode_images(images)).sum(1).mean() < 1 - 1e-6
    assert (convolution_vectors * matmul_vectors).sum(1).min() > 0.999
