"""The Transformer architectures that several tower families share.

The towers use the weights and modules of a transformers backbone and reproduce its output. They replace only its
`forward`, so that it can be split between layers and can use the kernels in `crossray.model.kernels`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossray.model.kernels import (
    apply_feed_forward,
    apply_fused_linears,
    apply_layer_norm,
    compute_attention,
    compute_single_query_attention,
)
from crossray.model.spec import MERGED_LAYER_COUNT
from crossray.model.token_merging import merge_tokens
from crossray.model.towers.base import Tower
from crossray.model.towers.batch import TowerInputs, build_attention_mask, select_position


class PreNormTower(Tower):
    """A tower of the pre-norm Transformer layers that SigLIP and CLIP share. It supports token merging."""

    is_causal = False
    supports_cuda_graphs = True

    @property
    def directly_accessed_linears(self) -> list[nn.Module]:
        """The linear layers whose `weight` this tower reads directly, so that weight prepacking must not replace them.

        They are the last layer's key and value projections, if that layer computes only the pooled token's output.
        """
        if self.token_head or self.get_pooled_position(torch.ones(1, dtype=torch.long)) is None:
            return []
        last_layer: Any = self.layers[-1]
        return [last_layer.self_attn.k_proj, last_layer.self_attn.v_proj]

    def build_key_mask(self, hidden_states: Tensor, lengths: Tensor) -> Tensor | None:
        """Return a [B, 1, 1, T] mask of the tokens that can be attended to, or None if all of them can."""
        return None

    def forward_layer(self, layer: Any, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Apply the pre-norm Transformer `layer` to all tokens of `hidden_states` [B, T, H]."""
        return _forward_all_positions(layer, hidden_states, self.build_key_mask(hidden_states, lengths), self.is_causal)

    def forward_pooled_layer(self, layer: Any, hidden_states: Tensor, lengths: Tensor, position: Tensor) -> Tensor:
        """Return the [B, 1, H] output of the last `layer`, computed only for the token at index `position` [B]."""
        if self.is_causal:  # the pooled position is the last token, so it attends to everything but the padding
            token_weights = build_attention_mask(lengths, hidden_states.shape[1]).float()
        else:
            token_weights = hidden_states.new_ones(hidden_states.shape[:2])
        return _forward_one_position(layer, hidden_states, position, token_weights.log())

    def forward_trainable(self, hidden_states: Tensor, inputs: TowerInputs) -> tuple[Tensor, Tensor]:
        """Run the layers above the frozen ones, and return the unnormalized embeddings [B, D] and the final states.

        If `inputs.token_fraction`, the fraction of tokens to keep, is below 1, similar tokens are merged before the top
        `MERGED_LAYER_COUNT` layers.
        """
        layers: Sequence[Any] = self.layers[self.frozen_layer_count :]
        lengths = inputs.lengths
        merged_length = self.spec.compute_merged_length(inputs.token_fraction)
        if merged_length == self.spec.max_sequence_length or not layers:
            return super().forward_trainable(hidden_states, inputs)

        for layer in layers[:-MERGED_LAYER_COUNT]:
            hidden_states = self.forward_layer(layer, hidden_states, lengths)
        position = self.get_pooled_position(lengths)
        merged = merge_tokens(hidden_states, merged_length, position)  # moves the pooled token to position 0
        hidden_states = merged.means
        for layer in layers[-MERGED_LAYER_COUNT:]:
            if layer is layers[-1] and position is not None and not self.token_head:
                first_position = torch.zeros_like(position)
                hidden_states = _forward_one_position(layer, hidden_states, first_position, merged.log_sizes)
            else:
                hidden_states = _forward_all_positions(layer, hidden_states, merged.log_sizes[:, None, None])
        final_states = self.compute_final_states(hidden_states, lengths)
        vectors = self.pool_merged_states(final_states, lengths, merged.log_sizes)
        return vectors, merged.unmerge_states(final_states) if self.token_head else final_states

    def pool_merged_states(self, final_states: Tensor, lengths: Tensor, log_sizes: Tensor) -> Tensor:
        """Pool `final_states` [B, T, H] to unnormalized embeddings [B, D] after token merging.

        `log_sizes` [B, T] is the log of the number of tokens merged into each state. Only an override uses it.
        """
        return self.pool_states(final_states, lengths)


