"""Rerankers: modules that score an image-text pair from the image's region tokens and the text's word tokens.

The score of a pair never depends on the other pairs in its batch. Shapes use B for the batch size, T for the token
count and W for the token dimension. The names of submodules are keys in reranker.safetensors, so they cannot change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from crossray.model.towers.batch import TowerOutput, build_attention_mask

_MASKED_LOGIT = -1e4
_SCORES_PER_TILE = 2**22  # region-word products in one tile on a CPU
_PAIRS_PER_BATCH = 128  # on a CPU
_GPU_BATCH_MULTIPLIER = 32
_ATTENTION_SCALE = 9  # the inverse temperature of the attention over cosines


class TokenBatch(NamedTuple):
    """The padded token features of a batch of images or texts."""

    values: Tensor  # [B, T, W] fp32
    mask: Tensor  # [B, T] false on padding

    @classmethod
    def from_tower_output(cls, output: TowerOutput) -> TokenBatch:
        """Return the tokens of `output`, without the positions that are padding in every row."""
        assert output.tokens is not None and output.mask is not None
        max_length = int(output.mask.sum(1).max())
        return cls(output.tokens[:, :max_length], output.mask[:, :max_length])

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray], device: torch.device) -> TokenBatch:
        """Pad `arrays`, one [T, W] array for each input, into a batch on `device`."""
        values = pad_sequence([torch.from_numpy(array.copy()) for array in arrays], batch_first=True).to(device).float()
        lengths = torch.tensor([len(array) for array in arrays], device=device)
        return cls(values, build_attention_mask(lengths, values.shape[1]))

    def select_rows(self, rows: Tensor | slice) -> TokenBatch:
        """Return the batch of the inputs at `rows`, which may repeat."""
        if isinstance(rows, slice):
            return TokenBatch(self.values[rows], self.mask[rows])
        # With plain indexing, the gradients of a repeated row would be summed in a thread-dependent order.
        return TokenBatch(self.values.index_select(0, rows.to(self.mask.device)), self.mask[rows])

    def scale_batch_size(self, cpu_batch_size: int) -> int:
        """Return `cpu_batch_size`, multiplied by `_GPU_BATCH_MULTIPLIER` if these tokens are on a GPU."""
        return cpu_batch_size * (_GPU_BATCH_MULTIPLIER if self.values.is_cuda else 1)

    def compute_masked_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` [B, T, ...] over the positions that are not padding in this batch."""
        return torch.einsum("bt,bt...->b...", self.mask / self.mask.sum(1, keepdim=True), values)


class Reranker(nn.Module):
    """The base class of rerankers. A subclass implements `forward`."""

    def __init__(self) -> None:
        super().__init__()
        self._device_marker = nn.Buffer(torch.empty(0), persistent=False)  # a reranker may have no parameters

    @property
    def device(self) -> torch.device:
        """The device that the reranker was moved to."""
        return self._device_marker.device

    def forward(self, regions: TokenBatch, words: TokenBatch) -> Tensor:
        """Return the [B] scores of the pairs (`regions[i]`, `words[i]`) of image and text token features."""
        raise NotImplementedError

    def score_pairs(self, images: TokenBatch, texts: TokenBatch, image_rows: Tensor, text_rows: Tensor) -> Tensor:
        """Return the score of each pair (`images[image_rows[i]]`, `texts[text_rows[i]]`), computed in batches."""
        batch_size = images.scale_batch_size(_PAIRS_PER_BATCH)
        batches = zip(image_rows.split(batch_size), text_rows.split(batch_size), strict=True)
        scores = [
            self(images.select_rows(image_batch), texts.select_rows(text_batch)) for image_batch, text_batch in batches
        ]
        return torch.cat(scores)


