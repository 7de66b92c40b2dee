"""The output of an `Encoder` as NumPy arrays, and its serialized form. This module does not import torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crossray.model.spec import TowerSpec


@dataclass(frozen=True)
class EncoderOutput:
    """The embeddings of N inputs and, if the model has a reranker, their token features."""

    vectors: np.ndarray  # [N, embedding_dim] fp32, unit length
    tokens: Sequence[np.ndarray] | None = None  # an fp16 [token count, token_dim] array for each input

    @classmethod
    def from_rows(cls, rows: Sequence[bytes], tower: TowerSpec) -> EncoderOutput:
        """Deserialize `rows`, which `serialize_rows` returned for the output of `tower`."""
        vector_bytes = 4 * tower.embedding_dim
        vectors = np.frombuffer(bytearray().join(row[:vector_bytes] for row in rows), np.float32)
        tokens = [deserialize_tokens(row[vector_bytes:], tower) for row in rows] if tower.token_head else None
        return cls(vectors.reshape(-1, tower.embedding_dim), tokens)

    def serialize_rows(self) -> list[bytes]:
        """Return a row of bytes for each input: its embedding, followed by any token features."""
        if not self.tokens:
            return [vector.tobytes() for vector in self.vectors]
        return [vector.tobytes() + tokens.tobytes() for vector, tokens in zip(self.vectors, self.tokens, strict=True)]

    def split_rows(self) -> list[EncoderOutput]:
        """Return an output for each input. The vectors are copied, so that retaining one does not retain the batch."""
        token_lists = [[tokens] for tokens in self.tokens] if self.tokens else [None] * len(self.vectors)
        return [
            EncoderOutput(vector[None].copy(), tokens) for vector, tokens in zip(self.vectors, token_lists, strict=True)
        ]


def deserialize_tokens(token_bytes: bytes, tower: TowerSpec) -> np.ndarray:
    """Return one input's serialized token features from `tower` as an fp16 [token count, token_dim] array."""
    assert tower.token_head
    return np.frombuffer(token_bytes, np.float16).reshape(-1, tower.token_head.token_dim)