class BertTower(Tower):
    """A tower of the post-norm layers of BERT and its variants, which run their transformers `forward`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Initialize the tower, and remove the backbone's unused pooler."""
        super().__init__(*args, **kwargs)
        self.backbone.pooler = None  # it is unused, and DDP waits for the gradient of every parameter

    @property
    def layers(self) -> Sequence[nn.Module]:
        """The backbone's Transformer layers, from the input to the output."""
        encoder = getattr(self.backbone, "encoder", None) or self.backbone.transformer  # the latter in DistilBERT
        return list(encoder.layer)

    def forward_layer(self, layer: Any, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Apply the BERT `layer` to `hidden_states` [B, T, H], masking the padding after `lengths` [B] tokens."""
        is_padding = ~build_attention_mask(lengths, hidden_states.shape[1])[:, None, None]
        additive_mask = torch.zeros_like(is_padding, dtype=hidden_states.dtype).masked_fill(is_padding, -torch.inf)
        return layer(hidden_states, additive_mask)


def _forward_all_positions(layer: Any, hidden_states: Tensor, mask: Tensor | None, is_causal: bool = False) -> Tensor:
    """Return the [B, T, H] output of a pre-norm `layer`. `mask` is a boolean or additive attention mask."""
    query, key, value = (
        projection.unflatten(-1, (-1, layer.self_attn.head_dim)).transpose(1, 2)  # [B, head_count, T, head_dim]
        for projection in _project_query_key_value(layer, hidden_states)
    )
    attention_output = compute_attention(query, key, value, mask, is_causal).transpose(1, 2).flatten(2)
    return _add_attention_and_feed_forward(layer, hidden_states, attention_output)


def _forward_one_position(layer: Any, hidden_states: Tensor, position: Tensor, attention_bias: Tensor) -> Tensor:
    """Return the [B, 1, H] output of a pre-norm `layer` at `position`, adding `attention_bias` [B, T] to the logits."""
    attention = layer.self_attn
    normalized_states = apply_layer_norm(layer.layer_norm1, hidden_states)
    query = attention.q_proj(select_position(normalized_states, position))
    attention_output = compute_single_query_attention(
        query.view(len(hidden_states), -1, attention.head_dim),
        normalized_states,
        (attention.k_proj.weight, attention.k_proj.bias),
        (attention.v_proj.weight, attention.v_proj.bias),
        attention_bias,
    )
    return _add_attention_and_feed_forward(layer, select_position(hidden_states, position), attention_output[:, None])


def _project_query_key_value(layer: Any, hidden_states: Tensor) -> Sequence[Tensor]:
    """Apply the first layer norm of `layer`, and return the queries, keys and values, each [B, T, H]."""
    norm, attention = layer.layer_norm1, layer.self_attn
    linears = attention.q_proj, attention.k_proj, attention.v_proj
    if hidden_states.requires_grad or hidden_states.is_cuda or not torch.is_grad_enabled():
        return apply_fused_linears(linears, apply_layer_norm(norm, hidden_states))
    # This is the first trainable layer on a CPU, whose input needs no gradient. With the norm's weight and bias folded
    # into the linear layers, the backward pass computes their gradients without a gradient for every token.
    standardized_states = F.layer_norm(hidden_states, norm.normalized_shape, eps=norm.eps)
    return [F.linear(standardized_states, linear.weight * norm.weight, linear(norm.bias)) for linear in linears]


def _add_attention_and_feed_forward(layer: Any, residual: Tensor, attention_output: Tensor) -> Tensor:
    """Complete `layer`: add the projected `attention_output` to `residual`, then add the feed-forward output."""
    hidden_states = residual + layer.self_attn.out_proj(attention_output)
    return hidden_states + apply_feed_forward(layer.mlp, apply_layer_norm(layer.layer_norm2, hidden_states))
