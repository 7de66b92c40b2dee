"""Saves and loads a model as a self-contained directory of safetensors and JSON files.

Each tower has a subdirectory. Its backbone is stored there in transformers' format, so that the migrations in that
library keep old models loadable. All of its other weights are in heads.safetensors, keyed by torch attribute name.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from crossray.errors import UserError
from crossray.modality import STORED_MODALITY_NAMES, Modality
from crossray.model.checkpoint import hide_progress_bars, load_component
from crossray.model.dual_encoder import DualEncoder
from crossray.model.golden_vectors import save_golden_vectors
from crossray.model.rerankers import RERANKER_CLASSES, Reranker
from crossray.model.spec import TRAINING_IMAGE_HASHES_FILE, ModelSpec, TowerSpec, read_training_image_hashes
from crossray.model.towers.base import Tower
from crossray.model.towers.registry import TOWER_CLASSES
from crossray.storage import StoragePath, download_to_cache, hash_bytes, hash_json

_HEADS_FILE = "heads.safetensors"
_RERANKER_FILE = "reranker.safetensors"
# These config values change a backbone's output without changing its weights, so they are hashed too.
_HASHED_CONFIG_KEYS = ("hidden_act", "layer_norm_eps", "num_attention_heads")


def save_model(model: DualEncoder, model_directory: Path) -> None:
    """Write `model` into the existing, empty `model_directory`. This leaves `model` in evaluation mode."""
    model.eval()
    image_spec = _save_tower(model.image, model_directory / STORED_MODALITY_NAMES["image"])
    text_spec = _save_tower(model.text, model_directory / STORED_MODALITY_NAMES["text"])
    if model.reranker:
        save_file(model.reranker.state_dict(), model_directory / _RERANKER_FILE)
    np.save(model_directory / TRAINING_IMAGE_HASHES_FILE, model.training_image_hashes)
    ModelSpec(image_spec, text_spec, model.base, model.reranker_spec).write_manifest(model_directory)


def _save_tower(tower: Tower, tower_directory: Path) -> TowerSpec:
    """Write `tower` into a new `tower_directory`, and return a specification of its current heads and weights."""
    tower_directory.mkdir()
    if tower.backbone:
        with hide_progress_bars():
            tower.backbone.save_pretrained(tower_directory)
    if tower.spec.tokenizer_digest:
        tower.tokenizer.save_pretrained(tower_directory)
    save_file(_copy_head_weights(tower), tower_directory / _HEADS_FILE)
    save_golden_vectors(tower, tower_directory)
    return replace(
        tower.spec,
        mlp_hidden_size=tower.mlp.widen.out_features if tower.mlp else 0,
        token_head=tower.token_head.spec if tower.token_head else None,
        frozen_layer_count=tower.frozen_layer_count,
        weight_digests=_hash_weights(tower),
    )


def load_model(model_directory: StoragePath) -> DualEncoder:
    """Return the model that is saved in `model_directory`, in fp32 and evaluation mode, on the CPU."""
    image_tower, text_tower = load_tower(model_directory, "image"), load_tower(model_directory, "text")
    spec = ModelSpec.from_directory(model_directory)
    model = DualEncoder(image_tower, text_tower, spec.base, read_training_image_hashes(model_directory))
    model.reranker = load_reranker(model_directory)
    model.reranker_spec = spec.reranker
    return model.eval()


def load_reranker(model_directory: StoragePath) -> Reranker | None:
    """Return the reranker of the model that is saved in `model_directory`, or None if it has none."""
    spec = ModelSpec.from_directory(model_directory)
    if not (spec.reranker and spec.text.token_head):
        return None
    reranker = RERANKER_CLASSES[spec.reranker.kind](spec.text.token_head.token_dim)
    reranker.load_state_dict(load_file(download_to_cache(model_directory / _RERANKER_FILE)))
    return reranker


def load_tower(model_directory: StoragePath, modality: Modality, dtype: torch.dtype = torch.float32) -> Tower:
    """Return the tower for `modality` of the model in `model_directory`, in `dtype` and evaluation mode, on the CPU."""
    spec = ModelSpec.from_directory(model_directory).get_tower(modality)
    tower_directory = download_tower_directory(model_directory, modality)
    tower_class = TOWER_CLASSES[spec.family]
    backbone = None
    if tower_class.backbone_class:
        backbone_class = getattr(transformers, tower_class.backbone_class)
        backbone = load_component(backbone_class, str(tower_directory), dtype=dtype, use_safetensors=True)
    tower = tower_class(spec, backbone, lambda: load_component(transformers.AutoTokenizer, str(tower_directory)))
    head_weights = load_file(tower_directory / _HEADS_FILE)
    if mismatched_keys := sorted(head_weights.keys() ^ _copy_head_weights(tower).keys()):
        raise UserError(
            f"{tower_directory / _HEADS_FILE} does not match the tower that crossray.json describes: "
            f"{len(mismatched_keys)} tensors are missing or unexpected, such as {mismatched_keys[0]}."
        )
    tower.load_state_dict(head_weights, strict=False)
    return tower.to(dtype).eval()


def download_tower_directory(model_directory: StoragePath, modality: Modality) -> Path:
    """Return a local directory with the files of the tower for `modality`, downloading them if they are remote."""
    return download_to_cache(model_directory / STORED_MODALITY_NAMES[modality])


def _copy_head_weights(tower: Tower) -> dict[str, torch.Tensor]:
    """Return the state dict of `tower` without its backbone.

    The tensors are copied because on a GPU the weights of a GRU share one buffer, which safetensors rejects.
    """
    return {name: tensor.clone() for name, tensor in tower.state_dict().items() if not name.startswith("backbone.")}


def _hash_weights(tower: Tower) -> list[str]:
    """Return the weight hashes of `tower`: one for its embeddings, one per layer, and one for the remainder.

    With a digest for each stage, models whose lower layers are identical share the cache of those layers' output.
    """

    def list_tensors(*modules: torch.nn.Module) -> list[torch.Tensor]:
        """Return the parameters and buffers of `modules`. Buffers include the statistics of batch normalization."""
        return [tensor for module in modules for tensor in module.state_dict(keep_vars=True).values()]

    stages = [list_tensors(*tower.embedding_modules), *map(list_tensors, tower.layers)]
    assigned_ids = {id(tensor) for stage in stages for tensor in stage}
    stages.append([tensor for tensor in list_tensors(tower) if id(tensor) not in assigned_ids])
    digests = [hash_bytes(*(tensor.detach().cpu().contiguous().numpy().data for tensor in stage)) for stage in stages]
    config = tower.backbone and tower.backbone.config
    digests[0] = hash_json(digests[0], [getattr(config, key, None) for key in _HASHED_CONFIG_KEYS])
    return digests
