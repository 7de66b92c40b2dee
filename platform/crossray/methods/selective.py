"""A triplet loss with selectively hard negative mining (SelHN)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from crossray.methods.method import Batch, Method, masked_mean
from crossray.settings import setting, validate_settings


class Selective(Method):
    """A triplet loss that uses the hardest negative only when its score differs enough from the positive's.

    If the two scores are almost equal, that triplet gives almost no gradient, so the anchor learns from all of its
    negatives instead. For an anchor `i` with the positive `p`, the negatives `j` and cosine similarities `s`:

        h[j] = max(0, margin + s[i, j] - s[i, p])
        L    = mean_j h[j]   if |s[i, p] - max_j s[i, j]| < gap
               max_j h[j]    otherwise

    The loss is the average of the mean over image anchors and the mean over text anchors.

    Source: SelHN (arXiv 2303.00181) and its code, RVSEPP. Crossray counts an anchor once for each of its positives, and
    takes `mean_j` over its true negatives instead of over all other items of the batch.
    """

    @dataclass(frozen=True)
    class Settings:
        """The `methods.selective` section of a job file."""

        mining: Literal["selective", "hardest", "all"] = setting(
            "selective",
            "Which negatives an anchor uses. `selective` decides by `gap`; `hardest` and `all` are the two standard "
            "triplet losses.",
        )
        margin: float = setting(0.2, "The margin of the triplet loss, in cosine similarity.", minimum=0)
        gap: float = setting(
            0.01,
            "An anchor uses all of its negatives if the scores of its positive and its hardest negative differ by less "
            "than this.",
            minimum=0,
        )

        def __post_init__(self) -> None:
            validate_settings(self, "methods.selective")

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the triplet loss of `batch`, and the fractions of anchors that used all negatives or the hardest."""
        scores, positive, negative, margin = batch.cosines, batch.positive, batch.negative, self.settings.margin
        gap = {"selective": self.settings.gap, "hardest": 0, "all": torch.inf}[self.settings.mining]
        image_loss, image_fraction = compute_selective_triplet_loss(scores, positive, negative, margin, gap)
        text_loss, text_fraction = compute_selective_triplet_loss(scores.T, positive.T, negative.T, margin, gap)
        all_negatives_fraction = (image_fraction + text_fraction) / 2
        return {
            "loss": (image_loss + text_loss) / 2,
            "all_negatives_share": all_negatives_fraction,
            "hardest_share": 1 - all_negatives_fraction,
        }


def compute_selective_triplet_loss(
    scores: Tensor, positive: Tensor, negative: Tensor, margin: float, gap: float
) -> tuple[Tensor, Tensor]:
    """Return the triplet loss over the rows of `scores` [N, M], and the fraction of anchors that used all negatives.

    Each row of `scores` is an anchor once for each of its `positive` entries. Both masks have the shape of `scores`. An
    anchor uses its hardest negative, or the mean over all negatives if the hardest scores within `gap` of the positive.
    """
    anchor_rows, positive_columns = positive.nonzero(as_tuple=True)
    positive_scores = scores[anchor_rows, positive_columns]  # [N], one per positive pair
    anchor_scores, is_negative = scores[anchor_rows], negative[anchor_rows]  # [N, M]
    hinges = (margin + anchor_scores - positive_scores[:, None]).relu().where(is_negative, 0)
    hardest_scores = anchor_scores.masked_fill(~is_negative, -torch.inf).amax(1)
    uses_all_negatives = (positive_scores - hardest_scores).abs() < gap
    losses = torch.where(uses_all_negatives, masked_mean(hinges, is_negative, 1), hinges.amax(1))
    return losses.mean(), uses_all_negatives.float().mean()
