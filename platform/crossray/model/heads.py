"""Modules that a training method adds on top of a tower.

Their attribute names (`widen`, `narrow` and `projection`) are keys in heads.safetensors, so they cannot be renamed.
"""

import math

from torch import Tensor, nn
from torch.nn import functional as F

from crossray.model.spec import TokenHeadSpec


class MlpHead(nn.Module):
    """A residual Linear-ReLU-Linear on the embedding. It starts as the identity, to preserve a pretrained space."""

    def __init__(self, embedding_dim: int, hidden_size: int) -> None:
        """Create the two linear layers. The second starts at zero, so the head is initially the identity."""
        super().__init__()
        self.widen = nn.Linear(embedding_dim, hidden_size)
        self.narrow = nn.Linear(hidden_size, embedding_dim, bias=False)
        nn.init.zeros_(self.narrow.weight)

    def forward(self, vectors: Tensor) -> Tensor:
        """Return `vectors` [B, D] plus the output of the two-layer MLP for them."""
        return vectors + self.narrow(self.widen(vectors).relu())


class TokenHead(nn.Module):
    """Reduces a tower's final states to token features for a reranker, small enough to store in an index."""

    def __init__(self, state_dim: int, spec: TokenHeadSpec) -> None:
        """Create the projection from `state_dim` to `spec.token_dim`."""
        super().__init__()
        self.spec = spec
        self.projection = nn.Linear(state_dim, spec.token_dim)

    def forward(self, states: Tensor) -> Tensor:
        """Project `states` [B, T, state_dim] to fp32 token features [B, T', token_dim].

        T' equals T, unless `spec.grid_size` is set: image patches are then average-pooled to at most that grid.
        """
        if self.spec.grid_size:
            patch_grid_size = math.isqrt(states.shape[1])
            patches = states[:, -(patch_grid_size**2) :]  # drops any class token
            feature_map = patches.transpose(1, 2).unflatten(2, (patch_grid_size, patch_grid_size))
            pooled_map = F.adaptive_avg_pool2d(feature_map, min(patch_grid_size, self.spec.grid_size))
            states = pooled_map.flatten(2).transpose(1, 2)
        tokens = self.projection(states).float()
        return F.normalize(tokens, dim=-1) if self.spec.normalize else tokens
