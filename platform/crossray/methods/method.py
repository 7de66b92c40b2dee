"""The interface of a training method: `Method`, which defines a loss, and `Batch`, which is its input.

Users write their own methods against these names, so they must not be renamed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from crossray.methods.samplers import RandomSampler
from crossray.model.dual_encoder import DualEncoder
from crossray.model.towers.batch import TowerInputs, TowerOutput

# Image embeddings [P, D] and text embeddings [C, D] from a method's own encoders, without gradient.
MomentumKeys = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Batch:
    """The global batch of one step, gathered from all ranks: P distinct images and their C distinct captions.

    Attributes:
        pictures: The image tower's output. It includes token features only if the model has a reranker.
        texts: The text tower's output, likewise.
        positive: [P, C] True where the caption belongs to the image.
        ignore: [P, C] True where the caption belongs only to another image of the same group. Such a pair is
            neither a positive nor a negative.
        labels: [P] The class index of each image, or -1 if it has no label.
        picture_ids: [P] An integer that identifies each image throughout the run.
        text_ids: [C] An integer that identifies each caption throughout the run.
        related: Returns `positive | ignore` for any image ids and text ids, such as those of earlier
            batches.
        random: A CPU random generator, which has the same state on every rank and in a resumed run.
        progress: The fraction of the run's steps that is complete after this step.
        keys: The results of `Method.keys`, gathered from all ranks.
    """

    pictures: TowerOutput
    texts: TowerOutput
    positive: Tensor
    ignore: Tensor
    labels: Tensor
    picture_ids: Tensor
    text_ids: Tensor
    related: Callable[[Tensor, Tensor], Tensor]
    random: torch.Generator
    progress: float
    keys: MomentumKeys | None = None

    @property
    def negative(self) -> Tensor:
        """The [P, C] mask of the pairs that are neither positive nor ignored."""
        return ~(self.positive | self.ignore)

    @property
    def cosines(self) -> Tensor:
        """The [P, C] cosine similarities between the image embeddings and the text embeddings."""
        return self.pictures.vectors @ self.texts.vectors.T


class Method(nn.Module):
    """The base class of training methods. A subclass implements `forward`; the other members are optional.

    A method's parameters are trained, and its parameters and buffers are checkpointed. They are not part of the saved
    model, so layers that inference needs belong on the model, to which the constructor can add heads or a reranker.

    Attributes:
        needs_labels: Whether every training item must have a class.
        reranks: Whether the constructor adds a reranker to the model. A run can have only one such method.
    """

    @dataclass(frozen=True)
    class Settings:
        """The fields of the job file's section `methods.NAME`. A subclass defines its own dataclass."""

    needs_labels = False
    reranks = False

    def __init__(self, settings: Any, model: DualEncoder, classes: int) -> None:
        """Store `settings`, an instance of `Settings`. `classes` is the number of classes in the training data."""
        super().__init__()
        self.settings = settings

    @classmethod
    def sampler(cls, settings: Any) -> RandomSampler | None:
        """Return the sampler that orders the images of each epoch, or None for a uniform shuffle."""
        return None

    def start(self, model: DualEncoder) -> None:
        """Hook to create state that depends on the final `model`. Called once, after all methods have added heads."""

    def keys(self, model: DualEncoder, images: TowerInputs, texts: TowerInputs) -> MomentumKeys | None:
        """Embed this rank's `images` and `texts` with the method's own encoders, or return None if it has none.

        The trainer calls this once per step, without gradient, and passes the result to `forward` as `Batch.keys`.
        """
        return None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of `batch` under the key "loss", and any other scalars to log.

        This runs in fp32 on every rank, and must return the same values on each.
        """
        raise NotImplementedError


def masked_mean(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    """Return the mean along `dim` of the `values` where `mask` is true, or 0 where it selects none."""
    return values.where(mask, 0).sum(dim) / mask.sum(dim).clamp(min=1)
