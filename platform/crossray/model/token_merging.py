"""Token merging: replaces similar tokens by their mean, so that the top layers run faster with little change in output.

Shapes use B for the batch size, T for the sequence length, C for the cluster count and H for the hidden size.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_KMEANS_ITERATIONS = 3


class MergedTokens(NamedTuple):
    """The clusters into which `merge_tokens` divided each input's tokens."""

    means: Tensor  # [B, C, H]
    log_sizes: Tensor  # [B, C]; added to the attention logits, they give a mean the total weight of its tokens
    membership: Tensor  # [B, C, T] 1 where the token belongs to the cluster, else 0

    def unmerge_states(self, cluster_states: Tensor) -> Tensor:
        """Return [B, T, H] states in which each token has the state of its cluster in `cluster_states` [B, C, H]."""
        return self.membership.mT.to(cluster_states.dtype) @ cluster_states


def merge_tokens(hidden_states: Tensor, cluster_count: int, protected_position: Tensor | None = None) -> MergedTokens:
    """Merge each row of `hidden_states` [B, T, H] into `cluster_count` clusters.

    The token at `protected_position` [B] is not merged, and becomes cluster 0. Gradients flow through the means, and
    not through the assignment.
    """
    with torch.no_grad(), torch.autocast(hidden_states.device.type, enabled=False):
        membership = _cluster_tokens(hidden_states.float(), cluster_count, protected_position)
    sizes = membership.sum(2)
    means = (membership / sizes.clamp(min=1)[..., None]).to(hidden_states.dtype) @ hidden_states
    return MergedTokens(means, sizes.log().to(hidden_states.dtype), membership)


def _cluster_tokens(hidden_states: Tensor, cluster_count: int, protected_position: Tensor | None) -> Tensor:
    """Return the [B, C, T] one-hot cluster membership of the tokens, by k-means on their Gram matrix.

    The seeds are chosen by farthest-point sampling, so that a rare token gets a cluster to itself.
    """
    points = F.layer_norm(hidden_states, hidden_states.shape[-1:])
    gram = points @ points.mT  # [B, T, T]
    row_indices = torch.arange(len(hidden_states), device=hidden_states.device)

    seeds = [torch.zeros_like(row_indices) if protected_position is None else protected_position]
    nearest_seed_similarity = gram[row_indices, seeds[0]]  # [B, T]
    for _ in range(cluster_count - 1):
        seeds.append(nearest_seed_similarity.argmin(1))
        nearest_seed_similarity = nearest_seed_similarity.maximum(gram[row_indices, seeds[-1]])

    def assign_clusters(similarity: Tensor) -> Tensor:
        """Return the [B, C, T] one-hot assignment of each token to the cluster with the highest `similarity`."""
        if protected_position is not None:
            is_protected = F.one_hot(protected_position, hidden_states.shape[1]).bool()
            similarity[:, 0] = torch.where(is_protected, torch.inf, -torch.inf)
        return torch.zeros_like(similarity).scatter_(1, similarity.argmax(1, keepdim=True), 1)

    membership = assign_clusters(gram.take_along_dim(torch.stack(seeds, 1)[..., None], 1))
    for _ in range(_KMEANS_ITERATIONS):
        mean_weights = F.normalize(membership, p=1, dim=2)
        mean_dot_token = mean_weights @ gram
        # The nearest mean maximizes 2 * mean . token - |mean|^2.
        membership = assign_clusters(2 * mean_dot_token - (mean_dot_token * mean_weights).sum(2, keepdim=True))
    return membership
