"""A dataset's embeddings as references into the feature cache, which are read one batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossray.data.dataset import Dataset
from crossray.inference.encoder_output import EncoderOutput
from crossray.model.spec import TowerSpec
from crossray.storage import StoragePath, write_directory
from crossray.storage.packs import BlobColumn

_ROWS_PER_BATCH = 4096
_BATCHES_PER_FILE = 16


@dataclass(frozen=True)
class StoredEmbeddings:
    """The output of `tower` for a sequence of inputs. `blobs` locates the rows of `EncoderOutput.serialize_rows`."""

    blobs: BlobColumn
    tower: TowerSpec

    def read_output(self, rows: np.ndarray | None = None) -> EncoderOutput:
        """Read the embeddings and any token features at the indices `rows`, or of all inputs if `rows` is None."""
        blobs = self.blobs if rows is None else self.blobs.select(rows)
        return EncoderOutput.from_rows(blobs.read(), self.tower)

    def read_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Read the [len(rows), D] embeddings at the indices `rows`, skipping the much larger token features."""
        blobs = self.blobs.select(rows)
        vector_blobs = replace(blobs, sizes=np.minimum(blobs.sizes, 4 * self.tower.embedding_dim))
        return EncoderOutput.from_rows(vector_blobs.read(), replace(self.tower, token_head=None)).vectors

    def select_rows(self, rows: np.ndarray) -> StoredEmbeddings:
        """Return the embeddings at the indices `rows`, without reading them."""
        return StoredEmbeddings(self.blobs.select(rows), self.tower)

    def iter_row_batches(self) -> Iterator[np.ndarray]:
        """Yield all row indices in order, in batches that are small enough to read into memory."""
        for start in range(0, len(self.blobs), _ROWS_PER_BATCH):
            yield np.arange(start, min(start + _ROWS_PER_BATCH, len(self.blobs)))


@dataclass(frozen=True)
class DatasetEmbeddings:
    """The embeddings of a dataset's unique images and texts, in the order of `dataset.images` and `.captions`."""

    dataset: Dataset
    images: StoredEmbeddings
    texts: StoredEmbeddings

    def select_items(self, item_indices: np.ndarray) -> DatasetEmbeddings:
        """Return the embeddings of the items at `item_indices`, which must be ascending and distinct."""
        if len(item_indices) == len(self.dataset):
            return self
        subset = replace(self.dataset, items=self.dataset.items.take(item_indices))
        image_rows = pc.index_in(subset.images.keys, self.dataset.images.keys).to_numpy()
        text_rows = pc.index_in(subset.captions.keys, self.dataset.captions.keys).to_numpy()
        return DatasetEmbeddings(subset, self.images.select_rows(image_rows), self.texts.select_rows(text_rows))

    def write_parquet(self, output_directory: StoragePath) -> None:
        """Write parquet files into `output_directory`, with one row for each item.

        The columns are `id`, `image_vector` (null if the item has no image) and `text_vectors` (one for each caption).
        """
        item_count = len(self.dataset)
        schema = self._build_table(0, 0).schema
        for file_index, batch_starts in enumerate(batched(range(0, item_count, _ROWS_PER_BATCH), _BATCHES_PER_FILE)):
            with write_directory(output_directory) as local_directory:
                file = local_directory / f"part-{file_index:05}.parquet"
                with pq.ParquetWriter(file, schema, use_dictionary=False, compression="none") as writer:
                    for start in batch_starts:
                        writer.write_table(self._build_table(start, min(start + _ROWS_PER_BATCH, item_count)))

    def _build_table(self, start: int, stop: int) -> pa.Table:
        """Return the `id`, `image_vector` and `text_vectors` of the items from index `start` up to `stop`."""
        image_indices = self.dataset.images.image_indices[start:stop]
        has_image = image_indices >= 0
        image_vectors = _convert_to_list_array(self.images.read_vectors(image_indices[has_image]))
        image_vector_indices = pa.array(has_image.cumsum() - 1, mask=~has_image)

        captions = self.dataset.captions
        caption_offsets = np.searchsorted(captions.item_indices, np.arange(start, stop + 1))
        text_indices = captions.text_indices[caption_offsets[0] : caption_offsets[-1]]
        text_vectors = _convert_to_list_array(self.texts.read_vectors(text_indices))
        list_offsets = pa.array(caption_offsets - caption_offsets[0], pa.int32())
        return pa.table(
            {
                "id": self.dataset.items["id"][start:stop],
                "image_vector": image_vectors.take(image_vector_indices),
                "text_vectors": pa.ListArray.from_arrays(list_offsets, text_vectors),
            }
        )


def _convert_to_list_array(vectors: np.ndarray) -> pa.ListArray:
    """Return the [N, D] array `vectors` as an Arrow array of N lists."""
    offsets = np.arange(len(vectors) + 1, dtype=np.int32) * vectors.shape[1]
    return pa.ListArray.from_arrays(offsets, vectors.ravel())
