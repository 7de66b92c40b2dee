"""Chooses the images and captions of each training step.

A batch is a pure function of the seed and the step index. Any process can therefore load any rank's part of it, a
resumed run continues exactly, and the batches do not depend on the number of workers.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from crossray.data.pairs import PairIndex
from crossray.methods.samplers import RandomSampler
from crossray.training.settings import TrainingSettings

# These keep the random stream of an epoch's order separate from that of a step's captions.
_ORDER_STREAM, _CAPTION_STREAM = 0, 1


@dataclass(frozen=True)
class BatchIndices:
    """The global batch of one step, as indices into the split's distinct images and distinct texts."""

    step: int
    images: np.ndarray  # [P]
    texts: np.ndarray  # [C], ascending


def select_local_rows(rows: np.ndarray, rank: int, world_size: int) -> np.ndarray:
    """Split `rows` into `world_size` parts of equal length, and return the part of `rank`.

    If the rows do not divide evenly, they are padded by repeating the first ones. `all_gather_rows` drops that padding.
    """
    local_count = math.ceil(len(rows) / world_size)
    return np.resize(rows, local_count * world_size)[rank * local_count : (rank + 1) * local_count]


@dataclass
class GlobalBatchSampler:
    """Computes the batch of any step, and its positive and ignore masks, for a split with N distinct images.

    Attributes:
        settings: The source of the batch size, the epoch count and the seed.
        sampler: Orders the images of each epoch.
        groups: [N] The group id of each image. An image without a group has an id of its own.
        labels: [N] The class index of each image, or -1 if it has none.
        text_offsets: [N + 1] The captions of image `i` are `texts[text_offsets[i] : text_offsets[i + 1]]`.
        texts: The text indices of all images' captions, concatenated.
    """

    settings: TrainingSettings
    sampler: RandomSampler
    groups: np.ndarray
    labels: np.ndarray
    text_offsets: np.ndarray
    texts: np.ndarray
    _order_cache: dict[int, np.ndarray] = field(default_factory=dict)  # holds only the latest epoch

    @classmethod
    def from_pairs(cls, pairs: PairIndex, settings: TrainingSettings, sampler: RandomSampler) -> "GlobalBatchSampler":
        """Create a sampler over `pairs`. Items that share an image become one image with all of their captions."""
        groups, labels = pairs.compute_image_groups_and_labels()
        if settings.classes == "group":
            labels = np.unique(groups, return_inverse=True)[1]
        # Encoding each (image, text) pair as one integer lets np.unique deduplicate the pairs and sort them by image.
        text_count = int(pairs.text_indices.max()) + 1
        pair_codes = pairs.image_indices[pairs.item_indices] * np.int64(text_count) + pairs.text_indices
        images, texts = np.divmod(np.unique(pair_codes), text_count)
        text_offsets = np.searchsorted(images, np.arange(len(groups) + 1))
        return cls(settings, sampler, groups, labels, text_offsets, texts)

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that visit every image once."""
        return math.ceil(len(self.groups) / self.settings.batch_size)

    @property
    def step_count(self) -> int:
        """The number of steps of a run that does not stop early."""
        return self.steps_per_epoch * self.settings.epochs

    @property
    def captions_per_epoch(self) -> int:
        """The number of captions that one epoch samples, counting a caption once for each of its images."""
        return int(np.minimum(np.diff(self.text_offsets), self.settings.captions_per_picture).sum())

    def sample_batch(self, step: int) -> BatchIndices:
        """Return the images of the zero-based `step`, and a random sample of each image's captions.

        The batches of an epoch differ in size by at most one image, so no batch is tiny and no image is dropped.
        """
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        order = self._get_epoch_order(epoch)
        start = len(order) * step_in_epoch // self.steps_per_epoch
        stop = len(order) * (step_in_epoch + 1) // self.steps_per_epoch
        images = order[start:stop]
        generator = np.random.default_rng([self.settings.seed, _CAPTION_STREAM, step])
        max_captions = self.settings.captions_per_picture
        captions = [generator.permutation(self._get_captions(image))[:max_captions] for image in images]
        return BatchIndices(step, images, np.unique(np.concatenate(captions)))

    def compute_masks(self, indices: BatchIndices) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks `positive` and `ignore`, both [P, C], of the batch `indices`.

        A caption is positive for every image that has it, whichever image it was sampled for. It is ignored for the
        other images of those images' groups.
        """
        captions = [self._get_captions(image) for image in indices.images]
        rows = np.repeat(np.arange(len(captions)), [len(image_captions) for image_captions in captions])
        texts = np.concatenate(captions)
        columns = np.searchsorted(indices.texts, texts).clip(max=len(indices.texts) - 1)
        is_in_batch = indices.texts[columns] == texts
        rows, columns = rows[is_in_batch], columns[is_in_batch]
        positive = np.zeros((len(indices.images), len(indices.texts)), bool)
        positive[rows, columns] = True

        _, group_indices = np.unique(self.groups[indices.images], return_inverse=True)
        group_has_text = np.zeros_like(positive)
        group_has_text[group_indices[rows], columns] = True
        return positive, group_has_text[group_indices] & ~positive

    def compute_related_mask(self, images: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """Return a [len(images), len(texts)] mask that is true where the text belongs to the image or its group.

        Only the captions of `images` are considered. Both index arrays can have duplicates.
        """
        unique_texts, columns = np.unique(texts, return_inverse=True)
        positive, ignore = self.compute_masks(BatchIndices(0, images, unique_texts))
        return np.logical_or(positive, ignore)[:, columns]

    def _get_captions(self, image: int) -> np.ndarray:
        """Return the text indices of the captions of the image with the index `image`."""
        return self.texts[self.text_offsets[image] : self.text_offsets[image + 1]]

    def _get_epoch_order(self, epoch: int) -> np.ndarray:
        """Return the permutation of the images for `epoch`, computing it if it is not cached."""
        order = self._order_cache.get(epoch)
        if order is None:
            generator = np.random.default_rng([self.settings.seed, _ORDER_STREAM, epoch])
            order = self.sampler.sample_order(self.labels, generator)
            self._order_cache = {epoch: order}
        return order
