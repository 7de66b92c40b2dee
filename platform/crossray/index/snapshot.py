"""A snapshot: one dataset embedded by one model, stored as shards in an immutable, numbered directory."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from crossray.data.attributes import AttributeType
from crossray.errors import UserError
from crossray.index.files import FAISS_SUFFIX, ITEMS_FILE, MANIFEST_FILE, MATCH_CALIBRATOR_FILE, VECTOR_SUFFIX
from crossray.index.match_calibration import MatchCalibrator
from crossray.index.settings import INDEX_PARAMETERS_SERIALIZER, IndexParameters
from crossray.inference.engine import Engine
from crossray.logs import log_suppressed
from crossray.modality import Modality, deserialize_modality_keys, serialize_modality_keys
from crossray.model.spec import Precision
from crossray.serialization import RecordSerializer
from crossray.storage import (
    StoragePath,
    download_to_cache,
    find_latest_complete,
    list_file_sizes,
    read_manifest,
    write_manifest,
)
from crossray.workspace import Workspace

_FORMAT_VERSION = 1

# A shard's serialized `TuningResult`s, by the modality that is searched approximately and then by the query's modality.
TuningResults = dict[Modality, dict[Modality, dict[str, Any]]]


@dataclass(frozen=True)
class SnapshotInputs:
    """Everything that a snapshot is built from. Snapshots with equal inputs return the same hits."""

    model_fingerprint: str
    dataset_fingerprint: str
    precision: Precision
    attributes: dict[str, AttributeType]
    parameters: IndexParameters
    graph_names: dict[Modality, str] = field(default_factory=dict)  # the int8 graphs in the workspace, if any

    def resolve_engine(self, workspace: Workspace) -> Engine:
        """Return the engine that embedded this index, and lock its int8 directories against garbage collection.

        An engine is a floating-point precision, plus any int8 OpenVINO models that replace the lower layers.
        """
        return Engine.from_graph_names(workspace, self.precision, self.graph_names)


@dataclass(frozen=True)
class SnapshotManifest:
    """The contents of a snapshot's `snapshot.json`."""

    inputs: SnapshotInputs
    dataset_key: str = field(compare=False)  # the name of the dataset's directory in the workspace
    as_of: float = field(compare=False)  # when the data was last read, in seconds since the epoch
    item_count: int
    embedding_dim: int
    shard_tunings: list[TuningResults]
    shard_digests: list[dict[Modality, str]]  # for each shard, a hash of the inputs of each modality's vector files
    file_sizes: dict[str, int]  # in bytes, by the path relative to the snapshot's directory

    def write_file(self, snapshot_directory: StoragePath) -> None:
        """Write this manifest atomically to `snapshot.json` in `snapshot_directory`."""
        write_manifest(snapshot_directory / MANIFEST_FILE, _FORMAT_VERSION, MANIFEST_SERIALIZER.serialize(self))


class _GraphNamesSerializer:
    """Converts the keys of `SnapshotInputs.graph_names` to and from the stored modality names."""

    def serialize(self, graph_names: dict[Modality, str], /) -> dict[str, Any]:
        """Return `graph_names`, the directory names of int8 models, keyed by "picture" and "text" for storage."""
        return serialize_modality_keys(graph_names)

    def deserialize(self, content: Mapping[str, Any], /) -> dict[Modality, str]:
        """Return the int8 models' directory names in `content`, with the stored keys converted to modalities."""
        return deserialize_modality_keys(content)


_INPUTS_SERIALIZER = RecordSerializer(
    SnapshotInputs,
    model="model_fingerprint",
    dataset="dataset_fingerprint",
    precision="precision",
    attributes="attributes",
    layout=("parameters", INDEX_PARAMETERS_SERIALIZER),
    graphs=("graph_names", _GraphNamesSerializer()),
)
MANIFEST_SERIALIZER = RecordSerializer(
    SnapshotManifest,
    content=("inputs", _INPUTS_SERIALIZER),
    source="dataset_key",
    as_of="as_of",
    items="item_count",
    width="embedding_dim",
    shards="shard_tunings",
    vectors="shard_digests",
    files="file_sizes",
)


