"""Custom towers: those that are not half of a pretrained dual encoder, and so need new projection layers.

The attribute names of the modules in this file (`fresh`, `linear`, `layers`, `words` and `gru`) are keys in
heads.safetensors, so they cannot be renamed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from crossray.model.towers.base import Tower
from crossray.model.towers.batch import build_attention_mask
from crossray.model.towers.transformer import BertTower

DETECTED_REGION_COUNT = 36
_ATTENTION_HEAD_DIM = 64


class _Projection(nn.Module):
    """Projects each token from `hidden_size` to `embedding_dim`, then applies `layer_count` Transformer layers."""

    def __init__(self, hidden_size: int, embedding_dim: int, layer_count: int) -> None:
        """Create a projection from `hidden_size` to `embedding_dim`, and `layer_count` Transformer layers."""
        super().__init__()
        self.linear = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, embedding_dim))
        head_count = embedding_dim // _ATTENTION_HEAD_DIM if embedding_dim % _ATTENTION_HEAD_DIM == 0 else 1
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                embedding_dim, head_count, 2 * embedding_dim, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(layer_count)
        )

    def forward(self, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Project `hidden_states` [B, T, H] to [B, T, D], and apply the layers. `lengths` [B] excludes padding."""
        states = self.linear(hidden_states)
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=~build_attention_mask(lengths, states.shape[1]))
        return states


class _BiGru(nn.Module):
    """Maps token ids [B, T] to states [B, T, D] with word embeddings and the mean of a GRU's two directions."""

    def __init__(self, vocabulary_size: int, word_dim: int, embedding_dim: int) -> None:
        """Create word embeddings of size `word_dim`, and a bidirectional GRU with `embedding_dim` units."""
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, word_dim)
        self.gru = nn.GRU(word_dim, embedding_dim, batch_first=True, bidirectional=True)

    def forward(self, token_ids: Tensor, lengths: Tensor) -> Tensor:
        """Return the mean of the GRU's two directions, [B, T, D], for `token_ids` [B, T] with `lengths` [B]."""
        # Without packing, the backward direction would start in the padding.
        packed = pack_padded_sequence(self.words(token_ids), lengths.cpu(), batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.gru(packed)[0], batch_first=True, total_length=token_ids.shape[1])
        return states.unflatten(-1, (2, -1)).mean(-2)


class CustomTower(Tower):
    """A tower that passes its backbone's states through randomly initialized projection layers and averages them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Initialize the tower, and add the randomly initialized projection layers as `fresh`."""
        super().__init__(*args, **kwargs)
        self.fresh = self.build_projection_layers()

    @property
    def final_state_dim(self) -> int:
        """The size of each token's final state, which the projection layers make the embedding dimension."""
        return self.spec.embedding_dim

    def build_projection_layers(self) -> nn.Module:
        """Return a new module that maps the backbone's output and the row lengths to states [B, T, D]."""
        return _Projection(self.spec.hidden_size, self.spec.embedding_dim, self.spec.projection_layer_count)

    def compute_final_states(self, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Apply the new projection layers to the backbone's output `hidden_states`, and return [B, T, D]."""
        return self.fresh(hidden_states, lengths)

    def pool_states(self, final_states: Tensor, lengths: Tensor) -> Tensor:
        """Return the [B, D] mean of `final_states` [B, T, D] over each row's first `lengths` tokens."""
        mask = build_attention_mask(lengths, final_states.shape[1])[..., None]
        return final_states.float().where(mask, 0).sum(1) / lengths[:, None]


class BertTextTower(CustomTower, BertTower):
    """BERT, DistilBERT, RoBERTa or XLM-RoBERTa, whose top layers can be trained."""

    backbone_class = "AutoModel"


class FrozenBackboneTower(CustomTower):
    """A tower that treats its entire backbone, if it has one, as a single layer that is never trained."""

    @property
    def layers(self) -> Sequence[nn.Module]:
        """The entire backbone as a single layer, or no layer if the tower has no backbone."""
        return [self.backbone] if self.backbone else []

    @property
    def embedding_modules(self) -> list[nn.Module]:
        """An empty list, because any input embeddings are inside the frozen backbone or the projection layers."""
        return []

    def embed_inputs(self, values: Tensor) -> Tensor:
        """Return `values`, cast to the dtype of the weights unless they are token ids."""
        return values.to(next(self.parameters()).dtype) if values.is_floating_point() else values


class AutoImageTower(FrozenBackboneTower):
    """Any transformers vision model, frozen."""

    backbone_class = "AutoModel"

    def forward_layer(self, layer: Any, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Run the vision backbone `layer` on the pixels in `hidden_states`, and return its states [B, T, H]."""
        return compute_image_states(layer, hidden_states)


class AutoTextTower(FrozenBackboneTower):
    """Any transformers text encoder, frozen."""

    backbone_class = "AutoModelForTextEncoding"

    def forward_layer(self, layer: Any, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Run the text backbone `layer` on the token ids [B, T] in `hidden_states`, and return [B, T, H] states."""
        attention_mask = build_attention_mask(lengths, hidden_states.shape[1]).long()
        return layer(input_ids=hidden_states, attention_mask=attention_mask).last_hidden_state


class DetrRegionTower(FrozenBackboneTower):
    """A frozen DETR. Its tokens are the decoder states of the queries that most probably contain an object."""

    backbone_class = "DetrForObjectDetection"

    def forward_layer(self, layer: Any, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Run the DETR `layer` on the pixels in `hidden_states`; return the T likeliest objects' states [B, T, H]."""
        detections = layer(pixel_values=hidden_states)
        no_object_log_probability = detections.logits.float().log_softmax(-1)[..., -1]
        query_indices = no_object_log_probability.topk(self.spec.max_sequence_length, largest=False).indices
        return torch.take_along_dim(detections.last_hidden_state, query_indices[..., None], 1)


class PrecomputedRegionTower(FrozenBackboneTower):
    """A tower without a backbone, whose input is the region features in the dataset."""


class BiGruTextTower(FrozenBackboneTower):
    """A tower without a backbone: word embeddings and a bidirectional GRU, both trained from scratch."""

    def build_projection_layers(self) -> nn.Module:
        """Return new word embeddings and a bidirectional GRU, which map token ids [B, T] to states [B, T, D]."""
        return _BiGru(self.spec.vocabulary_size, self.spec.hidden_size, self.spec.embedding_dim)


def compute_image_states(backbone: Any, pixel_values: Tensor) -> Tensor:
    """Return the [B, T, H] output of a vision `backbone`. A convolutional feature map is flattened into tokens."""
    states = backbone(pixel_values=pixel_values).last_hidden_state
    return states.flatten(2).transpose(1, 2) if states.ndim == 4 else states
