"""Embeds images or texts with open_clip or sentence-transformers, for `benchmarks/embedding.py`.

Each of three batch sizes gets a warm-up and a third of the inputs. The best of the three rates is reported.
"""

import io
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from huggingface_hub import snapshot_download
from PIL import Image

BATCH_SIZES = (8, 16, 32)


def load_open_clip(dtype: torch.dtype) -> Callable[[list], torch.Tensor]:
    """Return a function that embeds a list of texts or PIL images with open_clip."""
    import open_clip

    name = f"local-dir:{snapshot_download('timm/ViT-B-16-SigLIP', ignore_patterns=['*.bin'])}"
    precision = "pure_bf16" if dtype == torch.bfloat16 else "fp32"
    model, _, transform = open_clip.create_model_and_transforms(name, precision=precision)
    tokenizer = open_clip.get_tokenizer(name)
    model.eval()

    def encode_inputs(inputs: list) -> torch.Tensor:
        if isinstance(inputs[0], str):
            return model.encode_text(tokenizer(inputs), normalize=True)
        return model.encode_image(torch.stack(list(map(transform, inputs))).to(dtype), normalize=True)

    return encode_inputs


def load_sentence_transformers(dtype: torch.dtype) -> Callable[[list], torch.Tensor]:
    """Return a function that embeds a list of texts or PIL images with sentence-transformers."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("google/siglip-base-patch16-224", device="cpu", model_kwargs={"dtype": dtype})
    # SigLIP was trained on texts padded to 64 tokens, so the default padding gives wrong vectors.
    padding = {"text": {"padding": "max_length", "max_length": 64}}
    return lambda inputs: model.encode(
        inputs, batch_size=len(inputs), convert_to_tensor=True, normalize_embeddings=True, processing_kwargs=padding
    )


@torch.inference_mode()
def main(library: str, precision: str, data: Path, column: str, output_directory: Path) -> None:
    """Embed `column` of the parquet file `data`, and write `vectors.npy` and `rate.json` to `output_directory`."""
    load_encoder = load_open_clip if library == "open_clip" else load_sentence_transformers
    encode_inputs = load_encoder(torch.bfloat16 if precision == "bf16" else torch.float32)
    values = pq.read_table(data)[column].to_pylist()

    def embed_batch(batch: list) -> torch.Tensor:
        return encode_inputs(
            [value if isinstance(value, str) else Image.open(io.BytesIO(value)).convert("RGB") for value in batch]
        )

    vectors, rates, input_count = [], [], len(values) // len(BATCH_SIZES)
    for index, batch_size in enumerate(BATCH_SIZES):
        inputs = values[index * input_count : (index + 1) * input_count]
        embed_batch(inputs[:batch_size] if precision == "bf16" else inputs[:2])  # bf16 builds kernels for each shape
        start_time = time.perf_counter()
        vectors += [embed_batch(inputs[start : start + batch_size]) for start in range(0, input_count, batch_size)]
        rates.append(input_count / (time.perf_counter() - start_time))
    np.save(output_directory / "vectors.npy", torch.cat(vectors).float().numpy())
    (output_directory / "rate.json").write_text(json.dumps(max(rates)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4], Path(sys.argv[5]))
