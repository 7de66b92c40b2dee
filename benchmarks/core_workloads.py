"""Crossray's workloads for `core.py`. They call the library as the jobs do, but without Ray."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from crossray.data.pairs import PairIndex
from crossray.inference.encoder import Encoder
from crossray.inference.engine import CONCURRENT_CALLS_PER_GPU
from crossray.methods.samplers import RandomSampler
from crossray.modality import MODALITIES, Modality
from crossray.model.inputs import InputSource, preprocess_image
from crossray.model.serialization import load_model
from crossray.training.batch_sampler import GlobalBatchSampler
from crossray.training.data_loading import RawBatch, SplitLoader, prefetch_batches
from crossray.training.settings import TrainingSettings
from crossray.training.trainer import Trainer

# Processes some rows, waits for the device to finish, and returns the number of rows.
Workload = Callable[[], int]


@dataclass(frozen=True)
class CrossrayWorkloads:
    """Creates workloads for the model in `model_directory`, on the preprocessed `rows` of each modality."""

    model_directory: Path
    rows: dict[Modality, list[bytes]]
    is_compiled: bool

    def create_embedding_workload(self, modality: Modality, batch_size: int, batch_count: int) -> Workload:
        """Return a workload that embeds `batch_count` batches, passing two at a time to the encoder."""
        encoder, rows = self._load_encoder(modality), cycle(self.rows[modality])
        call_count = batch_count // 2
        return lambda: _encode_batches(
            encoder, modality, (list(islice(rows, 2 * batch_size)) for _ in range(call_count))
        )

    def create_query_workload(self, modality: Modality, query_count: int) -> Workload:
        """Return a workload that embeds `query_count` rows one at a time, as the service does."""
        encoder = Encoder(self.model_directory)
        encoder.prepare_for_queries(modality)
        return lambda: len([encoder.encode_rows(modality, [row]) for row in self.rows[modality][:query_count]])

    def create_file_workload(self, files: list[bytes], batch_size: int, process_count: int) -> Workload:
        """Return a workload that decodes and embeds image `files`.

        `process_count` processes decode into shared memory, as Ray Data's tasks do.
        """
        encoder = self._load_encoder("image")
        tower = encoder.spec.image

        def decode_files(batch: list[bytes]) -> torch.Tensor:
            pixels = bytearray().join(preprocess_image(file, tower) for file in batch)
            return torch.frombuffer(pixels, dtype=torch.uint8).view(len(batch), -1)

        loader = DataLoader(
            files,
            batch_size,
            collate_fn=decode_files,
            num_workers=process_count,
            persistent_workers=True,
            multiprocessing_context="fork",
        )
        return lambda: _encode_batches(encoder, "image", ([row.data for row in batch.numpy()] for batch in loader))

    def create_training_workload(
        self, batch_size: int, step_count: int, captions_per_image: int = 1, **training_settings: Any
    ) -> Workload:
        """Return a workload that trains for `step_count` steps, and counts the captions.

        Some images share a caption, so the batches vary in shape as real ones do.
        """
        encoder = Encoder(self.model_directory)
        settings = TrainingSettings(batch_size=batch_size, epochs=1000, **training_settings)
        items = np.arange(8 * batch_size)
        text_count, caption_count = 20 * batch_size * captions_per_image, len(items) * captions_per_image
        text_indices = np.random.default_rng(0).integers(text_count, size=caption_count)
        pairs = PairIndex(items, -np.ones_like(items), items % 8, text_indices, items.repeat(captions_per_image))
        sampler = GlobalBatchSampler.from_pairs(pairs, settings, RandomSampler())
        trainer = Trainer(load_model(self.model_directory), {}, sampler, encoder.device, encoder.precision)
        input_rows, sources = {}, []
        for modality in MODALITIES:
            rows = self.rows[modality][: 2 * batch_size]
            frozen_count = settings.count_frozen_layers(encoder.spec.get_tower(modality))
            input_rows[modality] = encoder.compute_hidden_states(modality, rows, frozen_count) if frozen_count else rows
            sources.append(InputSource(None, is_cached=bool(frozen_count)))
            if self.is_compiled:
                trainer.model.get_tower(modality).compile_layers()

        def select_rows(modality: Modality, indices: np.ndarray) -> list[bytes]:
            rows = input_rows[modality]
            return [rows[index % len(rows)] for index in indices]

        def read_batch(step: int) -> RawBatch:
            indices = sampler.sample_batch(step)
            return step, select_rows("image", indices.images), select_rows("text", indices.texts)

        batches = prefetch_batches(trainer, SplitLoader(pairs, *sources), map(read_batch, count()))

        def run_step() -> int:
            batch = next(batches)
            metrics = trainer.run_step(batch)
            assert np.isfinite(metrics["gradient_norm"])
            return len(batch.indices.texts)

        return lambda: sum(run_step() for _ in range(step_count))

    def _load_encoder(self, modality: Modality) -> Encoder:
        encoder = Encoder(self.model_directory)
        if self.is_compiled:
            encoder.get_tower(modality).compile_layers()
        return encoder


def _encode_batches(encoder: Encoder, modality: Modality, batches: Iterable[list[bytes]]) -> int:
    """Encode `batches` with the concurrency of an embedding actor, and return the number of rows."""
    concurrency = CONCURRENT_CALLS_PER_GPU if encoder.device.type == "cuda" else 1
    row_count = 0
    with ThreadPoolExecutor(concurrency) as executor:
        pending: deque[Future] = deque()
        for batch in batches:
            pending.append(executor.submit(encoder.encode_rows, modality, batch))
            if len(pending) > concurrency:
                row_count += len(pending.popleft().result().vectors)
        return row_count + sum(len(future.result().vectors) for future in pending)