@dataclass(frozen=True)
class Snapshot:
    """A published snapshot. Its `directory` is `indexes/NAME/VERSION/NUMBER` in the workspace."""

    directory: StoragePath
    manifest: SnapshotManifest

    @classmethod
    def find_latest(cls, snapshots_directory: StoragePath) -> Snapshot | None:
        """Return the latest complete snapshot (index build) in one version's `snapshots_directory`, or None.

        A missing or corrupt manifest also gives None, so that the index can be built again.
        """
        directory = find_latest_complete(snapshots_directory)
        if not directory:
            return None
        with log_suppressed(f"Ignoring the snapshot {directory}", FileNotFoundError, ValueError, KeyError, TypeError):
            content = read_manifest(directory / MANIFEST_FILE, _FORMAT_VERSION)
            return cls(directory, MANIFEST_SERIALIZER.deserialize(content))
        return None

    @classmethod
    def list_latest_per_version(cls, collection_directory: StoragePath) -> list[Snapshot]:
        """Return the latest index snapshot of each model version in `collection_directory`, oldest data first."""
        snapshots = filter(None, map(cls.find_latest, collection_directory.glob("[0-9]*")))
        return sorted(snapshots, key=lambda snapshot: snapshot.manifest.as_of)

    @classmethod
    def find_newest(cls, collection_directory: StoragePath, versions: Container[int | None]) -> Snapshot | None:
        """Return the latest index snapshot of whichever of `versions` has the newest data, or None if none has one."""
        snapshots = reversed(cls.list_latest_per_version(collection_directory))
        return next((snapshot for snapshot in snapshots if int(snapshot.directory.parent.name) in versions), None)

    @property
    def number(self) -> int:
        """The sequence number of this index build among those of its model version, starting at 1."""
        return int(self.directory.name)

    @property
    def shard_count(self) -> int:
        """The number of shards, which is at least 1."""
        return len(self.manifest.shard_tunings)

    @property
    def memory_bytes(self) -> int:
        """The approximate memory needed to search all shards: the FAISS indexes, plus the vectors that have none."""
        sizes = self.manifest.file_sizes
        vector_files = [name for name in sizes if name.endswith(VECTOR_SUFFIX)]
        return sum(sizes.get(name.removesuffix(VECTOR_SUFFIX) + FAISS_SUFFIX, sizes[name]) for name in vector_files)

    @property
    def min_recall(self) -> float | None:
        """The lowest recall measured in any shard and direction, or None if all search is exact."""
        recalls = (
            result["recall"]
            for tunings in self.manifest.shard_tunings
            for results in tunings.values()
            for result in results.values()
        )
        return min(recalls, default=None)

    def is_staler_than(self, other: Snapshot) -> bool:
        """Return whether the index build `other` has different data or attributes, read later than this one's."""
        inputs, other_inputs = self.manifest.inputs, other.manifest.inputs
        is_different = (
            inputs.dataset_fingerprint != other_inputs.dataset_fingerprint
            or inputs.attributes != other_inputs.attributes
        )
        return is_different and self.manifest.as_of < other.manifest.as_of

    def update_data_timestamp(self, dataset_key: str, as_of: float) -> None:
        """Record in this index's manifest that identical data was read at time `as_of`, as the dataset `dataset_key`.

        This is the only change that is ever made to a published snapshot.
        """
        manifest = replace(self.manifest, dataset_key=dataset_key, as_of=max(as_of, self.manifest.as_of))
        manifest.write_file(self.directory)

    def validate_for_model(self, model_fingerprint: str) -> None:
        """Raise `UserError` if this index was built by a model without the hash `model_fingerprint`, or is damaged."""
        version_directory = self.directory.parent
        remedy = f"Rebuild it with `crossray index {version_directory.parent.name}/{version_directory.name} DATA`."
        if self.manifest.inputs.model_fingerprint != model_fingerprint:
            raise UserError(f"Index snapshot {self.number} was built by another model. {remedy}")
        if file_name := self.find_damaged_file():
            actual_size = list_file_sizes(self.directory).get(file_name)
            state = "is missing" if actual_size is None else f"has {actual_size:,} bytes"
            raise UserError(
                f"Index snapshot {self.number} is incomplete: {file_name} {state}, "
                f"expected {self.manifest.file_sizes[file_name]:,} bytes. {remedy}"
            )

    def find_damaged_file(self) -> str | None:
        """Return the relative path of a file that is missing or whose size differs from the manifest's, or None."""
        actual_sizes = list_file_sizes(self.directory)
        return next((name for name, size in self.manifest.file_sizes.items() if actual_sizes.get(name) != size), None)

    def read_shard_items(self, shard_index: int) -> pa.Table:
        """Return the item table of one shard.

        The table is memory-mapped, so that the replicas on a machine share it and reading a row takes microseconds.
        """
        file = download_to_cache(get_shard_directory(self.directory, shard_index) / ITEMS_FILE)
        return pa.ipc.open_file(pa.memory_map(str(file))).read_all()

    def read_items(self, columns: list[str]) -> pa.Table:
        """Return `columns` of the items of all shards."""
        return pa.concat_tables(self.read_shard_items(index).select(columns) for index in range(self.shard_count))

    def load_match_calibrator(self) -> MatchCalibrator | None:
        """Return the stored model of image-text match probabilities, or None if there were too few pairs to fit one."""
        if MATCH_CALIBRATOR_FILE not in self.manifest.file_sizes:
            return None
        return MatchCalibrator.from_file(self.directory / MATCH_CALIBRATOR_FILE)


def get_shard_directory(snapshot_directory: StoragePath, shard_index: int) -> StoragePath:
    """Return the directory of shard `shard_index` in `snapshot_directory`."""
    return snapshot_directory / f"shard-{shard_index:03}"
