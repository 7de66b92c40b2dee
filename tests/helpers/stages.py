"""Runs the library's stages (prepare, train, embed, index) in the test process, without Ray or MLflow."""

import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import torch

from crossray.data.attributes import build_attribute_columns, get_attribute_type
from crossray.data.dataset import Dataset
from crossray.data.readers.format_detection import create_read_plan
from crossray.data.row_validation import VALIDATED_ROW_SCHEMA, validate_rows
from crossray.data.settings import DataSettings
from crossray.data.writer import write_dataset
from crossray.index.builder import publish_snapshot
from crossray.index.query import Query, QueryTerm, SearchOptions
from crossray.index.settings import IndexParameters
from crossray.index.snapshot import Snapshot, SnapshotInputs
from crossray.inference.embedding_store import DatasetEmbeddings, StoredEmbeddings
from crossray.inference.encoder import Encoder
from crossray.inference.encoder_output import EncoderOutput
from crossray.inference.feature_cache import FeatureCache
from crossray.methods.weighted_sum import select_sampler
from crossray.modality import MODALITIES, Modality
from crossray.model import spec
from crossray.model.inputs import InputSource
from crossray.model.serialization import load_model, save_model
from crossray.model.spec import ModelSpec, truncate_image_hashes
from crossray.storage.packs import BlobColumn
from crossray.training.batch_sampler import GlobalBatchSampler
from crossray.training.data_loading import SplitLoader, prefetch_batches
from crossray.training.distributed import get_rank, get_world_size
from crossray.training.settings import TrainingSettings
from crossray.training.trainer import LocalBatch, Trainer
from crossray.workspace import Workspace
from helpers import synthetic_data


def prepare_locally(data: Path | str, **data_settings: Any) -> Dataset:
    """Read and validate the input `data`, and return it as a new dataset in the current workspace."""
    directory = Workspace.current().root / f"prepared-{uuid.uuid4().hex}"
    plan = create_read_plan(str(data), DataSettings(**data_settings))
    directory.mkdir()
    tables = [validate_rows(task.read_rows(), directory / f"{index}.pack") for index, task in enumerate(plan.tasks)]
    rows = pa.concat_tables([VALIDATED_ROW_SCHEMA.empty_table(), *tables])
    write_dataset(directory, rows, str(data), len(plan.source_files))
    return Dataset.open(directory)


def prepare_rows(directory: Path, rows: list[dict], **data_settings: Any) -> Dataset:
    """Write `rows` to a parquet file in `directory`, and return the dataset prepared from it."""
    return prepare_locally(synthetic_data.write_parquet(directory / "rows.parquet", rows), **data_settings)


def build_split_loader(
    model_directory: Path, split: Dataset, frozen_layer_count: int | None = None, device="cpu", precision="fp32"
) -> SplitLoader:
    """Return a loader for `split`. With `frozen_layer_count`, it reads those layers' output from a new cache."""
    sources = []
    for modality in MODALITIES:
        keys, source = split.get_tower_inputs(ModelSpec.from_directory(model_directory).get_tower(modality))
        if frozen_layer_count:
            encoder = Encoder(model_directory, device, precision)
            rows = source.read_rows(np.arange(len(keys)))
            cache = FeatureCache(split.directory / uuid.uuid4().hex)
            cache.add_rows(keys.to_pylist(), encoder.compute_hidden_states(modality, rows, frozen_layer_count))
            source = InputSource(cache.require_rows(keys), is_cached=True)
        sources.append(source)
    return SplitLoader(split.build_pair_index(), *sources)


def build_trainer(
    model_directory: Path,
    loader: SplitLoader,
    /,
    chunk_size: int | None = None,
    options: dict[str, dict] | None = None,
    device="cpu",
    precision="fp32",
    **training_settings: Any,
) -> Trainer:
    """Return a trainer with defaults that suit the tiny models. `options` holds each method's settings."""
    settings = TrainingSettings(**{"batch_size": 14, "learning_rate": 1e-3, **training_settings})
    options = {name: (options or {}).get(name, {}) for name in settings.method_weights}
    batch_sampler = GlobalBatchSampler.from_pairs(loader.pairs, settings, select_sampler(options))
    return Trainer(load_model(model_directory), options, batch_sampler, torch.device(device), precision, chunk_size)


