"""Builds the custom towers that the `towers` settings name, with randomly initialized projection layers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from torch.utils.flop_counter import FlopCounterMode

from crossray.errors import UserError
from crossray.model.checkpoint import hash_tokenizer, load_component, load_tokenizer, load_weights
from crossray.model.image_processor import infer_image_preprocessing
from crossray.model.spec import ImagePreprocessingSpec, TowerSpec
from crossray.model.towers.base import Tower
from crossray.model.towers.custom import (
    DETECTED_REGION_COUNT,
    AutoImageTower,
    AutoTextTower,
    BertTextTower,
    BiGruTextTower,
    DetrRegionTower,
    PrecomputedRegionTower,
    compute_image_states,
)
from crossray.model.towers.registry import FAMILY_NAMES
from crossray.preprocessing.image import Resize

_BERT_MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta")
_MAX_TEXT_TOKENS = 80
_WORD_EMBEDDING_DIM = 300
_MAX_VOCABULARY_SIZE = 30_000
_DETECTOR_IMAGE_SIZE = 512


def build_region_tower(feature_dim: int, embedding_dim: int, layer_count: int) -> Tower:
    """Return a tower of `layer_count` Transformer layers over precomputed region features of size `feature_dim`."""
    spec = TowerSpec(
        family=FAMILY_NAMES[PrecomputedRegionTower],
        layer_count=0,
        hidden_size=feature_dim,
        max_sequence_length=DETECTED_REGION_COUNT,
        embedding_dim=embedding_dim,
        has_frozen_backbone=True,
        projection_layer_count=layer_count,
    )
    return PrecomputedRegionTower(spec, None)


def build_image_tower(reference: str, embedding_dim: int, region_layer_count: int) -> Tower:
    """Return a tower over the frozen vision model at `reference`, a Hugging Face id or a directory.

    If the model is DETR, the tower applies `region_layer_count` Transformer layers to its detected regions.
    """
    config = load_component(transformers.AutoConfig, reference)
    processor = load_component(transformers.AutoImageProcessor, reference, backend="pil")
    if config.model_type == "detr":
        return _build_detr_tower(reference, processor, embedding_dim, region_layer_count)
    backbone, _ = load_weights(transformers.AutoModel, reference)
    preprocessing = infer_image_preprocessing(processor)
    blank_image = torch.zeros(1, 3, preprocessing.resize.height, preprocessing.resize.width)
    try:
        with torch.no_grad():
            _, sequence_length, hidden_size = compute_image_states(backbone, blank_image).shape
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"towers.picture={reference} is not a vision-only model ({error}). Pass a dual encoder with --base instead."
        ) from None
    spec = TowerSpec(
        family=FAMILY_NAMES[AutoImageTower],
        layer_count=1,
        hidden_size=hidden_size,
        max_sequence_length=sequence_length,
        embedding_dim=embedding_dim,
        image_preprocessing=preprocessing,
        has_frozen_backbone=True,
    )
    return _record_backbone_flops(AutoImageTower(spec, backbone))


def _build_detr_tower(reference: str, processor: Any, embedding_dim: int, layer_count: int) -> Tower:
    """Return a tower of `layer_count` Transformer layers over the regions that the DETR at `reference` detects."""
    backbone, _ = load_weights(transformers.DetrForObjectDetection, reference)
    resize = Resize(_DETECTOR_IMAGE_SIZE, _DETECTOR_IMAGE_SIZE, int(Image.Resampling.BILINEAR))
    spec = TowerSpec(
        family=FAMILY_NAMES[DetrRegionTower],
        layer_count=1,
        hidden_size=backbone.config.d_model,
        max_sequence_length=min(DETECTED_REGION_COUNT, backbone.config.num_queries),
        embedding_dim=embedding_dim,
        image_preprocessing=ImagePreprocessingSpec(resize, [*processor.image_mean], [*processor.image_std]),
        has_frozen_backbone=True,
        projection_layer_count=layer_count,
    )
    return _record_backbone_flops(DetrRegionTower(spec, backbone))


def build_text_tower(reference: str, embedding_dim: int) -> Tower:
    """Return a tower over the text encoder at `reference`, a Hugging Face id or a directory.

    The layers of BERT and its variants can be trained. Any other encoder is frozen.
    """
    backbone, _ = load_weights(transformers.AutoModelForTextEncoding, reference)
    config = backbone.config
    tokenizer = load_tokenizer(reference, config.vocab_size)
    is_bert = config.model_type in _BERT_MODEL_TYPES
    position_count = getattr(config, "max_position_embeddings", 512) - 2  # RoBERTa's positions start at 2
    spec = TowerSpec(
        family=FAMILY_NAMES[BertTextTower if is_bert else AutoTextTower],
        layer_count=config.num_hidden_layers if is_bert else 1,
        hidden_size=config.hidden_size,
        max_sequence_length=min(_MAX_TEXT_TOKENS, position_count),
        embedding_dim=embedding_dim,
        tokenizer_digest=hash_tokenizer(tokenizer),
        has_frozen_backbone=not is_bert,
    )
    if is_bert:
        return BertTextTower(spec, backbone, lambda: tokenizer)
    return _record_backbone_flops(AutoTextTower(spec, backbone, lambda: tokenizer))


def build_bigru_tower(captions: Iterable[str], embedding_dim: int) -> Tower:
    """Return a bidirectional GRU tower whose vocabulary is the most frequent words in `captions`."""
    tokenizer = _train_word_tokenizer(captions)
    spec = TowerSpec(
        family=FAMILY_NAMES[BiGruTextTower],
        layer_count=0,
        hidden_size=_WORD_EMBEDDING_DIM,
        max_sequence_length=_MAX_TEXT_TOKENS,
        embedding_dim=embedding_dim,
        tokenizer_digest=hash_tokenizer(tokenizer),
        has_frozen_backbone=True,
        vocabulary_size=len(tokenizer),
    )
    return BiGruTextTower(spec, None, lambda: tokenizer)


def _record_backbone_flops(tower: Tower) -> Tower:
    """Count the FLOPs of the frozen backbone on one typical input, store them in `tower.spec`, and return `tower`.

    The count determines the size of the actor pool and the estimate of a job's duration.
    """
    if preprocessing := tower.spec.image_preprocessing:
        sample_row = bytes(3 * preprocessing.resize.height * preprocessing.resize.width)
    else:
        sample_row = b"a caption of the usual length " * 3
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        tower.forward_frozen(tower.collate_rows([sample_row]), 1)
    tower.spec = replace(tower.spec, backbone_flops=counter.get_total_flops())
    return tower


def _train_word_tokenizer(captions: Iterable[str]) -> Any:
    """Return a word-level transformers tokenizer for the most frequent words in `captions`."""
    special_tokens = ["<pad>", "<unk>", "<end>"]
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False)  # it separates Chinese characters
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordLevelTrainer(
        vocab_size=_MAX_VOCABULARY_SIZE, special_tokens=special_tokens, show_progress=False
    )
    tokenizer.train_from_iterator(captions, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>")
