"""The default method: symmetric InfoNCE with any number of positives per anchor."""

from dataclasses import dataclass

from torch import Tensor

from crossray.methods.method import Batch, Method
from crossray.settings import setting, validate_settings

DEFAULT_SCALE = 40.0
# The logit of a masked pair. It is finite so that a row in which every pair is masked does not produce NaN.
MASKED_LOGIT = -1e30


class Contrastive(Method):
    """Symmetric InfoNCE, the standard baseline for image-text embeddings, extended to several positives per anchor.

    With `s = scale * cosine`, the loss of an anchor `i` is

        L_i = mean over the positives p of -log(exp(s[i, p]) / sum_j exp(s[i, j]))

    where `j` covers the positives and negatives of `i`, but not its ignored pairs. The loss is the average of the mean
    over image anchors and the mean over text anchors.
    """

    @dataclass(frozen=True)
    class Settings:
        """The `methods.contrastive` section of a job file."""

        scale: float = setting(
            DEFAULT_SCALE, "The inverse temperature, by which cosine similarities are multiplied.", minimum=0
        )

        def __post_init__(self) -> None:
            validate_settings(self, "methods.contrastive")

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the symmetric InfoNCE loss of `batch`."""
        return {"loss": compute_contrastive_loss(batch, self.settings.scale)}


def compute_contrastive_loss(batch: Batch, scale: float = DEFAULT_SCALE) -> Tensor:
    """Return the symmetric InfoNCE loss of the embeddings in `batch`, at the inverse temperature `scale`."""
    return compute_symmetric_info_nce(scale * batch.cosines, batch.positive, batch.ignore)


def compute_symmetric_info_nce(logits: Tensor, positive: Tensor, ignore: Tensor) -> Tensor:
    """Return the mean InfoNCE loss over the rows and the columns of `logits` [N, M]. Both masks are [N, M]."""
    return (compute_info_nce(logits, positive, ignore) + compute_info_nce(logits.T, positive.T, ignore.T)) / 2


def compute_info_nce(logits: Tensor, positive: Tensor, ignore: Tensor) -> Tensor:
    """Return the InfoNCE loss with the rows of `logits` [N, M] as anchors, averaged over the rows.

    A row's loss is the mean negative log-probability of its `positive` entries, or 0 if it has none. Entries in
    `ignore` are excluded from the softmax. Both masks are [N, M].
    """
    log_probabilities = logits.masked_fill(ignore, MASKED_LOGIT).log_softmax(1)
    return (-log_probabilities.where(positive, 0).sum(1) / positive.sum(1).clamp(min=1)).mean()
