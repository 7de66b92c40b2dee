"""Builds and publishes a snapshot. Its shards hold disjoint items, so they can be built in parallel on any node."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.index import files
from crossray.index.image_store import link_image_packs
from crossray.index.keyword_index import write_keyword_index
from crossray.index.match_calibration import fit_match_calibrator
from crossray.index.query import get_other_modality
from crossray.index.settings import INDEX_PARAMETERS_SERIALIZER
from crossray.index.snapshot import Snapshot, SnapshotInputs, SnapshotManifest, TuningResults, get_shard_directory
from crossray.index.tuning import TUNING_QUERY_COUNT, TUNING_RESULT_SERIALIZER, build_ivf_pq_index
from crossray.index.vector_index import write_vectors
from crossray.inference.embedding_store import DatasetEmbeddings, StoredEmbeddings
from crossray.modality import MODALITIES, Modality, serialize_modality_keys
from crossray.storage import (
    StoragePath,
    delete_directory,
    find_latest_complete,
    hash_bytes,
    hash_json,
    link_or_copy,
    list_file_sizes,
    stage_directory,
    write_directory,
)

_MIN_TUNING_QUERY_COUNT = 150  # with fewer inputs of a modality, the tuning uses fallback queries


@dataclass(frozen=True)
class ShardBuildTask:
    """Everything needed to write one shard, in a form that can be sent to another node."""

    snapshot_directory: StoragePath
    shard_index: int
    embeddings: DatasetEmbeddings  # of this shard's items only
    attributes: list[pa.Array]
    tuning_queries: Mapping[Modality, np.ndarray]  # cross-modal queries, by the modality that they search
    inputs: SnapshotInputs
    previous: Snapshot | None  # the snapshot whose unchanged vector files are reused

    @property
    def directory(self) -> StoragePath:
        """The directory that the shard is written to."""
        return get_shard_directory(self.snapshot_directory, self.shard_index)

    @cached_property
    def digests(self) -> dict[Modality, str]:
        """For each modality, a hash of everything that determines the shard's vector file and FAISS index."""
        dataset, inputs = self.embeddings.dataset, self.inputs
        configuration_hash = hash_json(
            inputs.model_fingerprint,
            inputs.precision,
            INDEX_PARAMETERS_SERIALIZER.serialize(inputs.parameters),
            serialize_modality_keys(inputs.graph_names),
        ).encode()
        input_keys = zip(MODALITIES, (dataset.images.keys, dataset.captions.keys), strict=True)
        return {
            modality: hash_bytes(configuration_hash, "".join(keys.to_pylist()).encode())
            for modality, keys in input_keys
        }

    @property
    def needs_faiss(self) -> bool:
        """Whether `write_shard` will build a FAISS index, which is its only compute-intensive step."""
        return any(self._is_approximate(modality) and not self._is_unchanged(modality) for modality in MODALITIES)

    def write_shard(self) -> TuningResults:
        """Write all files of the shard, and return the search parameters and recall of its FAISS indexes, if any."""
        delete_directory(self.directory)  # an attempt on a lost node may have left partial files
        tunings = TuningResults()
        with write_directory(self.directory) as local_directory:
            items = self._build_item_table()
            with pa.ipc.new_file(local_directory / files.ITEMS_FILE, items.schema) as writer:
                writer.write_table(items.combine_chunks())
            write_keyword_index(local_directory, items, self.attributes)
            for modality in MODALITIES:
                stored = _get_stored_embeddings(self.embeddings, modality)
                if stored.tower.token_head:
                    _write_tokens(local_directory / files.get_token_file_name(modality), stored)
                if self.previous and self._is_unchanged(modality):  # for example, only an attribute has changed
                    tunings |= self._reuse_vector_index(self.previous, modality)
                else:
                    tunings |= self._write_vector_index(local_directory, modality)
        return tunings

    def _is_approximate(self, modality: Modality) -> bool:
        """Return whether the shard has too many vectors of `modality` for exact search."""
        return len(_get_stored_embeddings(self.embeddings, modality).blobs) > self.inputs.parameters.exact_up_to

    def _is_unchanged(self, modality: Modality) -> bool:
        """Return whether this shard of the previous index build has identical vector files for `modality`."""
        if not self.previous or self.shard_index >= self.previous.shard_count:
            return False
        return self.previous.manifest.shard_digests[self.shard_index][modality] == self.digests[modality]

    def _build_item_table(self) -> pa.Table:
        """Return the shard's items, with the rows of their vectors and their attributes as additional columns."""
        dataset = self.embeddings.dataset
        caption_offsets = np.searchsorted(dataset.captions.item_indices, np.arange(len(dataset) + 1))
        text_rows = pa.LargeListArray.from_arrays(caption_offsets, dataset.captions.text_indices)
        columns = ["id", IMAGE_HASH_COLUMN, "captions", "label", "group", *files.IMAGE_ADDRESS_COLUMNS]
        items = (
            dataset.items.select(columns)
            .append_column(files.IMAGE_ROW_COLUMN, pa.array(dataset.images.image_indices))
            .append_column(files.TEXT_ROWS_COLUMN, text_rows)
        )
        for attribute_index, column in enumerate(self.attributes):
            items = items.append_column(files.get_attribute_column_name(attribute_index), column)
        return items

    def _reuse_vector_index(self, previous: Snapshot, modality: Modality) -> TuningResults:
        """Link this shard's vector file and any FAISS index of `modality` from the earlier index build `previous`.

        Return the FAISS index's tuned search parameters and recall, or an empty dict if the search is exact.
        """
        for file in get_shard_directory(previous.directory, self.shard_index).glob(f"{modality}.*"):
            link_or_copy(file, self.directory / file.name)
        previous_tunings = previous.manifest.shard_tunings[self.shard_index]
        return {modality: previous_tunings[modality]} if modality in previous_tunings else {}

    def _write_vector_index(self, local_directory: Path, modality: Modality) -> TuningResults:
        """Write the vector file of `modality` to `local_directory`, and a FAISS index if there are many vectors.

        Return the FAISS index's tuned search parameters and recall, or an empty dict if the search is exact.
        """
        stored = _get_stored_embeddings(self.embeddings, modality)
        file = local_directory / files.get_vector_file_name(modality)
        write_vectors(file, map(stored.read_vectors, stored.iter_row_batches()))
        if not self._is_approximate(modality):
            return {}
        results = build_ivf_pq_index(
            file, stored.tower.embedding_dim, modality, self.tuning_queries[modality], self.inputs.parameters.recall
        )
        serialized = {
            query_modality: TUNING_RESULT_SERIALIZER.serialize(result) for query_modality, result in results.items()
        }
        return {modality: serialized}


