"""The trainable model: an image tower, a text tower and an optional reranker."""

import numpy as np
from torch import nn

from crossray.modality import Modality
from crossray.model.heads import TokenHead
from crossray.model.rerankers import RERANKER_CLASSES, Reranker
from crossray.model.spec import RerankerSpec, TokenHeadSpec
from crossray.model.towers.base import Tower
from crossray.model.towers.batch import TowerInputs, TowerOutput


class DualEncoder(nn.Module):
    """Two towers that map images and texts to the same embedding space.

    Attributes:
        image: The image tower.
        text: The text tower.
        base: The reference of the pretrained model that this model descends from.
        training_image_hashes: The first 64 bits of the hash of each image that this model or an ancestor was trained
            or validated on. The gate excludes these images from its evaluation.
    """

    def __init__(self, image: Tower, text: Tower, base: str, training_image_hashes: np.ndarray | None = None) -> None:
        """Combine the `image` and `text` towers, without a reranker. `base` names the pretrained source model."""
        super().__init__()
        self.image = image
        self.text = text
        self.base = base
        self.reranker: Reranker | None = None
        self.reranker_spec: RerankerSpec | None = None
        self.training_image_hashes = np.empty(0, np.uint64) if training_image_hashes is None else training_image_hashes

    def get_tower(self, modality: Modality) -> Tower:
        """Return the tower that encodes `modality`."""
        return self.image if modality == "image" else self.text

    def add_reranker(self, kind: str, token_dim: int, grid_size: int, normalize: bool) -> Reranker:
        """Add a randomly initialized reranker and a token head on each tower, and return the reranker.

        Args:
            kind: A key of `RERANKER_CLASSES`.
            token_dim: The dimension of the token features that the reranker scores.
            grid_size: Image patches are pooled to at most `grid_size` x `grid_size` tokens. It is ignored for a tower
                whose tokens do not form a square grid, such as detected regions.
            normalize: Whether the token features are scaled to unit length.
        """
        image_spec = TokenHeadSpec(token_dim, grid_size if self.image.spec.has_patch_grid else None, normalize)
        self.image.token_head = TokenHead(self.image.final_state_dim, image_spec)
        self.text.token_head = TokenHead(self.text.final_state_dim, TokenHeadSpec(token_dim, None, normalize))
        self.reranker = RERANKER_CLASSES[kind](token_dim)
        self.reranker_spec = RerankerSpec(kind)
        return self.reranker

    def remove_reranker(self) -> None:
        """Remove the reranker and both token heads, if the model has them."""
        self.image.token_head = self.text.token_head = self.reranker = self.reranker_spec = None

    def forward(self, images: TowerInputs, texts: TowerInputs) -> list[TowerOutput | None]:
        """Return the outputs of the image tower and the text tower.

        An output is None if its input has no rows, which can happen in the last micro-batches of a step.
        """
        towers_and_inputs = ((self.image, images), (self.text, texts))
        return [tower(inputs) if len(inputs.values) else None for tower, inputs in towers_and_inputs]
