"""Finds the captions that exceed a model's maximum sequence length."""

import math
from collections.abc import Callable

import numpy as np
import pyarrow.compute as pc

from crossray.model.inputs import TextColumn
from crossray.model.spec import ModelSpec
from crossray.model.tokenization import MAX_SPECIAL_TOKENS, tokenize_texts, truncate_texts
from crossray.storage import StoragePath, download_to_cache

_TEXTS_PER_BATCH = 1024


def find_truncated_texts(model_directory: StoragePath, texts: TextColumn) -> np.ndarray:
    """Return a boolean mask of the `texts` that exceed the maximum token count of the model in `model_directory`.

    A token covers at least one byte, so only texts with more bytes than that limit are tokenized.
    """
    max_token_count = ModelSpec.from_directory(model_directory).text.max_sequence_length
    is_truncated = np.zeros(len(texts), bool)
    byte_counts = pc.binary_length(texts.column).to_numpy()
    candidate_indices = np.flatnonzero(byte_counts > max_token_count - MAX_SPECIAL_TOKENS)
    if len(candidate_indices):
        count_tokens = _load_token_counter(model_directory / "text", max_token_count + 1)
        for indices in np.array_split(candidate_indices, math.ceil(len(candidate_indices) / _TEXTS_PER_BATCH)):
            token_counts = count_tokens([text.decode() for text in texts.select(indices).read()])
            is_truncated[indices] = np.array(token_counts) > max_token_count
    return is_truncated


def _load_token_counter(tower_directory: StoragePath, max_count: int) -> Callable[[list[str]], list[int]]:
    """Return a function that counts each text's tokens with the tower's tokenizer, exactly up to `max_count`.

    transformers takes seconds to import, so it is used only if the tower has no `tokenizer.json`.
    """
    tokenizer_file = tower_directory / "tokenizer.json"
    if not tokenizer_file.exists():
        from transformers import AutoTokenizer

        slow_tokenizer = AutoTokenizer.from_pretrained(download_to_cache(tower_directory))
        return lambda texts: [len(token_ids) for token_ids in tokenize_texts(slow_tokenizer, texts, max_count)]
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(download_to_cache(tokenizer_file)))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda texts: [len(encoding) for encoding in tokenizer.encode_batch_fast(truncate_texts(texts, max_count))]
