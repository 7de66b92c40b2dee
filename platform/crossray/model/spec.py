"""The description of a saved model, stored in its `crossray.json`.

This module does not import torch, so a job can be planned without loading any weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from crossray.modality import Modality
from crossray.preprocessing.image import IMAGE_PREPROCESSING_VERSION, PatchResize, Resize
from crossray.preprocessing.text import TEXT_PREPROCESSING_VERSION
from crossray.serialization import RecordSerializer
from crossray.storage import StoragePath, download_to_cache, hash_json, read_manifest, write_manifest

MODEL_FORMAT_VERSION = 1
MODEL_MANIFEST_FILE = "crossray.json"
TRAINING_IMAGE_HASHES_FILE = "seen.npy"

# Token merging applies to this many top layers. Merging any earlier changes the embedding too much.
MERGED_LAYER_COUNT = 2
_MIN_MERGED_TOKENS = 16

# Family names are stored in crossray.json and hashed into cache keys, so they cannot be renamed.
_GRID_FAMILY_SUFFIX = "-pictures"  # ends the name of each family whose tokens form a square grid of patches
# The families with a fixed sequence length and no attention mask, which support token merging and int8. Each value is
# the number of top layers that are computed at the pooled position only.
UNMASKED_FAMILIES = {
    "siglip-pictures": 0,
    "siglip-texts": 1,
    "siglip2-texts": 1,
    "clip-pictures": 1,
    "chinese_clip-pictures": 1,
}

Precision = Literal["bf16", "fp32"]


@dataclass(frozen=True)
class ImagePreprocessingSpec:
    """How an image is resized, and the per-channel `mean` and `std` that normalize its values from [0, 1]."""

    resize: Resize
    mean: list[float]
    std: list[float]


@dataclass(frozen=True)
class TokenHeadSpec:
    """The shape of the token features that a tower produces for a reranker."""

    token_dim: int
    grid_size: int | None  # patches are pooled to at most grid_size x grid_size tokens; None for no pooling
    normalize: bool  # whether each token is scaled to unit length


@dataclass(frozen=True)
class RerankerSpec:
    """The type of a model's reranker, and how a search uses its scores."""

    kind: str
    interpolation_weight: float = 0.0  # the reranker's weight in the final score, tuned on the validation split
    candidate_count: int = 100  # how many of the top results by cosine are reranked

    def interpolate_scores(self, cosines: np.ndarray, reranker_scores: np.ndarray) -> np.ndarray:
        """Return the final scores: the linear interpolation between `cosines` and `reranker_scores`."""
        return (1 - self.interpolation_weight) * cosines + self.interpolation_weight * reranker_scores


@dataclass(frozen=True)
class TowerSpec:
    """The architecture, preprocessing and weight hashes of one tower."""

    family: str  # a key of TOWER_CLASSES
    layer_count: int
    hidden_size: int
    max_sequence_length: int  # in tokens
    embedding_dim: int
    image_preprocessing: ImagePreprocessingSpec | None = None  # only for a tower that reads images
    tokenizer_digest: str | None = None  # only for a text tower
    has_frozen_backbone: bool = False  # the backbone counts as a single layer and is never trained
    backbone_flops: float = 0  # measured for one input, if has_frozen_backbone
    projection_layer_count: int = 0  # new Transformer layers on top of the backbone
    vocabulary_size: int = 0  # only for a tower that learns its word embeddings from scratch
    mlp_hidden_size: int = 0  # 0 without an MLP head
    token_head: TokenHeadSpec | None = None
    frozen_layer_count: int = 0  # in the most recent training run
    weight_digests: list[str] = field(default_factory=list)  # of the embeddings, each layer, and all other weights

    @property
    def reads_regions(self) -> bool:
        """Whether the tower's input is precomputed region features instead of images or texts."""
        return not (self.image_preprocessing or self.tokenizer_digest)

    @property
    def has_patch_grid(self) -> bool:
        """Whether the tower's tokens are image patches on a square grid."""
        return self.family.endswith(_GRID_FAMILY_SUFFIX)

    @property
    def max_output_bytes(self) -> int:
        """The largest stored size of one input's fp32 embedding and fp16 token features."""
        vector_bytes = 4 * self.embedding_dim
        if not self.token_head:
            return vector_bytes
        grid_size = self.token_head.grid_size
        token_count = min(self.max_sequence_length, grid_size**2) if grid_size else self.max_sequence_length
        return vector_bytes + 2 * token_count * self.token_head.token_dim

    def compute_cache_key(self, engine_name: str, layer_count: int | None = None) -> str:
        """Return the name of the cache for this tower's output, hashed from everything that affects the output.

        Args:
            engine_name: Identifies the numerics, such as "fp32".
            layer_count: The key is for the hidden states after this many layers, or if None, for the embeddings.
        """
        preprocessing: list[Any]
        if self.image_preprocessing:
            preprocessing = [IMAGE_PREPROCESSING_VERSION, _PREPROCESSING_SERIALIZER.serialize(self.image_preprocessing)]
        else:
            preprocessing = [TEXT_PREPROCESSING_VERSION, self.tokenizer_digest]
        weights: list[Any]
        if layer_count is None:
            token_head = self.token_head and _TOKEN_HEAD_SERIALIZER.serialize(self.token_head)
            prefix, weights = "vectors", [*self.weight_digests, token_head]
        else:
            prefix, weights = "hidden", self.weight_digests[: layer_count + 1]
        digest = hash_json(
            MODEL_FORMAT_VERSION, self.family, self.max_sequence_length, preprocessing, weights, engine_name
        )
        return f"{prefix}-{digest}"

    def estimate_flops(self, layer_count: float) -> float:
        """Estimate the FLOPs of one input's forward pass through `layer_count` layers."""
        if self.has_frozen_backbone:
            return layer_count * self.backbone_flops
        length, hidden_size = self.max_sequence_length, self.hidden_size
        return layer_count * length * (24 * hidden_size**2 + 4 * length * hidden_size)

    def compute_merged_length(self, token_fraction: float) -> int:
        """Return how many tokens remain in the top layers after similar tokens are merged.

        `token_fraction` is the fraction that is kept, so 1 disables merging. A tower that cannot merge keeps all
        tokens.
        """
        if self.family not in UNMASKED_FAMILIES:
            return self.max_sequence_length
        merged_length = max(_MIN_MERGED_TOKENS, round(token_fraction * self.max_sequence_length))
        return min(self.max_sequence_length, merged_length)

    def estimate_layers_saved(self, layer_count: int, token_fraction: float) -> float:
        """Estimate the compute, in layers, that merging similar tokens saves in the top `layer_count` layers.

        `token_fraction` is the fraction of the tokens that is kept, so 1 saves nothing.
        """
        kept_fraction = self.compute_merged_length(token_fraction) / self.max_sequence_length
        return min(layer_count, MERGED_LAYER_COUNT) * (1 - kept_fraction)

    def estimate_hidden_state_bytes(self, precision: Precision) -> int:
        """Return the size of the hidden states of one input of the maximum length, in `precision`."""
        return self.max_sequence_length * self.hidden_size * (2 if precision == "bf16" else 4)