def _write_shards_sequentially(tasks: list[ShardBuildTask]) -> list[TuningResults]:
    """Write the shard of each of `tasks` in this process, and return each shard's FAISS tuning results."""
    return [task.write_shard() for task in tasks]


def publish_snapshot(
    index_directory: StoragePath,
    embeddings: DatasetEmbeddings,
    inputs: SnapshotInputs,
    attributes: Mapping[str, pa.Array],
    as_of: float,
    embed_fallback_queries: Callable[[Modality], StoredEmbeddings],
    previous: Snapshot | None = None,
    write_shards: Callable[[list[ShardBuildTask]], Iterable[TuningResults]] = _write_shards_sequentially,
) -> Snapshot:
    """Build the next snapshot of `embeddings` in `index_directory`, publish it atomically, and return it.

    A snapshot is one immutable build of a search index.

    Args:
        index_directory: The directory of one version's snapshots. The caller must hold its exclusive lock.
        embeddings: The dataset and its vectors.
        inputs: The fingerprints and parameters to record in the manifest.
        attributes: The columns to serve, by name, with one value per item.
        as_of: When the data was read, in seconds since the epoch.
        embed_fallback_queries: Returns tuning queries of a modality. It is called only if the dataset has too few.
        previous: An undamaged snapshot whose unchanged vector files are linked instead of rebuilt.
        write_shards: Runs the tasks and returns their results in order. By default they run in this process.
    """
    dataset = embeddings.dataset
    latest_directory = find_latest_complete(index_directory)
    directory = index_directory / f"{int(latest_directory.name) + 1 if latest_directory else 1:06}"
    tuning_queries = _sample_tuning_queries(embeddings, inputs.parameters.exact_up_to, embed_fallback_queries)
    with stage_directory(directory) as staging_directory:
        tasks = [
            ShardBuildTask(
                snapshot_directory=staging_directory,
                shard_index=shard_index,
                embeddings=embeddings.select_items(item_rows),
                attributes=[column.take(item_rows) for column in attributes.values()],
                tuning_queries=tuning_queries,
                inputs=inputs,
                previous=previous,
            )
            for shard_index, item_rows in enumerate(_partition_items(embeddings, inputs.parameters.shard_vectors))
        ]
        shard_tunings = list(write_shards(tasks))
        if embeddings.images.tower.image_preprocessing:  # otherwise the packs hold region features
            link_image_packs(staging_directory, dataset)
        if calibrator := fit_match_calibrator(embeddings):
            with write_directory(staging_directory) as local_directory:
                calibrator.write_file(local_directory / files.MATCH_CALIBRATOR_FILE)
        manifest = SnapshotManifest(
            inputs=inputs,
            dataset_key=dataset.directory.name,
            as_of=as_of,
            item_count=len(dataset),
            embedding_dim=embeddings.texts.tower.embedding_dim,
            shard_tunings=shard_tunings,
            shard_digests=[task.digests for task in tasks],
            file_sizes=list_file_sizes(staging_directory),
        )
        manifest.write_file(staging_directory)
    return Snapshot(directory, manifest)


