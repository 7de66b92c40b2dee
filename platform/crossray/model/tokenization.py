"""Fast tokenization. Through their usual interface, transformers' tokenizers are slower than a text tower on a GPU."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

MAX_SPECIAL_TOKENS = 3  # that a supported tokenizer adds to a text
_TEXTS_PER_THREAD = 256
_MAX_CHARACTERS_PER_TOKEN = 100  # WordPiece's limit on a word; other vocabularies have shorter tokens


def truncate_texts(texts: Sequence[str], max_tokens: int) -> list[str]:
    """Return `texts` without the characters that cannot be among their first `max_tokens` tokens.

    This bounds the memory of tokenization, which takes about 300 bytes per character.
    """
    return [text[: max_tokens * _MAX_CHARACTERS_PER_TOKEN] for text in texts]


def tokenize_texts(tokenizer: Any, texts: Sequence[str], max_tokens: int) -> list[list[int]]:
    """Return the token ids that `tokenizer` gives for each of `texts`, truncated to `max_tokens` and not padded."""
    texts = truncate_texts(texts, max_tokens)
    if type(tokenizer).__name__ == "SiglipTokenizer":
        return _tokenize_with_sentencepiece(tokenizer, texts, max_tokens)
    return _tokenize_with_transformers(tokenizer, texts, max_tokens)


def _tokenize_with_transformers(tokenizer: Any, texts: Sequence[str], max_tokens: int) -> list[list[int]]:
    """Return the unpadded token ids of `texts`, truncated to `max_tokens`, by calling `tokenizer` itself."""
    encoding = tokenizer(
        list(texts), max_length=max_tokens, truncation=True, return_attention_mask=False, return_token_type_ids=False
    )
    return list(encoding["input_ids"])


def _tokenize_with_sentencepiece(tokenizer: Any, texts: Sequence[str], max_tokens: int) -> list[list[int]]:
    """Return the token ids of `texts`, calling the SentencePiece model of the SigLIP `tokenizer` directly.

    The tokenizer's Python code takes forty times as long as that model, and is needed only for texts that contain a
    special token. Like that code, this prefixes each text with the unknown token, and drops the prefix's ids.
    """
    special_token_pattern = re.compile("|".join(map(re.escape, [*tokenizer.added_tokens_encoder, "▁"])))
    prefix, prefix_length, suffix_ids = str(tokenizer.unk_token), tokenizer.unk_token_length, [tokenizer.eos_token_id]
    prefixed_ids = tokenizer.sp_model.encode(
        [prefix + tokenizer.canonicalize_text(f"▁{text}") for text in texts],
        num_threads=1 + len(texts) // _TEXTS_PER_THREAD,
    )
    return [
        _tokenize_with_transformers(tokenizer, [text], max_tokens)[0]
        if special_token_pattern.search(text)
        else token_ids[prefix_length : prefix_length + max_tokens - 1] + suffix_ids
        for text, token_ids in zip(texts, prefixed_ids, strict=True)
    ]


def pad_token_ids(rows: list[list[int]], pad_token_id: int, padded_length: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` as one array, padded on the right to `padded_length` or else the longest row, and their lengths."""
    lengths = np.array(list(map(len, rows)))
    token_ids = np.full((len(rows), padded_length or lengths.max()), pad_token_id)
    token_ids[np.arange(token_ids.shape[1]) < lengths[:, None]] = list(chain.from_iterable(rows))
    return token_ids, lengths
