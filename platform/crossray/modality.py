"""The two modalities that a model encodes and a search returns."""

from collections.abc import Mapping
from typing import Literal

Modality = Literal["image", "text"]
MODALITIES: tuple[Modality, Modality] = ("image", "text")
# Model directories, engine records, manifests and metric labels spell the image modality as format 1 did.
STORED_MODALITY_NAMES: Mapping[Modality, str] = {"image": "picture", "text": "text"}


def serialize_modality_keys[T](values: Mapping[Modality, T]) -> dict[str, T]:
    """Return `values` with the key "image" renamed to "picture", as files, tags and hashes store it."""
    return {STORED_MODALITY_NAMES[modality]: value for modality, value in values.items()}


def deserialize_modality_keys[T](values: Mapping[str, T]) -> dict[Modality, T]:
    """Return stored `values` with the key "picture" renamed to "image", inverting `serialize_modality_keys`."""
    return {modality: values[name] for modality, name in STORED_MODALITY_NAMES.items() if name in values}
