"""Resolve the model that a training run starts from: `training.base`, or the custom towers named in `towers`."""

from typing import TYPE_CHECKING

import numpy as np

from crossray.data.dataset import Dataset
from crossray.errors import UserError
from crossray.model.spec import ModelSpec
from crossray.preprocessing.regions import decode_regions
from crossray.registry.references import (
    compute_checkpoint_key,
    get_or_build_model,
    resolve_model_path,
    resolve_pretrained_source,
)
from crossray.storage import StoragePath, hash_json
from crossray_jobs.context import JobContext

if TYPE_CHECKING:
    from crossray.model.dual_encoder import DualEncoder
    from crossray.model.towers.base import Tower

# The values of `towers.picture` and `towers.text` that name an architecture instead of a pretrained checkpoint.
_REGIONS_TOWER, _BIGRU_TOWER = "regions", "bigru"
_INITIALIZATION_SEED = 0


def resolve_initial_model(context: JobContext, dataset: Dataset) -> StoragePath:
    """Return the directory of the initial model for `dataset`, building and storing it if it has custom towers."""
    towers, training = context.settings.towers, context.settings.training
    image_tower_name, text_tower_name = towers.image, towers.text
    if dataset.summary.has_regions and image_tower_name not in (None, _REGIONS_TOWER):
        raise UserError(
            f"The dataset holds region features, but towers.picture={image_tower_name} reads images; "
            "use --set towers.picture=regions."
        )
    if not (image_tower_name or text_tower_name):
        return resolve_model_path(context.workspace, training.base)
    if not (training.epochs and dataset.select_training_items()):
        raise UserError(
            "Custom towers start from random weights, so they need captioned images and training.epochs of at least 1."
        )
    if image_tower_name == _REGIONS_TOWER and not dataset.summary.has_regions:
        raise UserError("towers.picture=regions needs a column of region features; see data.regions_column.")
    replaces_both_towers = image_tower_name and text_tower_name
    base_path = None if replaces_both_towers else resolve_model_path(context.workspace, training.base)
    model_key = hash_json(
        towers.serialize(),
        base_path and ModelSpec.from_directory(base_path).fingerprint,
        [_compute_tower_key(name, dataset) for name in (image_tower_name, text_tower_name)],
    )
    return get_or_build_model(context.workspace, model_key, lambda: _build_model(context, dataset, base_path))


def _compute_tower_key(tower_name: str | None, dataset: Dataset) -> str | None:
    """Return a key for what determines the tower's initial weights: its checkpoint, or the dataset that sizes it."""
    if tower_name in (_REGIONS_TOWER, _BIGRU_TOWER):
        return dataset.summary.fingerprint
    return tower_name and compute_checkpoint_key(tower_name)


def _build_model(context: JobContext, dataset: Dataset, base_path: StoragePath | None) -> DualEncoder:
    """Build the custom towers. A tower that is not named comes from `base_path`, and sets the embedding dimension."""
    import torch

    from crossray.model.dual_encoder import DualEncoder
    from crossray.model.serialization import load_model

    towers, base = context.settings.towers, load_model(base_path) if base_path else None
    embedding_dim = base.text.spec.embedding_dim if base else towers.width
    with torch.random.fork_rng(devices=[]):  # the calling program keeps its random state
        torch.default_generator.manual_seed(_INITIALIZATION_SEED)
        if towers.image:
            image_tower = _build_image_tower(towers.image, dataset, embedding_dim, towers.region_layers)
        else:
            assert base
            image_tower = base.image
        if towers.text:
            text_tower = _build_text_tower(towers.text, dataset, embedding_dim)
        else:
            assert base
            text_tower = base.text
        model_name = " + ".join(name or context.settings.training.base for name in (towers.image, towers.text))
        model = DualEncoder(image_tower, text_tower, model_name, base.training_image_hashes if base else None)
    model.remove_reranker()
    return model


def _build_image_tower(tower_name: str, dataset: Dataset, embedding_dim: int, region_layer_count: int) -> Tower:
    """Return an image tower over the region features of `dataset`, or over the checkpoint `tower_name`."""
    from crossray.model.towers import factory

    if tower_name == _REGIONS_TOWER:
        [first_row] = dataset.images.blobs.select(np.array([0])).read()
        return factory.build_region_tower(decode_regions(first_row).shape[1], embedding_dim, region_layer_count)
    return factory.build_image_tower(resolve_pretrained_source(tower_name), embedding_dim, region_layer_count)


def _build_text_tower(tower_name: str, dataset: Dataset, embedding_dim: int) -> Tower:
    """Return a BiGRU with the vocabulary of the training captions, or a tower over the checkpoint `tower_name`."""
    from crossray.model.towers import factory

    if tower_name == _BIGRU_TOWER:
        captions = map(bytes.decode, dataset.select_training_items().captions.texts.read())
        return factory.build_bigru_tower(captions, embedding_dim)
    return factory.build_text_tower(resolve_pretrained_source(tower_name), embedding_dim)
