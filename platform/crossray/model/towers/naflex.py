"""The towers of SigLIP 2 NaFlex, which preserves the aspect ratio of each image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from crossray.model.towers.batch import TowerInputs, build_attention_mask
from crossray.model.towers.siglip import SiglipImageTower, SiglipTextTower
from crossray.preprocessing.image import PatchResize


class NaFlexImageTower(SiglipImageTower):
    """SigLIP's vision Transformer over a patch grid that differs between images, padded within a batch."""

    backbone_class = "Siglip2VisionModel"
    supports_cuda_graphs = False

    def collate_images(self, rows: Sequence[bytes]) -> TowerInputs:
        """Return the patches in `rows` as a padded int16 batch [B, T, values_per_patch], with the patch counts.

        Each patch ends with the height and width of its image's patch grid.
        """
        resize = self.spec.image_preprocessing and self.spec.image_preprocessing.resize
        assert isinstance(resize, PatchResize)
        images = [torch.tensor(np.frombuffer(row, np.int16)).view(-1, resize.values_per_patch) for row in rows]
        return TowerInputs(pad_sequence(images, batch_first=True), torch.tensor([len(patches) for patches in images]))

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Return the patch embeddings [B, T, H] of `pixels` [B, T, values_per_patch].

        Each patch holds its RGB values, followed by the height and width of its image's patch grid.
        """
        patches = self.normalize_pixels(pixels[..., :-2].unflatten(-1, (-1, 3))).flatten(2)
        grid_shapes = pixels[:, 0, -2:].long()
        return self.backbone.embeddings(patches, grid_shapes)

    def build_key_mask(self, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Return the [B, 1, 1, T] attention mask that is true on each image's first `lengths` patches."""
        return build_attention_mask(lengths, hidden_states.shape[1])[:, None, None]


class NaFlexTextTower(SiglipTextTower):
    """The text Transformer of SigLIP 2 NaFlex, which has the same architecture as SigLIP's."""

    backbone_class = "Siglip2TextModel"