class LateInteractionReranker(Reranker):
    """Scores a pair by the mean of log(1 + ReLU(s)), where s is each token's best dot product in the other modality."""

    def __init__(self, token_dim: int) -> None:
        """Create the reranker. It has no parameters, and accepts `token_dim` to match the other rerankers."""
        super().__init__()

    def forward(self, regions: TokenBatch, words: TokenBatch) -> Tensor:
        """Return [B] pair scores: the token mean of log(1 + ReLU(best dot product in the other modality))."""
        return _compute_late_score(regions.values @ words.values.transpose(1, 2), regions.mask, words.mask)

    @torch.no_grad()
    def compute_active_fraction(self, regions: TokenBatch, words: TokenBatch) -> Tensor:
        """Return the fraction of tokens in the B pairs whose best dot product is positive. Only those get gradients."""
        maxima = _compute_token_maxima(regions.values @ words.values.transpose(1, 2), regions.mask, words.mask)
        return (maxima > 0).sum() / (regions.mask.sum() + words.mask.sum())

    def score_all_pairs(self, images: TokenBatch, texts: TokenBatch) -> Tensor:
        """Return the [image count, text count] matrix of late-interaction scores of `images` and `texts`.

        It is computed in tiles to bound memory, and autograd retains only the position of each maximum.
        """
        products_per_pair = images.mask.shape[1] * texts.mask.shape[1]
        tile_size = max(1, int((images.scale_batch_size(_SCORES_PER_TILE) / products_per_pair) ** 0.5))

        def score_tile(image_start: int, text_start: int) -> Tensor:
            """Return the scores of up to `tile_size` images from `image_start` by as many texts from `text_start`."""
            regions = images.select_rows(slice(image_start, image_start + tile_size))
            words = texts.select_rows(slice(text_start, text_start + tile_size))
            products = torch.einsum("pxw,cyw->pcxy", regions.values, words.values)
            return _compute_late_score(products, regions.mask[:, None], words.mask[None])

        tile_rows = [
            torch.cat([score_tile(image_start, text_start) for text_start in range(0, len(texts.mask), tile_size)], 1)
            for image_start in range(0, len(images.mask), tile_size)
        ]
        return torch.cat(tile_rows)


def _compute_token_maxima(products: Tensor, region_mask: Tensor, word_mask: Tensor) -> Tensor:
    """Return [..., X + Y]: the ReLU of the best dot product of each region, then of each word.

    `products` is [..., X, Y], and the masks are [..., X] and [..., Y]. Padding is set to zero, which after the ReLU is
    equivalent to excluding it.
    """
    products = products.where(region_mask[..., :, None], 0).where(word_mask[..., None, :], 0)
    return torch.cat([products.max(-1).values, products.max(-2).values], -1).relu()


def _compute_late_score(products: Tensor, region_mask: Tensor, word_mask: Tensor) -> Tensor:
    """Return [...] scores from region-word `products` [..., X, Y]: the token mean of log(1 + ReLU(best product))."""
    token_count = region_mask.sum(-1) + word_mask.sum(-1)
    return _compute_token_maxima(products, region_mask, word_mask).log1p().sum(-1) / token_count


