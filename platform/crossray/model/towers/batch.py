"""The batches of tensors that a tower takes and returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from crossray.model.device_transfer import copy_to_device


class TowerInputs(NamedTuple):
    """A padded batch of inputs for one tower."""

    values: Tensor  # uint8 pixels [B, height, width, 3], token ids [B, T], or hidden states [B, T, H] if is_cached
    lengths: Tensor  # [B] the number of tokens in each row; any padding follows them
    is_cached: bool = False  # whether `values` is the output of the frozen layers
    token_fraction: float = 1.0  # of the tokens that token merging keeps in the top layers, if the tower supports it

    def to(self, device: torch.device) -> TowerInputs:
        """Return the batch on `device`."""
        return self._replace(values=copy_to_device(self.values, device), lengths=copy_to_device(self.lengths, device))

    def split_batch(self, count: int) -> list[TowerInputs]:
        """Split the batch into `count` micro-batches of nearly equal size. The last ones are empty if rows run out."""
        micro_batches = zip(self.values.tensor_split(count), self.lengths.tensor_split(count), strict=True)
        return [self._replace(values=values, lengths=lengths) for values, lengths in micro_batches]


class TowerOutput(NamedTuple):
    """The embeddings of a batch and, if the tower has a token head, its token features."""

    vectors: Tensor  # [B, D] fp32, unit length
    tokens: Tensor | None = None  # [B, T, token_dim] fp32
    mask: Tensor | None = None  # [B, T] false on padding

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> TowerOutput:
        """Return the output with `function` applied to each of its tensors."""
        return TowerOutput(*(function(tensor) for tensor in self if tensor is not None))


def build_attention_mask(lengths: Tensor, sequence_length: int) -> Tensor:
    """Return a [B, sequence_length] mask that is true on the first `lengths[i]` positions of row i."""
    return torch.arange(sequence_length, device=lengths.device) < lengths[:, None]


def select_position(hidden_states: Tensor, position: Tensor) -> Tensor:
    """Return the [B, 1, H] states at each row's `position` [B] in `hidden_states` [B, T, H]."""
    return hidden_states.take_along_dim(position[:, None, None], dim=1)
