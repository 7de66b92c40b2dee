"""The towers of SigLIP, and of SigLIP 2 at a fixed resolution."""

import torch
from torch import Tensor
from torch.nn import functional as F

from crossray.model.kernels import apply_layer_norm, compute_single_query_attention
from crossray.model.towers.transformer import PreNormTower


class SiglipImageTower(PreNormTower):
    """SigLIP's vision Transformer, which pools its patches by attention from a learned query."""

    backbone_class = "SiglipVisionModel"

    def embed_inputs(self, values: Tensor) -> Tensor:
        """Return the contiguous patch embeddings [B, T, H] of the normalized pixels `values` [B, 3, height, width]."""
        return super().embed_inputs(values).contiguous()

    def compute_final_states(self, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Apply the backbone's final layer norm to `hidden_states` [B, T, H]."""
        return apply_layer_norm(self.backbone.post_layernorm, hidden_states)

    def pool_states(self, final_states: Tensor, lengths: Tensor) -> Tensor:
        """Pool `final_states` [B, T, H] by attention to unnormalized embeddings [B, D], excluding padding."""
        key_mask = self.build_key_mask(final_states, lengths)
        # Without merging, each token is a cluster of size 1, and padding is a cluster of size 0.
        sizes = final_states.new_ones(final_states.shape[:2]) if key_mask is None else key_mask[:, 0, 0].float()
        return self.pool_merged_states(final_states, lengths, sizes.log())

    def pool_merged_states(self, final_states: Tensor, lengths: Tensor, log_sizes: Tensor) -> Tensor:
        """Pool `final_states` [B, T, H] to unnormalized embeddings [B, D], by attention from a learned query.

        `log_sizes` [B, T] is the log of the number of tokens merged into each state, and is added to the attention
        logits.
        """
        head = self.backbone.head
        attention = head.attention
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        query_projection, key_projection, value_projection = zip(weights, biases, strict=True)
        query = F.linear(head.probe[0], *query_projection).view(1, attention.num_heads, -1)
        pooled = attention.out_proj(
            compute_single_query_attention(query, final_states, key_projection, value_projection, log_sizes)
        )
        return pooled + head.mlp(head.layernorm(pooled))


class SiglipTextTower(PreNormTower):
    """SigLIP's text Transformer.

    It pools the last position, which is usually padding, so texts are padded to the maximum length and not masked.
    """

    backbone_class = "SiglipTextModel"
    attends_to_padding = True

    def get_pooled_position(self, lengths: Tensor) -> Tensor:
        """Return the [B] index of the last padded position, whose state becomes the embedding."""
        return torch.full_like(lengths, self.spec.max_sequence_length - 1)

    def compute_final_states(self, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Apply the backbone's final layer norm to `hidden_states` [B, T, H]."""
        return self.backbone.final_layer_norm(hidden_states)

    def pool_states(self, final_states: Tensor, lengths: Tensor) -> Tensor:
        """Project the pooled token's `final_states` [B, 1, H] to unnormalized embeddings [B, D]."""
        return self.backbone.head(final_states[:, 0])
