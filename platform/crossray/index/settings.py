"""The `index` section of the job settings, and the parameters that a snapshot stores."""

from dataclasses import asdict, dataclass

from crossray.errors import UserError
from crossray.serialization import RecordSerializer
from crossray.settings import setting, validate_settings


@dataclass(frozen=True)
class IndexParameters:
    """The parameters that a snapshot was built with. `IndexSettings` describes each field."""

    recall: float = 0.95
    exact_up_to: int = 20_000
    shard_vectors: int = 4_000_000


INDEX_PARAMETERS_SERIALIZER = RecordSerializer(
    IndexParameters, recall="recall", exact_up_to="exact_up_to", shard_vectors="shard_vectors"
)


@dataclass(frozen=True)
class IndexSettings:
    """Settings for building and refreshing an index. A field that is None keeps the previous snapshot's value."""

    attributes: list[str] | str | None = setting(
        None,
        "The columns that hits include and filters can use, as a list or separated by commas. `none` clears them.",
        default_description="the previous snapshot's, or else none",
    )
    max_drop: float = setting(
        0.1,
        "The largest fraction of the items that a refresh or a promotion may drop. `--allow-drop` sets it to 1.",
        minimum=0,
    )
    recall: float | None = setting(
        None,
        "The fraction of the exact top ten that approximate search must return. It must be below 1.",
        default_description=f"the previous snapshot's, or else {IndexParameters.recall}",
        minimum=0.5,
    )
    exact_up_to: int | None = setting(
        None,
        "The largest number of vectors of one modality in a shard that is searched exactly.",
        default_description=f"the previous snapshot's, or else {IndexParameters.exact_up_to:,}",
        minimum=1000,
    )
    shard_vectors: int | None = setting(
        None,
        "The largest number of vectors in one shard, counting both modalities.",
        default_description=f"the previous snapshot's, or else {IndexParameters.shard_vectors:,}",
        minimum=1,
    )

    def __post_init__(self) -> None:
        """Raise `UserError` if a number is out of range, or if `recall` is not below 1."""
        validate_settings(self, "index")
        if self.recall is not None and self.recall >= 1:
            raise UserError(
                f"index.recall must be below 1, not {self.recall}. For exact search, raise index.exact_up_to."
            )

    @property
    def attribute_names(self) -> list[str] | None:
        """The names in `attributes` as a list, or None if it is unset, which keeps the previous index's attributes."""
        return None if self.attributes is None else parse_name_list(self.attributes)

    def resolve_parameters(self, previous: IndexParameters) -> IndexParameters:
        """Return `previous` with each parameter that these settings specify overridden."""
        return IndexParameters(**{name: getattr(self, name) or value for name, value in asdict(previous).items()})


def parse_name_list(names: list[str] | str) -> list[str]:
    """Return the distinct non-empty names in a list or a comma-separated string. "none" gives an empty list."""
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",")]
    return [] if names == ["none"] else list(dict.fromkeys(filter(None, names)))
