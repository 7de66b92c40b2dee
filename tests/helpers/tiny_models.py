"""Tiny transformers checkpoints with random weights, whose vocabulary covers the captions in `synthetic_data`."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from helpers.synthetic_data import BAR_POSITIONS, COLORS

_CAPTION_WORDS = ["a", "bar", "at", "the", "stripe", "number", *COLORS, *BAR_POSITIONS, *"0123456789"]
VOCABULARY = ["<pad>", "<unk>", *_CAPTION_WORDS, "</s>"]


def build_word_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Return a tokenizer with one token for each word in `VOCABULARY`, which appends `</s>` to every text."""
    token_ids = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(token_ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), pre_tokenizers.Digits(True)])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", token_ids["</s>"])])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="</s>"
    )


def write_checkpoint(directory: Path, family: str = "siglip") -> Path:
    """Write a four-layer dual encoder to `directory` as a transformers checkpoint, and return `directory`.

    `family` is "siglip", "siglip2" (NaFlex), "clip" or "chinese_clip". The weights are the same at every call.
    """
    tokenizer = build_word_tokenizer()
    dimensions = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
    special_ids = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    configs = {
        "text_config": {**dimensions, **special_ids, "vocab_size": len(VOCABULARY), "max_position_embeddings": 12},
        "vision_config": {**dimensions, "image_size": 32, "patch_size": 8},
    }
    torch.manual_seed(0)
    if family == "siglip":
        model = transformers.SiglipModel(transformers.SiglipConfig(**configs))
        processor = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    elif family == "siglip2":
        configs["vision_config"] = {**dimensions, "num_patches": 16, "patch_size": 8}
        model = transformers.Siglip2Model(transformers.Siglip2Config(**configs))
        processor = transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
    elif family == "chinese_clip":
        model = transformers.ChineseCLIPModel(transformers.ChineseCLIPConfig(**configs, projection_dim=24))
        processor = transformers.ChineseCLIPImageProcessorPil(size={"height": 32, "width": 32}, do_center_crop=False)
    else:
        model = transformers.CLIPModel(transformers.CLIPConfig(**configs, projection_dim=24))
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # with zero biases, a test could not detect that one is ignored
                parameter.normal_(0, 0.02)
    for component in (model, tokenizer, processor):
        component.save_pretrained(directory)
    return directory
