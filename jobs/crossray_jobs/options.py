"""The settings that have a keyword argument in the Python API and a flag on the command line."""

import os
from typing import TypedDict


class DataOptions(TypedDict, total=False):
    """Keyword arguments for the settings of the same names in the `data` section."""

    images: str | os.PathLike[str] | None
    encoding: str | None
    rescan: bool | None
    image_column: str | None
    caption_column: str | None
    id_column: str | None
    label_column: str | None
    group_column: str | None
    split_column: str | None


class EmbeddingOptions(DataOptions, total=False):
    """Adds `resources.workers`."""

    workers: int | None


class TrainingOptions(EmbeddingOptions, total=False):
    """Adds the settings of the same names in the `training` section."""

    base: str | os.PathLike[str] | None
    method: str | dict[str, float] | None
    epochs: int | None


class PromotionOptions(DataOptions, total=False):
    """Adds `allow_drop`, which sets `index.max_drop` to 1."""

    allow_drop: bool | None


class IndexOptions(EmbeddingOptions, PromotionOptions, total=False):
    """Adds `index.attributes`."""

    attributes: list[str] | str | None


class RunOptions(TrainingOptions, IndexOptions, total=False):
    """The options of training and of indexing."""


SETTING_BY_OPTION = {
    **{name: f"data.{name}" for name in DataOptions.__annotations__},
    **{name: f"training.{name}" for name in ("base", "method", "epochs")},
    **{name: f"serving.{name}" for name in ("host", "port", "public")},
    "workers": "resources.workers",
    "attributes": "index.attributes",
    "allow_drop": "index.max_drop",
}
