"""Trains a late-interaction reranker, which compares every image region with every word."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossray.methods.contrastive import (
    DEFAULT_SCALE,
    compute_contrastive_loss,
    compute_info_nce,
    compute_symmetric_info_nce,
)
from crossray.methods.method import Batch, Method
from crossray.model.dual_encoder import DualEncoder
from crossray.model.rerankers import LateInteractionReranker, TokenBatch
from crossray.settings import setting, validate_settings


@dataclass(frozen=True)
class TokenSettings:
    """The settings of every method that trains a reranker on region and word features."""

    token_width: int = setting(128, "The dimension of the region and word features.", minimum=1)
    grid: int = setting(7, "An image's patches are pooled to at most `grid` by `grid` regions.", minimum=1)
    vector_weight: float = setting(
        1.0,
        "The weight of the `contrastive` loss, which trains the embeddings that retrieve the candidates to rerank.",
        minimum=0,
    )


class Late(Method):
    """InfoNCE on two-way late-interaction scores.

    For an image with X region features `v` and a text with Y word features `t`, `LateInteractionReranker` computes

        g[x, y] = dot(v[x], t[y])
        f(g)    = log(1 + max(0, g))
        S       = (sum_x f(max_y g[x, y]) + sum_y f(max_x g[x, y])) / (X + Y)

    The loss is `InfoNCE(k * S) + vector_weight * contrastive loss`. The second term trains the embeddings, which
    retrieve the candidates that a search reranks.

    Source: patent CN113836354A, which names a log-ReLU without defining it; `f` follows the BEIR team's implementation
    of SPARTA. Crossray adds pooled patches as regions, unit-length features with a learned scale `k`, and text
    anchors. Without the last two, `k` is 1 and only images are anchors, as in the patent.
    """

    reranks = True

    @dataclass(frozen=True)
    class Settings(TokenSettings):
        """The `methods.late` section of a job file."""

        normalise: bool = setting(
            True, "Whether to normalize the region and word features to unit length and learn a scale for the scores."
        )
        both_ways: bool = setting(True, "Whether both images and texts are anchors. Otherwise only images are.")

        def __post_init__(self) -> None:
            validate_settings(self, "methods.late")

    def __init__(self, settings: Settings, model: DualEncoder, classes: int) -> None:
        """Add token heads and a late-interaction reranker to `model`."""
        super().__init__(settings, model, classes)
        normalize = settings.normalise
        model.add_reranker("late", settings.token_width, settings.grid, normalize)
        self.reranker = LateInteractionReranker(settings.token_width)  # it has no weights, so it equals the model's
        initial_log_scale = math.log(DEFAULT_SCALE) if normalize else 0.0
        self.log_scale = nn.Parameter(torch.tensor(initial_log_scale), requires_grad=normalize)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the "loss" of `batch`: InfoNCE on late-interaction scores, plus the weighted contrastive loss.

        "token_loss" is the first term, and "active_share" is the fraction of tokens that receive a gradient from it.
        """
        regions, words = TokenBatch.from_tower_output(batch.pictures), TokenBatch.from_tower_output(batch.texts)
        scores = self.reranker.score_all_pairs(regions, words)
        first_captions = batch.positive.byte().argmax(1)
        active_fraction = self.reranker.compute_active_fraction(regions, words.select_rows(first_captions))
        compute_loss = compute_symmetric_info_nce if self.settings.both_ways else compute_info_nce
        token_loss = compute_loss(self.log_scale.exp() * scores, batch.positive, batch.ignore)
        loss = token_loss + self.settings.vector_weight * compute_contrastive_loss(batch)
        return {"loss": loss, "token_loss": token_loss, "active_share": active_fraction}
