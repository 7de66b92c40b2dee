"""Golden vectors: a few inputs that are saved with their embeddings, to detect a tower whose output has changed."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from crossray.errors import GoldenVectorError
from crossray.model.inputs import preprocess_image, preprocess_text
from crossray.model.towers.base import Tower
from crossray.preprocessing.regions import encode_regions

_GOLDEN_VECTORS_FILE = "canaries.safetensors"
# By engine. The int8 threshold is low because its graph is calibrated on the user's data, not on these inputs.
_MIN_COSINE: dict[str, float] = {"fp32": 0.9995, "bf16": 0.995, "int8": 0.9}
_SAMPLE_TEXTS = ("A red bicycle beside a wall.", "Zwei Hunde im Schnee, 雪地里的两只狗")


def save_golden_vectors(tower: Tower, tower_directory: Path) -> None:
    """Encode a fixed set of inputs with `tower`, and write the inputs and their embeddings to `tower_directory`."""
    if tower.spec.reads_regions:
        inputs = [encode_regions(np.random.default_rng(0).random((4, tower.spec.hidden_size)))]
    elif tower.spec.image_preprocessing:
        inputs = [_draw_sample_image()]
    else:
        inputs = [text.encode() for text in _SAMPLE_TEXTS]
    tensors = {
        f"input{index}": torch.frombuffer(bytearray(content), dtype=torch.uint8) for index, content in enumerate(inputs)
    }
    save_file({**tensors, "vectors": _encode_inputs(tower, inputs)}, tower_directory / _GOLDEN_VECTORS_FILE)


def verify_golden_vectors(tower: Tower, tower_directory: Path, engine_name: str) -> None:
    """Raise `GoldenVectorError` unless `tower` reproduces the reference embeddings saved in `tower_directory`.

    `engine_name` is "fp32", "bf16" or "int8", and selects the tolerance.
    """
    golden_file = tower_directory / _GOLDEN_VECTORS_FILE
    tensors = load_file(golden_file)
    expected_vectors = tensors["vectors"]
    inputs = [tensors[f"input{index}"].numpy().tobytes() for index in range(len(expected_vectors))]
    cosine = float((_encode_inputs(tower, inputs) * expected_vectors).sum(1).min())
    if not cosine >= _MIN_COSINE[engine_name]:  # also true for NaN
        raise GoldenVectorError(
            f"The tower does not reproduce the golden vectors in {golden_file}: the cosine in {engine_name} is "
            f"{cosine:.4f}, and at least {_MIN_COSINE[engine_name]} is required. Either the model's files have "
            "changed, or an installed library computes it differently.",
            cosine,
        )


@torch.inference_mode()
def _encode_inputs(tower: Tower, inputs: list[bytes]) -> torch.Tensor:
    """Preprocess `inputs` (UTF-8 texts, image files or region features), and return their embeddings on the CPU."""
    if tower.spec.tokenizer_digest:
        rows = [preprocess_text(content.decode()) for content in inputs]
    else:
        rows = [preprocess_image(content, tower.spec) for content in inputs]
    return tower(tower.collate_rows(rows).to(tower.device)).vectors.cpu()


def _draw_sample_image() -> bytes:
    """Return a PNG file of a blue disk on a red and green gradient."""
    y, x = np.mgrid[:96, :128]
    is_in_disk = np.hypot(y - 40, x - 50) < 25
    buffer = io.BytesIO()
    Image.fromarray(np.dstack([x * 2, y * 2, is_in_disk * 255]).astype(np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()