def iterate_batches(trainer: Trainer, loader: SplitLoader, first_step: int = 0) -> Iterator[LocalBatch]:
    """Return this rank's batches from `first_step` to the end of the run."""
    raw_batches = (
        loader.read_batch(trainer.batch_sampler.sample_batch(step), get_rank(), get_world_size())
        for step in range(first_step, trainer.batch_sampler.step_count)
    )
    return prefetch_batches(trainer, loader, raw_batches)


def compute_first_gradients(model_directory: Path, loader: SplitLoader, **settings: Any) -> dict[str, torch.Tensor]:
    """Return the "loss", the parameters' gradients and the method's buffers after a new trainer's first batch.

    `settings` are keyword arguments of `build_trainer`.
    """
    trainer = build_trainer(model_directory, loader, **settings)
    with mock.patch.object(spec, "_MIN_MERGED_TOKENS", 1):  # the tiny towers have too few tokens to merge otherwise
        loss = trainer.compute_gradients(next(iterate_batches(trainer, loader)))["loss"].detach()
    gradients = {name: parameter.grad for name, parameter in trainer.trainable_parameters.items()}
    return {"loss": loss, **gradients, **dict(trainer.method.named_buffers())}


def write_fine_tuned_model(base_model: Path, dataset: Dataset, output_directory: Path) -> Path:
    """Fine-tune `base_model` on the synthetic `dataset`, save it in `output_directory`, and return that directory."""
    loader = build_split_loader(base_model, dataset.select_training_items())
    trainer = build_trainer(base_model, loader, epochs=6, learning_rate=3e-3)
    for batch in iterate_batches(trainer, loader):
        trainer.run_step(batch)
    training_and_validation = dataset.drop_items(dataset.items["split"].to_numpy() == "test")
    trainer.model.training_image_hashes = truncate_image_hashes(training_and_validation.images.keys.to_pylist())
    save_model(trainer.model, output_directory)
    return output_directory


def embed_locally(model_directory: Path, dataset: Dataset) -> DatasetEmbeddings:
    """Return the fp32 embeddings of all images and captions of `dataset`."""
    encoder = Encoder(model_directory, "cpu", "fp32")
    embeddings = []
    for modality in MODALITIES:
        tower = encoder.spec.get_tower(modality)
        keys, source = dataset.get_tower_inputs(tower)
        rows = encoder.encode_rows(modality, source.read_rows(np.arange(len(keys)))).serialize_rows()
        embeddings.append(StoredEmbeddings(BlobColumn.write(dataset.directory / uuid.uuid4().hex, rows), tower))
    return DatasetEmbeddings(dataset, *embeddings)


def publish_index(
    directory: Path,
    embeddings: DatasetEmbeddings,
    fallback_queries=None,
    attributes: Sequence[str] = (),
    **index_parameters: Any,
) -> Snapshot:
    """Index `embeddings` with the columns `attributes`, and publish the result as the next snapshot in `directory`."""
    columns = build_attribute_columns(embeddings.dataset.items, list(attributes))
    attribute_types = {name: get_attribute_type(column) for name, column in columns.items()}
    inputs = SnapshotInputs("model", "data", "fp32", attribute_types, IndexParameters(**index_parameters))
    previous_snapshot = Snapshot.find_latest(directory)
    return publish_snapshot(directory, embeddings, inputs, columns, 0, fallback_queries, previous_snapshot)


def search_queries(index, modality: Modality, queries: EncoderOutput, options: list[SearchOptions]) -> list[list[dict]]:
    """Search `index` with each of the encoded `queries` and its entry of `options`, and return the hits of each."""
    return [
        index.search(Query([QueryTerm(modality, query)], query_options))
        for query, query_options in zip(queries.split_rows(), options, strict=True)
    ]