@dataclass(frozen=True)
class ModelSpec:
    """The contents of a saved model's `crossray.json`."""

    image: TowerSpec
    text: TowerSpec
    base: str  # the reference of the pretrained model that this model descends from
    reranker: RerankerSpec | None = None

    @classmethod
    def from_directory(cls, model_directory: StoragePath) -> ModelSpec:
        """Read the specification of the model that is saved in `model_directory`."""
        manifest = read_manifest(model_directory / MODEL_MANIFEST_FILE, MODEL_FORMAT_VERSION)
        return _MODEL_SERIALIZER.deserialize(manifest)

    def write_manifest(self, model_directory: StoragePath) -> None:
        """Write this specification to `crossray.json` in `model_directory`."""
        write_manifest(model_directory / MODEL_MANIFEST_FILE, MODEL_FORMAT_VERSION, _MODEL_SERIALIZER.serialize(self))

    def get_tower(self, modality: Modality) -> TowerSpec:
        """Return the specification of the tower that encodes `modality`."""
        return self.image if modality == "image" else self.text

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for two models only if they compute the same embeddings."""
        return hash_json(self.image.compute_cache_key("fp32"), self.text.compute_cache_key("fp32"))


def truncate_image_hashes(image_hashes: list[str]) -> np.ndarray:
    """Return the first 64 bits of each hexadecimal hash, the form in which a model records its training images."""
    return np.array([int(image_hash[:16], 16) for image_hash in image_hashes], np.uint64)


def read_training_image_hashes(model_directory: StoragePath) -> np.ndarray:
    """Return the truncated hashes of the images that a saved model or an ancestor was trained or validated on."""
    image_hashes: np.ndarray = np.load(download_to_cache(model_directory / TRAINING_IMAGE_HASHES_FILE))
    return image_hashes


class _ResizeSerializer:
    """Serializes a `Resize` or a `PatchResize`. Only the latter has the key `patch`."""

    _keys = MappingProxyType({"height": "height", "width": "width", "resample": "resample", "short_side": "short_side"})
    _fixed_size_serializer = RecordSerializer(Resize, **_keys)
    _patch_serializer = RecordSerializer(PatchResize, **_keys, patch="patch")

    def serialize(self, resize: Resize) -> dict[str, Any]:
        """Return `resize` as a JSON object, which has the key `patch` only for a `PatchResize`."""
        if isinstance(resize, PatchResize):
            return self._patch_serializer.serialize(resize)
        return self._fixed_size_serializer.serialize(resize)

    def deserialize(self, content: Mapping[str, Any]) -> Resize:
        """Return the `PatchResize` in `content` if it has the key `patch`, and otherwise the `Resize`."""
        return (self._patch_serializer if "patch" in content else self._fixed_size_serializer).deserialize(content)


# Each keyword below is a key in crossray.json, and its value is the name of the field.
_PREPROCESSING_SERIALIZER = RecordSerializer(
    ImagePreprocessingSpec, resize=("resize", _ResizeSerializer()), mean="mean", std="std"
)
_TOKEN_HEAD_SERIALIZER = RecordSerializer(TokenHeadSpec, width="token_dim", grid="grid_size", normalise="normalize")
_RERANKER_SERIALIZER = RecordSerializer(
    RerankerSpec, kind="kind", mix="interpolation_weight", shortlist="candidate_count"
)
_TOWER_SERIALIZER = RecordSerializer(
    TowerSpec,
    family="family",
    depth="layer_count",
    width="hidden_size",
    length="max_sequence_length",
    vector_width="embedding_dim",
    pixels=("image_preprocessing", _PREPROCESSING_SERIALIZER),
    tokenizer="tokenizer_digest",
    fixed="has_frozen_backbone",
    backbone_operations="backbone_flops",
    fresh_layers="projection_layer_count",
    vocabulary="vocabulary_size",
    mlp_width="mlp_hidden_size",
    tokens=("token_head", _TOKEN_HEAD_SERIALIZER),
    cut="frozen_layer_count",
    weights="weight_digests",
)
_MODEL_SERIALIZER = RecordSerializer(
    ModelSpec,
    picture=("image", _TOWER_SERIALIZER),
    text=("text", _TOWER_SERIALIZER),
    base="base",
    reranker=("reranker", _RERANKER_SERIALIZER),
)
