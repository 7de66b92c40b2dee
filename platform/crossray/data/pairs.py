"""Integer arrays that say which images and captions of a dataset belong together."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PairIndex:
    """The image-caption pairs of N items that each have an image and at least one caption, with C captions in total."""

    image_indices: np.ndarray  # [N] the index of each item's image among the unique images
    group_ids: np.ndarray  # [N] each item's group, or -1
    label_ids: np.ndarray  # [N] each item's label, or -1
    text_indices: np.ndarray  # [C] the index of each caption's text among the unique texts
    item_indices: np.ndarray  # [C] the index of each caption's item, ascending

    def compute_image_groups_and_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the group id and the label id of each unique image, taken from the first item that has the image.

        An image without a group gets a new group id that no other image has.
        """
        unique_image_indices, first_item_indices = np.unique(self.image_indices, return_index=True)
        group_ids = self.group_ids[first_item_indices]
        singleton_group_ids = group_ids.max() + 1 + unique_image_indices
        return np.where(group_ids >= 0, group_ids, singleton_group_ids), self.label_ids[first_item_indices]
