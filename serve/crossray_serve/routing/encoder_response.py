"""The values that an encoder replica returns to the ingress."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class QueryEmbedding(NamedTuple):
    """The unit vector of one input, and whether the input is a text with more tokens than the model reads."""

    vector: np.ndarray
    is_truncated: bool


@dataclass
class EncoderResponse:
    """One result for each input of a call, and the measurements for `/metrics`.

    The result of a failed input is its `CrossrayError`. Returning the error instead of raising it fails only that
    input, and keeps Ray Serve from adding a traceback to the message.
    """

    results: list[Any] = field(default_factory=list)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    cache_lookups: dict[str, int] = field(default_factory=lambda: {"hit": 0, "miss": 0})
