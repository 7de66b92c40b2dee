"""A prepared dataset: a directory with a parquet table of items, packs of their images, and a summary."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossray.data.pairs import PairIndex
from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.data.splits import SPLITS, parse_split_name
from crossray.errors import UserError
from crossray.model.inputs import InputSource, TextColumn
from crossray.model.spec import TowerSpec
from crossray.preprocessing.text import normalize_text
from crossray.serialization import RecordSerializer
from crossray.storage import StoragePath, download_to_cache, hash_bytes, hash_json, read_manifest, write_manifest
from crossray.storage.packs import BlobColumn

FORMAT_VERSION = 1
ITEMS_FILE_NAME = "items.parquet"
_SUMMARY_FILE_NAME = "dataset.json"
_TRAINING_COLUMNS = ["id", IMAGE_HASH_COLUMN, "captions", "label", "group", "split"]
_FINGERPRINT_BATCH_ROWS = 4096  # part of the fingerprint's definition, so it cannot change


@dataclass(frozen=True)
class DatasetSummary:
    """The fingerprints of a dataset, and the counts of what was read, kept and rejected while preparing it."""

    fingerprint: str  # covers what training reads
    full_fingerprint: str  # also covers the attributes and image paths
    source: str  # the path or pattern that the user gave
    file_count: int
    row_count: int  # kept_count + rejected_count
    kept_count: int
    rejected_count: int
    reject_reasons: dict[str, int]  # the row count for each reason, most frequent first
    item_count: int  # less than kept_count if rows were merged
    image_count: int  # items that have an image
    has_regions: bool  # whether the "images" are precomputed region features
    caption_count: int
    split_counts: dict[str, int]  # the item count of each split
    duplicate_image_count: int  # items with the same image as an earlier item
    duplicate_caption_count: int
    conflicting_id_count: int  # items that were renamed because their id appeared with several images
    cross_split_image_count: int  # images that appear in more than one split


SUMMARY_SERIALIZER = RecordSerializer(
    DatasetSummary,
    fingerprint="fingerprint",
    full_fingerprint="full_fingerprint",
    source="source",
    files="file_count",
    rows="row_count",
    kept="kept_count",
    rejected="rejected_count",
    reasons="reject_reasons",
    items="item_count",
    pictures="image_count",
    regions="has_regions",
    captions="caption_count",
    splits="split_counts",
    duplicate_pictures="duplicate_image_count",
    duplicate_captions="duplicate_caption_count",
    conflicting_ids="conflicting_id_count",
    pictures_in_two_splits="cross_split_image_count",
)


@dataclass(frozen=True)
class UniqueImages:
    """The K unique images of a dataset's N items."""

    keys: pa.Array  # [K] the hash of each image
    blobs: BlobColumn  # [K] the stored bytes of each image
    image_indices: np.ndarray  # [N] each item's index into `keys`, or -1 if it has no image


@dataclass(frozen=True)
class UniqueCaptions:
    """The K unique normalized texts of a dataset's C captions."""

    keys: pa.Array  # [K] the hash of each text
    texts: TextColumn  # [K]
    text_indices: np.ndarray  # [C] each caption's index into `keys`
    item_indices: np.ndarray  # [C] the index of each caption's item, ascending


