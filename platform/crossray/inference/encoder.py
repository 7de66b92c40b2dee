"""The `Encoder`, through which every command, service and API turns images and texts into embeddings."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from crossray.errors import UserError
from crossray.inference.cuda_graphs import MAX_CUDA_GRAPH_BATCH_SIZE, CudaGraphRunner
from crossray.inference.encoder_output import EncoderOutput
from crossray.inference.engine import Engine, parse_graph_layer_count
from crossray.inference.int8 import Int8Graph, is_int8_supported
from crossray.inference.prepacking import prepack_linear_layers
from crossray.modality import Modality
from crossray.model.device import TORCH_DTYPES, choose_device, choose_precision
from crossray.model.device_transfer import copy_to_host, synchronize_launches
from crossray.model.golden_vectors import verify_golden_vectors
from crossray.model.inputs import preprocess_image
from crossray.model.serialization import download_tower_directory, load_tower
from crossray.model.spec import ModelSpec, Precision
from crossray.model.tokenization import MAX_SPECIAL_TOKENS, tokenize_texts
from crossray.model.towers.base import Tower
from crossray.model.towers.batch import TowerInputs, TowerOutput
from crossray.preprocessing.text import normalize_text
from crossray.storage import StoragePath, download_to_cache

ImageInput = bytes | str | os.PathLike[str] | Image.Image  # the content of an image file, its path, or a Pillow image

# A CPU is fastest when a batch fits in its caches, while a GPU needs large batches to be saturated.
_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 65536}
_PIXELS_PER_TOKEN = 16 * 16
_BATCHES_PER_CALL = 16


class Encoder:
    """Computes embeddings with a saved model. `crossray.load` returns one. It can be shared between threads.

    Each tower is loaded at its first use, and is then verified against the model's golden vectors.

    Attributes:
        model_directory: The directory of the saved model.
        spec: The model's specification.
        device: The device that runs the towers.
        precision: The dtype of everything that runs in torch.
        engine: The precision and any int8 graphs.
    """

    def __init__(
        self,
        model_directory: StoragePath,
        device: str | None = None,
        precision: Precision | None = None,
        graphs: Mapping[Modality, StoragePath] | None = None,
        int8_thread_count: int | None = None,
    ) -> None:
        """Open the model that is saved in `model_directory`.

        Args:
            model_directory: A directory that `save_model` wrote.
            device: A torch device name. The default is a GPU if there is one. With `graphs`, the CPU is always used.
            precision: "bf16" or "fp32". The default is the faster one on `device`.
            graphs: The int8 graph directory for each tower whose lower layers run in int8.
            int8_thread_count: The thread count of each int8 graph. The default is torch's thread count.
        """
        self.model_directory = model_directory
        self.spec = ModelSpec.from_directory(model_directory)
        self.device = torch.device("cpu" if graphs else device or choose_device())
        self.precision = precision or choose_precision(self.device)
        self.engine = Engine(self.precision, graphs or {})
        self._int8_thread_count = int8_thread_count
        self._towers: dict[Modality, Tower] = {}
        self._cuda_graph_runners: dict[Modality, CudaGraphRunner] = {}
        self._load_lock = threading.Lock()
        self._launch_lock = threading.Lock()

    @classmethod
    def from_engine(
        cls,
        model_directory: StoragePath,
        engine: Engine,
        device: str | None = None,
        int8_thread_count: int | None = None,
    ) -> Encoder:
        """Return an encoder that runs the model in `model_directory` with `engine`.

        An engine is a floating-point precision, plus any int8 OpenVINO models that replace the lower layers.
        """
        return cls(model_directory, device, engine.precision, engine.graphs, int8_thread_count)

    @property
    def embedding_dim(self) -> int:
        """The length of each embedding."""
        return self.spec.text.embedding_dim

    def encode_texts(self, texts: str | Sequence[str]) -> np.ndarray:
        """Return the float32 unit vectors of `texts`: [N, embedding_dim], or [embedding_dim] for a single string.

        A text that exceeds the model's maximum sequence length is truncated.
        """
        if isinstance(texts, str):
            return self.encode_texts([texts])[0]
        unique_indices: dict[str, int] = {}  # each distinct text is encoded only once
        text_indices = [unique_indices.setdefault(normalize_text(text), len(unique_indices)) for text in texts]
        return self._encode_vectors("text", map(str.encode, unique_indices))[text_indices]

    def encode_images(self, images: ImageInput | Sequence[ImageInput]) -> np.ndarray:
        """Return the float32 unit vectors of `images`: [N, embedding_dim], or [embedding_dim] for a single image.

        Each image is the content of an image file, its path, or a Pillow image. Raises `UserError` if one cannot be
        decoded.
        """
        if isinstance(images, bytes | str | os.PathLike | Image.Image):
            return self.encode_images([images])[0]
        return self._encode_vectors("image", self._preprocess_images(images))

    def preprocess_image(self, image: ImageInput) -> bytes:
        """Decode and resize `image`, and return its pixels as bytes: one input row for `encode_rows`."""
        return preprocess_image(_read_image_bytes(image), self.spec.image)

    def is_truncated(self, text_row: bytes) -> bool:
        """Return whether the normalized UTF-8 text `text_row` exceeds the model's maximum token count."""
        max_length = self.spec.text.max_sequence_length
        if len(text_row) <= max_length - MAX_SPECIAL_TOKENS:  # every other token covers at least one byte
            return False
        [token_ids] = tokenize_texts(self.get_tower("text").tokenizer, [text_row.decode()], max_length + 1)
        return len(token_ids) > max_length

    @torch.inference_mode()
    def encode_rows(self, modality: Modality, rows: Iterable[bytes], is_cached: bool = False) -> EncoderOutput:
        """Return the embeddings of preprocessed `rows`, and their token features if the model has a reranker.

        If `is_cached` is true, `rows` is the output of `compute_hidden_states` for the tower's `frozen_layer_count`.
        """
        tower = self.get_tower(modality)
        cuda_graph_runner = None if is_cached else self._cuda_graph_runners.get(modality)

        def encode_batch(batch: TowerInputs) -> TowerOutput:
            """Run the tower on `batch`, by replaying a CUDA graph if one was captured and the batch is small enough."""
            if cuda_graph_runner and len(batch.values) <= MAX_CUDA_GRAPH_BATCH_SIZE:
                return cuda_graph_runner(batch.to(self.device))
            return tower(batch.to(self.device))

        with synchronize_launches(self.device, self._launch_lock):
            batches = self._collate_batches(tower, rows, is_cached)
            outputs = [encode_batch(batch).map_tensors(copy_to_host) for batch in batches]
        return concatenate_outputs(outputs, self.embedding_dim)

    @torch.inference_mode()
    def compute_hidden_states(self, modality: Modality, rows: Sequence[bytes], layer_count: int) -> list[bytes]:
        """Return the serialized hidden states of each of the preprocessed `rows` after `layer_count` layers."""
        tower = self.get_tower(modality)
        with synchronize_launches(self.device, self._launch_lock):
            hidden_batches = [
                batch._replace(values=copy_to_host(tower.forward_frozen(batch.to(self.device), layer_count)))
                for batch in self._collate_batches(tower, rows)
            ]
        return [row for batch in hidden_batches for row in tower.serialize_hidden_states(batch)]

    def prepare_for_queries(self, modality: Modality) -> None:
        """Load the tower for `modality` and, on a GPU, capture CUDA graphs for small batches if it supports them.

        No other thread may use the GPU during this call.
        """
        tower = self.get_tower(modality)
        if tower.supports_cuda_graphs and self.device.type == "cuda":
            self._cuda_graph_runners[modality] = CudaGraphRunner(tower)

    def get_tower(self, modality: Modality) -> Tower:
        """Return the tower for `modality`, loading it at the first call."""
        with self._load_lock, torch.inference_mode(False):
            if modality not in self._towers:
                self._towers[modality] = self._load_tower(modality)
            return self._towers[modality]

    def _load_tower(self, modality: Modality) -> Tower:
        """Load the tower for `modality`, optimize it for the engine, and verify its golden vectors.

        Golden vectors are embeddings of fixed inputs, saved with the model to detect a change in its output.
        """
        tower = load_tower(self.model_directory, modality, TORCH_DTYPES[self.precision]).to(self.device)
        graph_directory = self.engine.graphs.get(modality)
        if graph_directory:
            tower.attach_int8_graph(self._load_int8_graph(graph_directory), parse_graph_layer_count(graph_directory))
        if self.device.type == "cpu" and self.precision == "bf16":
            prepack_linear_layers(tower)
        tower_directory = download_tower_directory(self.model_directory, modality)
        verify_golden_vectors(tower, tower_directory, "int8" if graph_directory else self.precision)
        return tower

    def _load_int8_graph(self, graph_directory: StoragePath) -> Int8Graph:
        """Compile the int8 OpenVINO model in `graph_directory`. Raise `UserError` if it is missing or unsupported."""
        if not is_int8_supported():
            raise UserError(
                "This index was built in int8, which needs OpenVINO and an x86 CPU with AVX2. "
                "Run `crossray index` on this machine to rebuild it without int8."
            )
        if not self.engine.is_complete:
            expected_directories = " and ".join(map(str, self.engine.graphs.values()))
            raise UserError(
                f"This index's int8 engine is missing or incomplete (expected in {expected_directories}). "
                "Run `crossray index` again."
            )
        return Int8Graph(download_to_cache(graph_directory), self._int8_thread_count or torch.get_num_threads())

    def _encode_vectors(self, modality: Modality, rows: Iterator[bytes]) -> np.ndarray:
        """Return the [N, D] embeddings of preprocessed `rows`, in chunks so that token features do not accumulate."""
        rows_per_call = _BATCHES_PER_CALL * choose_batch_size(self.get_tower(modality), self.device)
        vector_chunks = []
        while True:
            vector_chunks.append(self.encode_rows(modality, islice(rows, rows_per_call)).vectors)
            if len(vector_chunks[-1]) < rows_per_call:
                return np.concatenate(vector_chunks)

    def _collate_batches(self, tower: Tower, rows: Iterable[bytes], is_cached: bool = False) -> Iterator[TowerInputs]:
        """Yield `rows` as padded batches for `tower`. With `is_cached`, the rows are serialized hidden states."""
        cached_dtype = TORCH_DTYPES[self.precision] if is_cached else None
        for batch_rows in batched(rows, choose_batch_size(tower, self.device)):
            yield tower.collate_rows(batch_rows, cached_dtype)

    def _preprocess_images(self, images: Sequence[ImageInput]) -> Iterator[bytes]:
        """Yield the preprocessed row of each of `images`, decoding only one batch ahead to bound memory.

        For a GPU, which encodes faster than one core decodes, the images are decoded in a thread pool.
        """
        batch_size = choose_batch_size(self.get_tower("image"), self.device)
        use_threads = self.device.type == "cuda" and len(images) > 1
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            for batch_images in batched(images, batch_size):
                yield from (executor.map if use_threads else map)(self.preprocess_image, batch_images)


