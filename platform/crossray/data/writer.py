"""Writes a dataset's item table, reports and summary from its validated rows."""

import math
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossray.data.dataset import ITEMS_FILE_NAME, SUMMARY_SERIALIZER, Dataset, DatasetSummary, compute_fingerprint
from crossray.data.item_merging import SOURCE_ORDER, merge_rows_into_items
from crossray.data.report import MAX_SAMPLE_ITEMS, count_reject_reasons, write_contact_sheet, write_rejects
from crossray.data.row_validation import reject_mismatched_region_dims
from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.data.splits import SPLITS
from crossray.errors import UserError
from crossray.storage import StoragePath, write_directory


def write_dataset(directory: StoragePath, rows: pa.Table, source: str, source_file_count: int) -> None:
    """Merge `rows` into items, and write the dataset to `directory`. Raise `UserError` if every row was rejected.

    Args:
        directory: The dataset's directory, which already holds the packs that `validate_rows` wrote.
        rows: The concatenated results of `validate_rows`, in any order.
        source: The path or pattern that the user gave, for the summary and for messages.
        source_file_count: The number of files read, not counting the image files that `rows` refer to.
    """
    rows = reject_mismatched_region_dims(rows)
    kept_rows = rows.filter(rows["reject_reason"].is_null())
    rejected_rows = rows.filter(rows["reject_reason"].is_valid()).sort_by(SOURCE_ORDER)
    reject_reasons = count_reject_reasons(rejected_rows)
    if not kept_rows:
        top_reasons = "; ".join(f"{count:,}: {reason}" for reason, count in list(reject_reasons.items())[:3])
        raise UserError(f"{source} has no usable row ({top_reasons or 'it has no rows'}).")
    items, cross_split_image_count = merge_rows_into_items(kept_rows)
    image_count = len(items) - items[IMAGE_HASH_COLUMN].null_count
    captions = pc.list_flatten(items["captions"])
    summary = DatasetSummary(
        fingerprint=compute_fingerprint(items),
        full_fingerprint=compute_fingerprint(items, include_attributes=True),
        source=source,
        file_count=source_file_count + pc.count_distinct(rows["path"]).as_py(),
        row_count=len(rows),
        kept_count=len(kept_rows),
        rejected_count=len(rejected_rows),
        reject_reasons=reject_reasons,
        item_count=len(items),
        image_count=image_count,
        has_regions=rows["region_dim"].null_count < len(rows),
        caption_count=len(captions),
        split_counts={split: pc.sum(pc.equal(items["split"], split)).as_py() for split in SPLITS},
        duplicate_image_count=image_count - pc.count_distinct(items[IMAGE_HASH_COLUMN]).as_py(),
        duplicate_caption_count=len(captions) - pc.count_distinct(pc.utf8_lower(captions)).as_py(),
        conflicting_id_count=pc.sum(pc.invert(pc.is_in(items["id"], kept_rows["id"].combine_chunks()))).as_py(),
        cross_split_image_count=cross_split_image_count,
    )
    dataset = Dataset(directory, summary, items)
    with write_directory(directory) as local_directory:
        pq.write_table(items, local_directory / ITEMS_FILE_NAME)
        write_rejects(local_directory / dataset.rejects_file.name, rejected_rows)
        _write_sampled_contact_sheet(local_directory / dataset.contact_sheet.name, dataset, rejected_rows)
    dataset.write_summary()


def _write_sampled_contact_sheet(path: Path, dataset: Dataset, rejected_rows: pa.Table) -> None:
    """Write an HTML report to `path` with the counts of `dataset`, evenly spaced items and `rejected_rows`."""
    stride = math.ceil(len(dataset) / MAX_SAMPLE_ITEMS)
    sample = replace(dataset, items=dataset.items.take(list(range(0, len(dataset), stride))))
    unique_images = [] if dataset.summary.has_regions else sample.images.blobs.read()
    images = [unique_images[index] if unique_images and index >= 0 else None for index in sample.images.image_indices]
    statistics = {
        name: value
        for name, value in SUMMARY_SERIALIZER.serialize(dataset.summary).items()
        if name not in ("fingerprint", "full_fingerprint", "regions")
    }
    write_contact_sheet(path, statistics, sample.items, images, rejected_rows)