@dataclass(frozen=True)
class Dataset:
    """A prepared dataset, or a selection of its items.

    `items` has the columns `crossray.data.schema.ITEM_COLUMNS`. A selection keeps the `summary` of the entire dataset.
    """

    directory: StoragePath
    summary: DatasetSummary
    items: pa.Table

    @classmethod
    def open(cls, directory: StoragePath) -> Dataset:
        """Read the summary and the item table in `directory`. The images stay in storage until they are needed."""
        summary = SUMMARY_SERIALIZER.deserialize(read_manifest(directory / _SUMMARY_FILE_NAME, FORMAT_VERSION))
        return cls(directory, summary, pq.ParquetFile(download_to_cache(directory / ITEMS_FILE_NAME)).read())

    def __len__(self) -> int:
        return int(self.items.num_rows)

    @property
    def rejects_file(self) -> StoragePath:
        """The CSV file that lists the rejected rows."""
        return self.directory / "rejects.csv"

    @property
    def contact_sheet(self) -> StoragePath:
        """The HTML file that shows the summary, sample items and the first rejected rows."""
        return self.directory / "report.html"

    def write_summary(self) -> None:
        """Write `summary` to `dataset.json` in `directory`, atomically."""
        write_manifest(self.directory / _SUMMARY_FILE_NAME, FORMAT_VERSION, SUMMARY_SERIALIZER.serialize(self.summary))

    def filter_items(self, keep_mask: pa.Array | np.ndarray) -> Dataset:
        """Return the items for which `keep_mask` is true, with the summary unchanged."""
        return replace(self, items=self.items.filter(keep_mask))

    def drop_items(self, drop_mask: np.ndarray) -> Dataset:
        """Return the dataset without the items for which `drop_mask` is true.

        The summary's content hash (`fingerprint`) and item count are updated, so training on the result is a new run.
        """
        items = self.items.filter(~drop_mask)
        summary = replace(self.summary, fingerprint=compute_fingerprint(items), item_count=len(items))
        return Dataset(self.directory, summary, items)

    def select_split(self, name: str) -> Dataset:
        """Return the items of the split `name`, or every item for "all"."""
        if name == "all":
            return self
        split = parse_split_name(name)
        if split is None:
            raise UserError(f"There is no split {name!r}. Choose {', '.join(SPLITS)} or all.")
        return self.filter_items(pc.equal(self.items["split"], split))

    def select_paired_items(self) -> Dataset:
        """Return the items that have both an image and at least one caption."""
        has_caption = pc.greater(pc.list_value_length(self.items["captions"]), 0)
        return self.filter_items(pc.and_(self.items[IMAGE_HASH_COLUMN].is_valid(), has_caption))

    def select_training_items(self) -> Dataset:
        """Return the train split's captioned images, except those whose image or group is also in another split."""
        held_out_items = self.items.filter(pc.not_equal(self.items["split"], "train"))
        candidates = self.select_split("train").select_paired_items()
        leak_masks = [
            pc.is_in(candidates.items[column], held_out_items[column].drop_null().combine_chunks())
            for column in (IMAGE_HASH_COLUMN, "group")
        ]
        return candidates.filter_items(pc.invert(pc.or_(*leak_masks)))

    def sample_items(self, max_count: int) -> Dataset:
        """Return the `max_count` items with the lowest image hashes, in their original order.

        The sample is the same in every run, and does not depend on how the source files were sorted, such as by class.
        """
        sampled_indices = pc.sort_indices(self.items[IMAGE_HASH_COLUMN])[:max_count]
        return replace(self, items=self.items.take(np.sort(sampled_indices)))

    def encode_column(self, column: str) -> np.ndarray:
        """Return an integer code for each item's value in `column`: equal codes for equal values, and -1 for null."""
        codes: np.ndarray = self.items[column].combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy()
        return codes

    def build_pair_index(self) -> PairIndex:
        """Return the index arrays that link images to captions. Every item must have an image and a caption."""
        return PairIndex(
            self.images.image_indices,
            self.encode_column("group"),
            self.encode_column("label"),
            self.captions.text_indices,
            self.captions.item_indices,
        )

    def get_tower_inputs(self, tower: TowerSpec) -> tuple[pa.Array, InputSource]:
        """Return the hashes and the source of the inputs that `tower` encodes: the unique texts or the unique images.

        Raise `UserError` if `tower` reads region features and the dataset holds images, or the reverse.
        """
        if tower.tokenizer_digest:
            return self.captions.keys, InputSource(self.captions.texts)
        if self.summary.image_count and self.summary.has_regions != tower.reads_regions:
            model_input = "region features" if tower.reads_regions else "images"
            dataset_content = "region features" if self.summary.has_regions else "images"
            raise UserError(
                f"The model reads {model_input}, but the dataset holds {dataset_content}. "
                "Check the settings towers.picture and data.regions_column."
            )
        return self.images.keys, InputSource(self.images.blobs, None if tower.reads_regions else tower)

    @cached_property
    def images(self) -> UniqueImages:
        """The unique images of `items`, in order of first occurrence."""
        image_indices = self.encode_column(IMAGE_HASH_COLUMN)
        unique_indices, first_item_indices = np.unique(image_indices, return_index=True)
        addresses = self.items.select([IMAGE_HASH_COLUMN, "pack", "offset", "size"])
        addresses = addresses.take(first_item_indices[unique_indices >= 0])
        blobs = BlobColumn.from_table(self.directory, addresses)
        return UniqueImages(addresses[IMAGE_HASH_COLUMN].combine_chunks(), blobs, image_indices)

    @cached_property
    def captions(self) -> UniqueCaptions:
        """The unique captions of `items` after `normalize_text`, in order of first occurrence."""
        caption_lists = self.items["captions"].combine_chunks()
        raw_captions = caption_lists.flatten().dictionary_encode()  # so that a repeated caption is normalized once
        index_by_text: dict[str, int] = {}
        text_index_by_raw_caption = [
            index_by_text.setdefault(normalize_text(caption), len(index_by_text))
            for caption in raw_captions.dictionary.to_pylist()
        ]
        return UniqueCaptions(
            keys=pa.array([hash_bytes(text.encode()) for text in index_by_text], pa.string()),
            texts=TextColumn(pa.array(list(index_by_text), pa.large_binary())),
            text_indices=np.array(text_index_by_raw_caption, np.int64)[raw_captions.indices.to_numpy()],
            item_indices=caption_lists.value_parent_indices().to_numpy(),
        )


def compute_fingerprint(items: pa.Table, include_attributes: bool = False) -> str:
    """Return a hash of the columns of `items` that training reads.

    With `include_attributes`, the hash also covers the attributes and image paths, which only an index uses.
    """
    columns = [*_TRAINING_COLUMNS, "attributes", "path"] if include_attributes else _TRAINING_COLUMNS
    batches = items.select(columns).combine_chunks().to_batches(_FINGERPRINT_BATCH_ROWS)
    return hash_json([hash_json(batch.to_pydict()) for batch in batches])