def choose_batch_size(tower: Tower, device: torch.device) -> int:
    """Return the number of inputs for one inference batch of `tower` on `device`."""
    token_count = tower.spec.max_sequence_length
    if preprocessing := tower.spec.image_preprocessing:
        # A detector outputs few tokens for a large image, so the cost is also estimated from the pixel count.
        token_count = max(token_count, preprocessing.resize.height * preprocessing.resize.width // _PIXELS_PER_TOKEN)
    return max(1, _TOKENS_PER_BATCH.get(device.type, _TOKENS_PER_BATCH["cpu"]) // token_count)


def concatenate_outputs(outputs: list[TowerOutput], embedding_dim: int) -> EncoderOutput:
    """Return the batches in `outputs` as one `EncoderOutput` on the host, with fp16 token features and no padding."""
    if not outputs:
        return EncoderOutput(np.empty((0, embedding_dim), np.float32))
    tokens = [
        row_tokens[row_mask].numpy()
        for output in outputs
        if output.tokens is not None and output.mask is not None
        for row_tokens, row_mask in zip(output.tokens.half().cpu(), output.mask.cpu(), strict=True)
    ]
    return EncoderOutput(torch.cat([output.vectors for output in outputs]).cpu().numpy(), tokens or None)


def _read_image_bytes(image: ImageInput) -> bytes:
    """Return `image` as the content of a file. A Pillow image is encoded losslessly, with its EXIF orientation."""
    if isinstance(image, Image.Image):
        buffer = io.BytesIO()
        image_format = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
        image.save(buffer, image_format, exif=image.getexif(), compress_level=0)
        return buffer.getvalue()
    return image if isinstance(image, bytes) else Path(image).read_bytes()
