"""A release: a registered version, one of its index snapshots, and the engine that built it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from crossray.errors import UserError
from crossray.index.snapshot import MANIFEST_SERIALIZER, Snapshot
from crossray.inference.engine import Engine
from crossray.modality import deserialize_modality_keys, serialize_modality_keys
from crossray.model.spec import ModelSpec
from crossray.registry.references import ResolvedVersion, is_version_reference, resolve_model_path, resolve_version
from crossray.storage import StoragePath, acquire_shared_lock, parse_path, release_shared_lock
from crossray.workspace import Workspace

if TYPE_CHECKING:
    from crossray.index.search import SearchIndex, ShardSet
    from crossray.inference.encoder import Encoder


@dataclass(frozen=True)
class Release:
    """Everything that answers a search. All references are resolved, so loading a release does not need MLflow."""

    version: ResolvedVersion
    snapshot: Snapshot
    engine: Engine
    tombstones_file: StoragePath

    @classmethod
    def from_reference(cls, workspace: Workspace, reference: str) -> Release:
        """Return the release of the version that `reference` names, such as `shop/3`, and lock its directories.

        A release is a registered model version together with one build (snapshot) of its search index.
        """
        return cls.from_version(workspace, resolve_version(workspace, reference))

    @classmethod
    def from_version(cls, workspace: Workspace, version: ResolvedVersion) -> Release:
        """Return `version` with its latest index snapshot as a `Release`, and take shared locks on its directories.

        Raise `UserError` if `version` has no snapshot.
        """
        snapshot = _find_latest_snapshot(workspace, version)
        if snapshot is None:
            raise UserError(f"{version} has no index; build it with `crossray index {version} DATA`.")
        acquire_shared_lock(snapshot.directory)
        # `crossray gc` deletes a model among the workspace's artifacts once its version is deleted in MLflow.
        if str(version.directory).startswith(f"{workspace.artifacts_directory}/"):
            acquire_shared_lock(version.directory)
        engine = snapshot.manifest.inputs.resolve_engine(workspace)
        return cls(version, snapshot, engine, workspace.get_tombstones_file(version.name))

    def release_locks(self, *retained: Release) -> None:
        """Unlock this release's index and model directories, except those that a release in `retained` also uses."""
        directories = {self.snapshot.directory, self.version.directory}
        for release in retained:
            directories -= {release.snapshot.directory, release.version.directory}
        for directory in directories:
            release_shared_lock(directory)

    def __str__(self) -> str:
        return f"{self.version} with snapshot {self.snapshot.number}"

    def describe(self) -> dict[str, Any]:
        """Return the model `name`, its `version` and the number of its index build (`snapshot`), for JSON output."""
        return {"name": self.version.name, "version": self.version.number, "snapshot": self.snapshot.number}

    def validate_snapshot(self) -> None:
        """Raise `UserError` if the search index is incomplete, or was built with a model other than this version's."""
        self.snapshot.validate_for_model(ModelSpec.from_directory(self.version.directory).fingerprint)

    def load_encoder(self, device: str | None = None, int8_thread_count: int | None = None) -> Encoder:
        """Return an encoder on `device` with the precision and any int8 models that embedded this release's index."""
        from crossray.inference.encoder import Encoder

        return Encoder.from_engine(self.version.directory, self.engine, device, int8_thread_count)

    def load_index(self, shards: ShardSet | None = None) -> SearchIndex:
        """Validate the index files, and return a `SearchIndex`. Without `shards`, this process loads all shards."""
        from crossray.index.search import LocalShardSet, SearchIndex

        self.validate_snapshot()
        spec = ModelSpec.from_directory(self.version.directory)
        shards = shards or LocalShardSet(self.snapshot, self.tombstones_file)
        if not spec.reranker:
            return SearchIndex(shards, spec)
        from crossray.model.serialization import load_reranker

        return SearchIndex(shards, spec, load_reranker(self.version.directory))


class ReleaseSerializer:
    """Converts a `Release` to and from the JSON object that a service stores in its routing state."""

    def serialize(self, release: Release) -> dict[str, Any]:
        """Return `release`, a model version with its search index and precision, as a JSON object."""
        return {
            "name": release.version.name,
            "version": release.version.number,
            "model_directory": str(release.version.directory),
            "snapshot_directory": str(release.snapshot.directory),
            "manifest": MANIFEST_SERIALIZER.serialize(release.snapshot.manifest),
            "precision": release.engine.precision,
            "graphs": {name: str(graph) for name, graph in serialize_modality_keys(release.engine.graphs).items()},
            "removals_file": str(release.tombstones_file),
        }

    def deserialize(self, content: Mapping[str, Any]) -> Release:
        """Return the `Release` (model version and search index) in the JSON object `content`, without locking it."""
        graphs = deserialize_modality_keys({name: parse_path(graph) for name, graph in content["graphs"].items()})
        return Release(
            ResolvedVersion(content["name"], content["version"], parse_path(content["model_directory"])),
            Snapshot(parse_path(content["snapshot_directory"]), MANIFEST_SERIALIZER.deserialize(content["manifest"])),
            Engine(content["precision"], graphs),
            parse_path(content["removals_file"]),
        )


def resolve_model_and_engine(workspace: Workspace, reference: str) -> tuple[StoragePath, Engine | None]:
    """Return the model directory of `reference`, and the engine that built its index, or None if it has no index.

    With that engine, new embeddings agree with those in the index. An engine is a floating-point precision, plus any
    int8 OpenVINO models that replace the lower layers.
    """
    if not is_version_reference(reference):
        return resolve_model_path(workspace, reference), None
    version = resolve_version(workspace, reference)
    snapshot = _find_latest_snapshot(workspace, version)
    return version.directory, snapshot.manifest.inputs.resolve_engine(workspace) if snapshot else None


def _find_latest_snapshot(workspace: Workspace, version: ResolvedVersion) -> Snapshot | None:
    """Return the latest snapshot (search index build) of `version`, or None if it has no index."""
    return Snapshot.find_latest(workspace.get_snapshots_directory(version.name, version.number))
