"""The schema of a job file: the settings of every pipeline stage."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from crossray.data.settings import DataSettings
from crossray.errors import UserError
from crossray.index.settings import IndexSettings
from crossray.methods import load_method_class, serialize_method_settings
from crossray.release.settings import GateSettings
from crossray.settings import setting, validate_settings
from crossray.training.settings import TrainingSettings
from crossray_jobs.settings_validation import parse_settings
from crossray_serve.settings import ServingSettings


@dataclass(frozen=True)
class ResourceSettings:
    """How a job uses the hardware. Changing one of these settings does not start a new training run."""

    workers: int | None = setting(
        None,
        "The number of training workers. In embedding, it is the number of GPUs or nodes to use.",
        default_description="one per GPU, or one per node without GPUs",
        minimum=1,
    )
    precision: Literal["auto", "int8", "bf16", "fp32"] = setting(
        "auto", "The engine: `int8`, `bf16` or `fp32`. With `auto`, Crossray selects the fastest accurate one."
    )
    gpus_per_encoder: float = setting(
        1, "The fraction of a GPU that each embedding actor reserves.", above=0, maximum=1
    )
    cache_gib: float | None = setting(
        None,
        "The maximum size, in GiB, that one run adds to the cache of frozen-layer activations.",
        default_description="half of the free disk, or 500 on S3",
        minimum=0,
    )
    chunk_size: int | None = setting(
        None,
        "The micro-batch size: the number of images for which a worker keeps activations at one time.",
        default_description="what fits in memory",
        minimum=1,
    )
    compile: bool | None = setting(
        None, "Whether training and embedding use `torch.compile`.", default_description="for long jobs on GPUs"
    )
    checkpoint_seconds: float = setting(120, "The interval between checkpoints within an epoch.", minimum=0)

    def __post_init__(self) -> None:
        validate_settings(self, "resources")


@dataclass(frozen=True)
class TowerSettings:
    """Custom towers to train instead of those of the base model."""

    picture: str | None = setting(
        None,
        "The image tower: a transformers vision model, a DETR model, or `regions` for precomputed region features.",
        default_description="the base model's",
    )
    text: str | None = setting(
        None, "The text tower: a transformers text model, or `bigru`.", default_description="the base model's"
    )
    width: int = setting(
        512, "The embedding dimension when both towers are custom. Otherwise the base model's is used.", minimum=1
    )
    region_layers: int = setting(1, "The number of Transformer layers over the regions.", minimum=0)

    def __post_init__(self) -> None:
        validate_settings(self, "towers")

    @property
    def image(self) -> str | None:
        """The name of the custom image tower."""
        return self.picture

    def serialize(self) -> dict[str, Any]:
        """Return the tower settings as the dict that is hashed to identify a training run and its initial model."""
        return {"picture": self.image, "text": self.text, "width": self.width, "region_layers": self.region_layers}


@dataclass(frozen=True)
class JobSettings:
    """All settings of a job. Each field is a section of the job file."""

    data: DataSettings = field(default_factory=DataSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    towers: TowerSettings = field(default_factory=TowerSettings)
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    index: IndexSettings = field(default_factory=IndexSettings)
    gate: GateSettings = field(default_factory=GateSettings)
    serving: ServingSettings = field(default_factory=ServingSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)

    def get_method_settings(self, name: str) -> Any:
        """Return the validated `Settings` of the training method `name`."""
        return parse_settings(load_method_class(name).Settings, self.methods.get(name, {}), f"methods.{name}.")

    def get_method_options(self) -> dict[str, dict[str, Any]]:
        """Return the validated settings of each method in `training.method`, including their defaults."""
        reranking_methods = [name for name in self.training.method_weights if load_method_class(name).reranks]
        if len(reranking_methods) > 1:
            raise UserError(f"A model has one reranker, so {' and '.join(reranking_methods)} cannot be combined.")
        return {name: asdict(self.get_method_settings(name)) for name in self.training.method_weights}

    def serialize_run_settings(self) -> dict[str, Any]:
        """Return the settings that identify a training run. They are hashed into its key and logged to MLflow."""
        if not self.training.epochs:
            return {"training": {"epochs": 0, "base": self.training.base}}
        default_towers = TowerSettings().serialize()
        return {
            "training": self.training.serialize(),
            "methods": {
                name: serialize_method_settings(name, self.get_method_settings(name))
                for name in self.training.method_weights
            },
            "towers": {key: value for key, value in self.towers.serialize().items() if value != default_towers[key]},
        }
