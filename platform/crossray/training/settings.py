"""The `training` section of a job file."""

from dataclasses import dataclass
from typing import Any, Literal

from crossray.errors import UserError
from crossray.model.spec import TowerSpec
from crossray.serialization import serialize_settings
from crossray.settings import setting, validate_settings

_DEFAULT_LEARNING_RATE = 1e-4
_DEFAULT_FULL_FINE_TUNING_LEARNING_RATE = 2e-5
# The keys that format 1 hashes into a run key, mapped to the fields of `TrainingSettings`.
_HASHED_KEYS = {
    "base": "base",
    "method": "method",
    "classes": "classes",
    "epochs": "epochs",
    "batch_size": "batch_size",
    "captions_per_picture": "captions_per_picture",
    "trained_blocks": "trained_blocks",
    "token_share": "token_share",
    "learning_rate": "learning_rate",
    "head_learning_rate": "head_learning_rate",
    "weight_decay": "weight_decay",
    "warmup": "warmup",
    "clip_norm": "clip_norm",
    "patience": "patience",
    "keep": "keep",
    "items": "items",
    "validation_items": "validation_items",
    "seed": "seed",
}


@dataclass(frozen=True)
class TrainingSettings:
    """The settings that determine a trained model's weights. Changing any of them starts a new run."""

    base: str = setting("google/siglip2-base-patch16-224", "The model to fine-tune.")
    method: str | dict[str, float] = setting(
        "contrastive",
        "The training method: a built-in name, a user-defined method as `module:Class`, or a mapping from several "
        "methods to the weights of their losses.",
    )
    classes: Literal["label", "group"] = setting(
        "label",
        "The source of the classes for a method that needs them, such as `mutual`. With `group`, each group is a "
        "class, and so is each image without a group.",
    )
    epochs: int = setting(
        3, "The maximum number of epochs. With 0, the base model is registered without fine-tuning.", minimum=0
    )
    batch_size: int = setting(64, "The number of images per step, summed over all workers.", minimum=2)
    captions_per_picture: int = setting(
        5, "The maximum number of captions of one image in a step. They are sampled again in each epoch.", minimum=1
    )
    trained_blocks: int | Literal["all"] = setting(
        2, "The number of top Transformer blocks of each tower to train along with its head, or `all`.", minimum=0
    )
    token_share: float = setting(
        1.0,
        "The fraction of its tokens that a tower's top two blocks process in a training step. Below 1, similar tokens "
        "are merged.",
        above=0,
        maximum=1,
    )
    learning_rate: float | None = setting(
        None,
        "The peak learning rate of the pretrained layers.",
        default_description="1e-4, or 2e-5 if `trained_blocks` is `all`",
        minimum=0,
    )
    head_learning_rate: float = setting(
        1e-3,
        "The peak learning rate of randomly initialized layers: new projections, token heads, rerankers and a "
        "method's own parameters.",
        minimum=0,
    )
    weight_decay: float = setting(0.1, "AdamW's weight decay, which is applied to matrices only.", minimum=0)
    warmup: float = setting(0.1, "The fraction of the steps over which the learning rate rises.", minimum=0, below=1)
    clip_norm: float = setting(1.0, "The maximum gradient norm. 0 disables clipping.", minimum=0)
    patience: int = setting(1, "Training stops after this many epochs without a new best epoch.", minimum=1)
    keep: Literal["mean_recall", "map", "loss"] = setting(
        "mean_recall",
        "The metric that selects the best epoch: `mean_recall` or `map` on the validation split, or the training "
        "`loss`.",
    )
    items: int | None = setting(
        None,
        "The maximum number of items to train on. Every run takes the same random sample.",
        default_description="all",
        minimum=2,
    )
    validation_items: int = setting(
        1000, "The maximum number of items to validate on. Every run takes the same sample.", minimum=2
    )
    seed: int = setting(0, "The random seed for the batches, new layers and dropout.", minimum=0)

    def __post_init__(self) -> None:
        """Raise `UserError` if a number is out of range, or unless `method` gives methods with positive weights."""
        validate_settings(self, "training")
        if not self.method_weights or not all(weight > 0 for weight in self.method_weights.values()):
            raise UserError(
                f"training.method must be a method name, or map method names to weights above 0, not {self.method}."
            )

    @property
    def method_weights(self) -> dict[str, float]:
        """The weight of each method's loss, by the method's name."""
        return {self.method: 1.0} if isinstance(self.method, str) else self.method

    @property
    def peak_learning_rate(self) -> float:
        """`learning_rate` if it is set, or else the default for `trained_blocks`."""
        if self.learning_rate is not None:
            return self.learning_rate
        return _DEFAULT_FULL_FINE_TUNING_LEARNING_RATE if self.trained_blocks == "all" else _DEFAULT_LEARNING_RATE

    def serialize(self) -> dict[str, Any]:
        """Return the settings as the dict that is hashed to identify a training run."""
        return serialize_settings(self, _HASHED_KEYS)

    def count_frozen_layers(self, tower: TowerSpec) -> int | None:
        """Return how many of the lower layers of `tower` are frozen, or None if its input embeddings train too."""
        if tower.has_frozen_backbone:
            return tower.layer_count
        return None if self.trained_blocks == "all" else max(0, tower.layer_count - self.trained_blocks)
