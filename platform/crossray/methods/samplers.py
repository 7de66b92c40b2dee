"""Samplers, which decide the order in which an epoch visits the images.

The data loading processes use these too, so this module must not import torch.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RandomSampler:
    """Shuffles the entire training split. A shuffle buffer would not do, since input is often sorted by class."""

    def sample_order(self, labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Return a permutation of the image indices. `labels` holds the class index of each image."""
        return generator.permutation(len(labels))


@dataclass(frozen=True)
class ClassGroupedSampler(RandomSampler):
    """Shuffles groups of `group_size` images of one class, so that a batch has several of each of its classes."""

    group_size: int

    def sample_order(self, labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Return a permutation of the image indices in which the images of each group are consecutive."""
        shuffled = super().sample_order(labels, generator)
        sorted_by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
        sorted_labels = labels[sorted_by_class]
        index_in_class = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
        group_indices = np.cumsum(index_in_class % self.group_size == 0) - 1
        group_positions = generator.permutation(group_indices[-1] + 1)
        return sorted_by_class[np.argsort(group_positions[group_indices], kind="stable")]
