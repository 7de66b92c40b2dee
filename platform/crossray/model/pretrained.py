"""Imports a pretrained dual encoder from a transformers checkpoint, together with its preprocessing."""

import re
from typing import Any

import transformers

from crossray.errors import UserError
from crossray.model.checkpoint import hash_tokenizer, load_component, load_tokenizer, load_weights
from crossray.model.dual_encoder import DualEncoder
from crossray.model.image_processor import infer_image_preprocessing
from crossray.model.spec import ImagePreprocessingSpec, TowerSpec
from crossray.model.towers import clip, naflex, siglip
from crossray.model.towers.base import Tower
from crossray.model.towers.registry import FAMILY_NAMES
from crossray.preprocessing.image import PatchResize

# The classes of the image tower and the text tower, by `model_type` in config.json.
_TOWER_CLASSES_BY_MODEL_TYPE: dict[str, tuple[type[Tower], type[Tower]]] = {
    "siglip": (siglip.SiglipImageTower, siglip.SiglipTextTower),
    "siglip2": (naflex.NaFlexImageTower, naflex.NaFlexTextTower),
    "clip": (clip.ClipImageTower, clip.ClipTextTower),
    "chinese_clip": (clip.ChineseClipImageTower, clip.ChineseClipTextTower),
}
_LAYER_WEIGHT_PATTERN = re.compile(r"(text|vision)_model\.encoder\.layers?\.\d+\.")
_CHINESE_CLIP_CONTEXT_LENGTH = 52  # it was trained on this many tokens, although its BERT has 512 positions


def import_pretrained_model(reference: str) -> DualEncoder:
    """Return the dual encoder at `reference`, a Hugging Face id or a directory with a transformers checkpoint.

    Raises `UserError` if the model type is unsupported, or if the weights, tokenizer or image processor are
    inconsistent with config.json.
    """
    model_type = load_component(transformers.AutoConfig, reference).model_type
    if model_type not in _TOWER_CLASSES_BY_MODEL_TYPE:
        raise UserError(
            f"{reference} has model_type={model_type}, but a base model must be one of "
            f"{', '.join(_TOWER_CLASSES_BY_MODEL_TYPE)}. Set towers.picture or towers.text to use a model that encodes "
            "only images or only texts."
        )
    source_model, loading_report = load_weights(transformers.AutoModel, reference)
    _validate_weight_names(reference, loading_report)
    tokenizer = load_tokenizer(reference, source_model.config.text_config.vocab_size)
    processor = load_component(transformers.AutoImageProcessor, reference, backend="pil")
    preprocessing = infer_image_preprocessing(processor)
    resize = preprocessing.resize
    expected_size = getattr(source_model.config.vision_config, "image_size", None)
    if not isinstance(resize, PatchResize) and (resize.height, resize.width) != (expected_size, expected_size):
        raise UserError(
            f"preprocessor_config.json of {reference} gives images of {resize.width} x {resize.height} pixels, "
            f"and its config.json has image_size={expected_size}."
        )
    return convert_transformers_model(source_model, tokenizer, preprocessing, reference)


def _validate_weight_names(reference: str, loading_report: dict[str, Any]) -> None:
    """Raise `UserError` if `loading_report` shows that the checkpoint lacks weights or has unused layers."""
    missing_keys = sorted(key for key in loading_report["missing_keys"] if not key.startswith("logit_"))
    if missing_keys:
        raise UserError(f"{reference} lacks {len(missing_keys)} of its weights, such as {missing_keys[0]}.")
    unused_keys = sorted(key for key in loading_report["unexpected_keys"] if _LAYER_WEIGHT_PATTERN.match(key))
    if unused_keys:
        raise UserError(
            f"config.json of {reference} has fewer layers than its weights, which include {unused_keys[0]}."
        )


def convert_transformers_model(
    source_model: Any, tokenizer: Any, preprocessing: ImagePreprocessingSpec, base: str
) -> DualEncoder:
    """Return a `DualEncoder` in evaluation mode that shares its weights with the transformers `source_model`.

    `base` is the reference to record as the model's origin.
    """
    config = source_model.config
    vision_config, text_config = config.vision_config, config.text_config
    image_tower_class, text_tower_class = _TOWER_CLASSES_BY_MODEL_TYPE[config.model_type]
    # Unlike SigLIP, the CLIP models have a class token, and projections outside their backbones.
    is_clip = issubclass(image_tower_class, clip.ProjectedTower)
    embedding_dim = config.projection_dim if is_clip else vision_config.hidden_size
    resize, patch_size = preprocessing.resize, vision_config.patch_size
    patch_count = (resize.height // patch_size) * (resize.width // patch_size)
    text_length = text_config.max_position_embeddings
    if config.model_type == "chinese_clip":
        text_length = min(text_length, _CHINESE_CLIP_CONTEXT_LENGTH)

    image_spec = TowerSpec(
        family=FAMILY_NAMES[image_tower_class],
        layer_count=vision_config.num_hidden_layers,
        hidden_size=vision_config.hidden_size,
        max_sequence_length=patch_count + 1 if is_clip else patch_count,
        embedding_dim=embedding_dim,
        image_preprocessing=preprocessing,
    )
    text_spec = TowerSpec(
        family=FAMILY_NAMES[text_tower_class],
        layer_count=text_config.num_hidden_layers,
        hidden_size=text_config.hidden_size,
        max_sequence_length=text_length,
        embedding_dim=embedding_dim,
        tokenizer_digest=hash_tokenizer(tokenizer),
    )
    image_tower = image_tower_class(image_spec, source_model.vision_model)
    text_tower = text_tower_class(text_spec, source_model.text_model, lambda: tokenizer)
    if is_clip:
        image_tower.projection = source_model.visual_projection
        text_tower.projection = source_model.text_projection
    return DualEncoder(image_tower, text_tower, base).eval()