class GraphReranker(Reranker):
    """Scores a pair with a residual graph convolutional network over its regions and words together.

    The score is a sum of cosines that measure three kinds of consistency:

    - between the mean region and the mean word;
    - between each token and its reconstruction, by attention, from the joint graph;
    - between each modality's mean and its tokens as attended to from the other modality's mean.
    """

    def __init__(self, token_dim: int) -> None:
        """Create two graph convolutions and a feed-forward network per modality, all of width `token_dim`."""
        super().__init__()
        self.inner = _GraphConvolution(token_dim)
        self.outer = _GraphConvolution(token_dim)
        self.region_net = _build_feed_forward(token_dim)
        self.word_net = _build_feed_forward(token_dim)

    def forward(self, regions: TokenBatch, words: TokenBatch) -> Tensor:
        """Return the [B] scores of the pairs (`regions[i]`, `words[i]`), each a sum of five cosine terms.

        One term compares the mean region with the mean word. For each modality, one compares its tokens with their
        reconstruction from the joint graph, and one its mean with its tokens weighted by attention from the other mean.
        """
        nodes = torch.cat([regions.values, words.values], 1)
        mask = torch.cat([regions.mask, words.mask], 1)
        joint_nodes = TokenBatch(self.outer(self.inner(nodes, mask) + nodes, mask), mask)
        mean_region = regions.compute_masked_mean(regions.values)  # [B, W]
        mean_word = words.compute_masked_mean(words.values)
        score = F.cosine_similarity(mean_region, mean_word)
        for tokens, feed_forward, mean, other_mean in (
            (regions, self.region_net, mean_region, mean_word),
            (words, self.word_net, mean_word, mean_region),
        ):
            decoupled = _attend_by_cosine(tokens.values, joint_nodes)
            token_cosines = F.cosine_similarity(decoupled + feed_forward(decoupled), tokens.values, dim=-1)
            score = score + tokens.compute_masked_mean(token_cosines)
            score = score + F.cosine_similarity(mean, _attend_by_cosine(other_mean[:, None], tokens)[:, 0])
        return score


def _build_feed_forward(token_dim: int) -> nn.Module:
    """Return a Linear-ReLU-Linear network from `token_dim` to `token_dim`, with twice that hidden size."""
    return nn.Sequential(nn.Linear(token_dim, 2 * token_dim), nn.ReLU(), nn.Linear(2 * token_dim, token_dim))


def _attend_by_cosine(queries: Tensor, tokens: TokenBatch) -> Tensor:
    """Return, for each of `queries` [B, Q, W], the mean of `tokens` weighted by a softmax over their cosines to it."""
    cosines = F.normalize(queries, dim=-1) @ F.normalize(tokens.values, dim=-1).transpose(1, 2)
    return (_ATTENTION_SCALE * cosines).masked_fill(~tokens.mask[:, None], _MASKED_LOGIT).softmax(-1) @ tokens.values


class _GraphConvolution(nn.Module):
    """A graph convolution over all nodes, whose edge weights are a softmax of learned affinities."""

    def __init__(self, token_dim: int) -> None:
        """Create the query, key and value (`weight`) projections of size `token_dim`."""
        super().__init__()
        self.query, self.key, self.weight = (nn.Linear(token_dim, token_dim, bias=False) for _ in range(3))

    def forward(self, nodes: Tensor, mask: Tensor) -> Tensor:
        """Return the ReLU of self-attention over `nodes` [B, T, W], in the same shape. `mask` [B, T] hides padding."""
        affinity = self.query(nodes) @ self.key(nodes).transpose(1, 2) * nodes.shape[-1] ** -0.5
        return (affinity.masked_fill(~mask[:, None], -torch.inf).softmax(-1) @ self.weight(nodes)).relu()


RERANKER_CLASSES: dict[str, type[LateInteractionReranker | GraphReranker]] = {
    "late": LateInteractionReranker,
    "graph": GraphReranker,
}


@torch.inference_mode()
def score_candidates(
    reranker: Reranker, query: np.ndarray, candidates: Sequence[np.ndarray], query_is_image: bool
) -> np.ndarray:
    """Return the score of `query` with each of `candidates`, which have the other modality.

    `query` and each candidate are [T, W] token features, as an index stores them.
    """
    query_tokens = TokenBatch.from_arrays([query], reranker.device)
    candidate_tokens = TokenBatch.from_arrays(candidates, reranker.device)
    query_rows, candidate_rows = torch.zeros(len(candidates), dtype=torch.long), torch.arange(len(candidates))
    if query_is_image:
        scores = reranker.score_pairs(query_tokens, candidate_tokens, query_rows, candidate_rows)
    else:
        scores = reranker.score_pairs(candidate_tokens, query_tokens, candidate_rows, query_rows)
    return scores.cpu().numpy()
