"""The routing state: everything that the controller tells the ingress replicas."""

import json
import re
import uuid
from dataclasses import asdict, dataclass, field
from typing import Any

import crossray
from crossray.modality import MODALITIES, STORED_MODALITY_NAMES, Modality
from crossray.release.release import Release, ReleaseSerializer
from crossray.serialization import RecordSerializer
from crossray.storage import hash_json
from crossray_serve.errors import RoutingStateError
from crossray_serve.settings import ServingSettings

# Also the version of the calls between the ingress and the encoders, including the classes that they pickle.
# A controller replaces replicas that run under another format; it never adopts them.
ROUTING_FORMAT = 2

# Ray Serve deployment names. Those of the encoders are also the values of the Prometheus label `encoder`.
ENCODER_NAMES = STORED_MODALITY_NAMES
INGRESS_NAME = "ingress"
SHARD_NAME = "shard"


@dataclass(frozen=True)
class ReleaseDeployment:
    """A release, and the names of the Ray Serve applications that run it."""

    release: Release
    encoder_applications: dict[Modality, str]
    shard_applications: list[str]  # empty if each encoder replica holds the entire index
    config_hash: str

    @classmethod
    def from_release(cls, release: Release, settings: ServingSettings) -> ReleaseDeployment:
        """Choose the applications for `release`. An index larger than `settings.index_gib` gets one for each shard.

        The names have a random part, since a rollback may load a release whose earlier replicas are still stopping.
        """
        prefix = f"{release.version.name}-{release.version.number}-{release.snapshot.number}-{uuid.uuid4().hex[:6]}"
        shard_count = release.snapshot.shard_count
        has_remote_shards = shard_count > 1 and release.snapshot.memory_bytes > settings.index_gib * 2**30
        return cls(
            release,
            {modality: f"{prefix}-{ENCODER_NAMES[modality]}" for modality in MODALITIES},
            [f"{prefix}-{index}" for index in range(shard_count)] if has_remote_shards else [],
            compute_config_hash(settings),
        )

    @property
    def applications(self) -> list[str]:
        """The names of all applications of this release."""
        return [*self.encoder_applications.values(), *self.shard_applications]


def is_release_application(application_name: str, service_name: str) -> bool:
    """Return whether `application_name` is an encoder or a shard of any release of the service `service_name`."""
    return bool(re.fullmatch(rf"{re.escape(service_name)}-\d+-\d+-[0-9a-f]{{6}}-\w+", application_name))


def compute_config_hash(settings: ServingSettings) -> str:
    """Return a hash that changes with `settings` and with Crossray's code.

    `__file__` identifies the code of a submitted job, because Ray unpacks it in a directory named after its hash.
    """
    return hash_json(asdict(settings), crossray.__version__, __file__)


@dataclass(frozen=True)
class RegistryMetadata:
    """What the registry records about the served version. Only the controller reads the registry."""

    aliases: list[str] = field(default_factory=list)  # those that a request's `model` may pin
    mean_recall: dict[str, float] = field(default_factory=dict)  # by split
    history: list[dict[str, Any]] = field(default_factory=list)  # promotion records, as `/v1/release` returns them


@dataclass(frozen=True)
class RoutingState:
    """The release that must answer requests, and what the service reports about it."""

    sequence_number: int = 0  # the state with the highest number wins, in whatever order states arrive
    deployment: ReleaseDeployment | None = None
    error: str | None = None  # why the served release may be out of date
    load_failure_count: int = 0
    replica_counts: dict[Modality, int] = field(default_factory=dict)
    data_timestamp: float = 0  # when the index's data was last read from its source
    metadata: RegistryMetadata = field(default_factory=RegistryMetadata)

    def to_json(self) -> bytes:
        """Serialize the state in the format `ROUTING_FORMAT`."""
        return json.dumps({"format": ROUTING_FORMAT, **_STATE_SERIALIZER.serialize(self)}).encode()

    @staticmethod
    def from_json(data: bytes) -> RoutingState:
        """Parse the output of `to_json`. Raises `RoutingStateError` if `data` is corrupt or has another format."""
        try:
            content = json.loads(data)
            if content["format"] != ROUTING_FORMAT:
                raise ValueError(f"it has format {content['format']}, expected {ROUTING_FORMAT}")
            return _STATE_SERIALIZER.deserialize(content)
        except (ValueError, KeyError, TypeError) as error:
            raise RoutingStateError(f"The routing state cannot be parsed ({error}).") from error


_DEPLOYMENT_SERIALIZER = RecordSerializer(
    ReleaseDeployment,
    release=("release", ReleaseSerializer()),
    encoders="encoder_applications",
    shards="shard_applications",
    config_hash="config_hash",
)
_METADATA_SERIALIZER = RecordSerializer(
    RegistryMetadata, aliases="aliases", mean_recall="mean_recall", history="history"
)
_STATE_SERIALIZER = RecordSerializer(
    RoutingState,
    sequence_number="sequence_number",
    deployment=("deployment", _DEPLOYMENT_SERIALIZER),
    error="error",
    load_failures="load_failure_count",
    replica_counts="replica_counts",
    as_of="data_timestamp",
    metadata=("metadata", _METADATA_SERIALIZER),
)
