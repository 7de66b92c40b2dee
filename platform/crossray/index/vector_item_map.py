"""Maps between a shard's vectors and its items.

An *entry* is one image, or one caption, of one item. Each hit is an entry. Identical images or captions are stored
once, so several entries can share a vector.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class VectorItemMap:
    """The E entries of one modality in a shard, ordered by item, which refer to V vectors."""

    item_rows: np.ndarray  # [E] the item of each entry, ascending
    vector_rows: np.ndarray  # [E] the vector of each entry
    entries_by_vector: np.ndarray  # [E] all entries, sorted by vector
    vector_offsets: np.ndarray  # [V + 1] where each vector's entries start in `entries_by_vector`

    @classmethod
    def from_rows(cls, vector_rows: np.ndarray, item_rows: np.ndarray, vector_count: int) -> VectorItemMap:
        """Build the map from the vector row and the item row of each entry. `item_rows` must be ascending.

        An entry is one image, or one caption, of one item.
        """
        entries_by_vector = np.argsort(vector_rows, kind="stable")
        vector_offsets = np.searchsorted(vector_rows[entries_by_vector], np.arange(vector_count + 1))
        return cls(*(array.astype(np.int32) for array in (item_rows, vector_rows, entries_by_vector, vector_offsets)))

    def find_vector_entries(
        self, vector_rows: np.ndarray, item_mask: np.ndarray | None, max_per_vector: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries that use `vector_rows`, and for each entry the position of its vector in `vector_rows`.

        Entries of items that `item_mask` excludes are omitted, and each vector gives at most `max_per_vector` entries.
        Every vector in `vector_rows` must have at least one entry that `item_mask` allows. An entry is one image, or
        one caption, of one item.
        """
        starts, stops = self.vector_offsets[vector_rows], self.vector_offsets[vector_rows + 1]
        if (stops - starts == 1).all():
            return self.entries_by_vector[starts], np.arange(len(vector_rows))
        entry_lists = [self.entries_by_vector[start:stop] for start, stop in zip(starts, stops, strict=True)]
        if item_mask is not None:
            entry_lists = [entries[item_mask[self.item_rows[entries]]] for entries in entry_lists]
        entry_lists = [entries[:max_per_vector] for entries in entry_lists]
        entry_counts = [len(entries) for entries in entry_lists]
        return np.concatenate(entry_lists), np.repeat(np.arange(len(vector_rows)), entry_counts)

    def find_item_entries(self, item_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries of `item_rows`, and for each entry the position of its item in `item_rows`.

        An entry is one image, or one caption, of one item.
        """
        item_rows = item_rows.astype(np.int32)  # with another dtype, `searchsorted` would copy `self.item_rows`
        stops = np.searchsorted(self.item_rows, item_rows, "right")
        entry_counts = stops - np.searchsorted(self.item_rows, item_rows, "left")
        item_positions = np.repeat(np.arange(len(item_rows)), entry_counts)
        # An item's entries are consecutive, so each is its index in the result plus a constant offset for the item.
        item_offsets = stops - entry_counts.cumsum()
        return np.arange(len(item_positions)) + item_offsets[item_positions], item_positions

    def get_caption_indices(self, entries: np.ndarray) -> np.ndarray:
        """Return the index within its item of each of `entries` (captions or images). An image gives 0."""
        return entries - np.searchsorted(self.item_rows, self.item_rows[entries])

    def compute_vector_mask(self, item_mask: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the vectors that at least one item in `item_mask` uses."""
        vector_mask = np.zeros(len(self.vector_offsets) - 1, bool)
        vector_mask[self.vector_rows[item_mask[self.item_rows]]] = True
        return vector_mask
