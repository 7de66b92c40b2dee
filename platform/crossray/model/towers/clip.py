"""The towers of CLIP and Chinese-CLIP."""

from typing import Any

import torch
from torch import Tensor, nn

from crossray.model.kernels import apply_layer_norm
from crossray.model.towers.base import Tower
from crossray.model.towers.transformer import BertTower, PreNormTower


class ProjectedTower(Tower):
    """A tower that pools one token, by default the first, through a linear projection outside its backbone."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Initialize the tower, and add a linear projection from the hidden size to the embedding dimension."""
        super().__init__(*args, **kwargs)
        self.projection = nn.Linear(self.spec.hidden_size, self.spec.embedding_dim, bias=False)

    def get_pooled_position(self, lengths: Tensor) -> Tensor | None:
        """Return [B] zeros: the first (class) token's state becomes the embedding."""
        return torch.zeros_like(lengths)

    def pool_states(self, final_states: Tensor, lengths: Tensor) -> Tensor:
        """Project the pooled token's `final_states` [B, 1, H] to unnormalized embeddings [B, D]."""
        return self.projection(final_states[:, 0])


class ClipImageTower(ProjectedTower, PreNormTower):
    """CLIP's vision Transformer, which pools its class token."""

    backbone_class = "CLIPVisionModel"

    @property
    def embedding_modules(self) -> list[nn.Module]:
        """The patch embeddings and the layer norm that precedes the first layer."""
        return [self.backbone.embeddings, self.backbone.pre_layrnorm]  # the misspelling is transformers'

    def embed_inputs(self, values: Tensor) -> Tensor:
        """Return the layer-normalized patch embeddings [B, T, H] of the pixels `values` [B, 3, height, width]."""
        return self.backbone.pre_layrnorm(super().embed_inputs(values))

    def compute_final_states(self, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Apply the backbone's final layer norm to `hidden_states` [B, T, H]."""
        return apply_layer_norm(self.backbone.post_layernorm, hidden_states)


class ClipTextTower(ProjectedTower, PreNormTower):
    """CLIP's causal text Transformer, which pools its end-of-sequence token."""

    backbone_class = "CLIPTextModel"
    is_causal = True

    def get_pooled_position(self, lengths: Tensor) -> Tensor:
        """Return the [B] index of each text's end-of-sequence token, whose state becomes the embedding."""
        return lengths - 1

    def compute_final_states(self, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Apply the backbone's final layer norm to `hidden_states` [B, T, H]."""
        return self.backbone.final_layer_norm(hidden_states)


class ChineseClipImageTower(ClipImageTower):
    """Chinese-CLIP's vision Transformer, which has the same architecture as CLIP's."""

    backbone_class = "ChineseCLIPVisionModel"


class ChineseClipTextTower(ProjectedTower, BertTower):
    """Chinese-CLIP's BERT, which pools its class token."""

    backbone_class = "ChineseCLIPTextModel"