def _get_stored_embeddings(embeddings: DatasetEmbeddings, modality: Modality) -> StoredEmbeddings:
    """Return the image or the text part of `embeddings`, according to `modality`."""
    return embeddings.images if modality == "image" else embeddings.texts


def _sample_tuning_queries(
    embeddings: DatasetEmbeddings, exact_up_to: int, embed_fallback_queries: Callable[[Modality], StoredEmbeddings]
) -> dict[Modality, np.ndarray]:
    """Return query vectors of the other modality for each modality that has more than `exact_up_to` vectors.

    The queries tune approximate search. `embed_fallback_queries` supplies them if the dataset has too few.
    """
    queries = {}
    for modality in MODALITIES:
        if len(_get_stored_embeddings(embeddings, modality).blobs) <= exact_up_to:
            continue
        query_modality = get_other_modality(modality)
        source = _get_stored_embeddings(embeddings, query_modality)
        if len(source.blobs) < _MIN_TUNING_QUERY_COUNT:
            source = embed_fallback_queries(query_modality)
        rows = np.random.default_rng(0).permutation(len(source.blobs))[:TUNING_QUERY_COUNT]
        queries[modality] = source.read_vectors(rows)
    return queries


def _partition_items(embeddings: DatasetEmbeddings, max_shard_vectors: int) -> list[np.ndarray]:
    """Split the item indices into shards: consecutive, balanced ranges of about `max_shard_vectors` vectors at most."""
    dataset = embeddings.dataset
    item_rows = np.arange(len(dataset))
    if len(embeddings.images.blobs) + len(embeddings.texts.blobs) <= max_shard_vectors:
        return [item_rows]
    caption_counts = np.bincount(dataset.captions.item_indices, minlength=len(dataset))
    cumulative_counts = ((dataset.images.image_indices >= 0) + caption_counts).cumsum()
    vector_count = cumulative_counts[-1]
    shard_count = (vector_count + max_shard_vectors - 1) // max_shard_vectors
    shard_indices = (cumulative_counts - 1) * shard_count // vector_count
    return np.split(item_rows, np.flatnonzero(np.diff(shard_indices)) + 1)


def _write_tokens(path: Path, stored: StoredEmbeddings) -> None:
    """Write a Lance table to `path` with the fp16 token features of each vector in `stored`, for reranking."""
    schema = pa.schema({files.TOKENS_COLUMN: pa.large_binary()})
    token_batches = (stored.read_output(rows).tokens or () for rows in stored.iter_row_batches())
    record_batches = (pa.record_batch([[tokens.tobytes() for tokens in batch]], schema) for batch in token_batches)
    files.import_lance().write_dataset(pa.RecordBatchReader.from_batches(schema, record_batches), str(path))
