"""Trains a reranker that runs a graph network over the regions and words of each image-text pair."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from crossray.methods.contrastive import compute_contrastive_loss
from crossray.methods.late import TokenSettings
from crossray.methods.method import Batch, Method
from crossray.model.dual_encoder import DualEncoder
from crossray.model.rerankers import TokenBatch
from crossray.settings import setting, validate_settings

# Takes the indices of N anchors and of N items of the other modality, and returns the scores of those N pairs.
_PairScorer = Callable[[Tensor, Tensor], Tensor]


class Graph(Method):
    """A hinge loss on the consistency scores `S` of `GraphReranker`.

    For a positive pair (I, T), with the hardest negative text T' and the hardest negative image I':

        L = max(0, margin - S(I, T) + S(I, T')) + max(0, margin - S(I, T) + S(I', T))

    The loss is the mean of `L` over the positive pairs, plus `vector_weight` times the contrastive loss, which trains
    the embeddings. The reranker needs one forward pass per pair, so the hardest negative is chosen among only the
    `candidates` negatives with the highest cosine similarity. Those are also the ones that a search would rerank.

    Source: a patent, which gives the structure of the reranker but whose equations were not available. Its printed
    loss does not penalize a violated margin in the second direction, so Crossray uses the standard hinge above.
    """

    reranks = True

    @dataclass(frozen=True)
    class Settings(TokenSettings):
        """The `methods.graph` section of a job file."""

        margin: float = setting(0.2, "The margin of the hinge loss.", minimum=0)
        candidates: int = setting(
            8,
            "The hardest negative is chosen among this many negatives with the highest cosine similarity.",
            minimum=1,
        )

        def __post_init__(self) -> None:
            validate_settings(self, "methods.graph")

    def __init__(self, settings: Settings, model: DualEncoder, classes: int) -> None:
        """Add token heads and a graph reranker to `model`."""
        super().__init__(settings, model, classes)
        reranker = model.add_reranker("graph", settings.token_width, settings.grid, normalize=False)
        # Storing the reranker itself would register its parameters a second time, as the method's.
        self._score_pairs = reranker.score_pairs

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the "loss" of `batch` (reranker hinge loss plus weighted contrastive loss), and its "hinge" term."""
        regions, words = TokenBatch.from_tower_output(batch.pictures), TokenBatch.from_tower_output(batch.texts)

        def score_image_anchors(image_indices: Tensor, text_indices: Tensor) -> Tensor:
            """Return the [N] reranker scores of the pairs (`image_indices[i]`, `text_indices[i]`)."""
            return self._score_pairs(regions, words, image_indices, text_indices)

        def score_text_anchors(text_indices: Tensor, image_indices: Tensor) -> Tensor:
            """Return the [N] reranker scores of the pairs (`image_indices[i]`, `text_indices[i]`), texts first."""
            return score_image_anchors(image_indices, text_indices)

        positive_images, positive_texts = batch.positive.nonzero(as_tuple=True)
        positive_scores = score_image_anchors(positive_images, positive_texts)
        hinge = batch.cosines.new_zeros(())
        for score_pairs, cosines, negative, anchors in (
            (score_image_anchors, batch.cosines, batch.negative, positive_images),
            (score_text_anchors, batch.cosines.T, batch.negative.T, positive_texts),
        ):
            hardest_negatives = self._find_hardest_negatives(score_pairs, cosines, negative)
            negative_scores = score_pairs(torch.arange(len(cosines), device=cosines.device), hardest_negatives)
            violations = (self.settings.margin - positive_scores + negative_scores[anchors]).relu()
            has_negative = negative.any(1)[anchors]
            hinge = hinge + violations.where(has_negative, 0).mean()
        return {"loss": hinge + self.settings.vector_weight * compute_contrastive_loss(batch), "hinge": hinge}

    @torch.no_grad()
    def _find_hardest_negatives(self, score_pairs: _PairScorer, cosines: Tensor, negative: Tensor) -> Tensor:
        """Return for each row of `cosines` [N, M] the column of the candidate that `score_pairs` scores highest.

        The candidates are the row's `negative` entries with the highest cosines. A row without any gets an arbitrary
        column.
        """
        rows = torch.arange(len(cosines), device=cosines.device)
        candidate_count = min(self.settings.candidates, cosines.shape[1])
        candidates = cosines.masked_fill(~negative, -torch.inf).topk(candidate_count).indices  # [N, candidate_count]
        scores = score_pairs(rows.repeat_interleave(candidate_count), candidates.flatten()).view_as(candidates)
        return candidates[rows, scores.masked_fill(~negative.gather(1, candidates), -torch.inf).argmax(1)]
