"""A snapshot's images: thumbnails for the service, and source paths for the command line."""

from crossray.data.dataset import Dataset
from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.errors import ItemNotFoundError
from crossray.index.files import IMAGE_ADDRESS_COLUMNS, IMAGE_DIRECTORY
from crossray.index.snapshot import Snapshot
from crossray.index.tombstones import TOMBSTONE_COLUMNS, TombstoneFilter
from crossray.preprocessing.image import create_thumbnail
from crossray.storage import StoragePath, link_or_copy, map_concurrently
from crossray.storage.packs import BlobColumn


def link_image_packs(snapshot_directory: StoragePath, dataset: Dataset) -> None:
    """Link or copy the packs (files of concatenated images) of `dataset` into the index at `snapshot_directory`.

    The index can then be served without the dataset. On a disk the packs are hard links, which take no additional
    space.
    """
    image_directory = snapshot_directory / IMAGE_DIRECTORY
    image_directory.mkdir()
    # Use the packs of all items rather than of the distinct images, since each duplicate image has its own address.
    pack_names = dataset.items["pack"].drop_null().unique().to_pylist()
    map_concurrently(lambda name: link_or_copy(dataset.directory / name, image_directory / name), pack_names)


class ImageStore:
    """Looks up the images of the items in `snapshot`, except those that `tombstones_file` lists as removed."""

    def __init__(self, snapshot: Snapshot, tombstones_file: StoragePath) -> None:
        """Read the ids and image locations of the items in the index build `snapshot`."""
        self._directory = snapshot.directory / IMAGE_DIRECTORY
        # False for a model that reads precomputed region features instead of pixels.
        self.has_images = any(name.startswith(f"{IMAGE_DIRECTORY}/") for name in snapshot.manifest.file_sizes)
        self._items = snapshot.read_items([*TOMBSTONE_COLUMNS, *IMAGE_ADDRESS_COLUMNS])
        self._tombstone_filter = TombstoneFilter(self._items, tombstones_file)

    def read_thumbnail(self, item_id: str, max_size: int) -> bytes:
        """Return the item's image as a JPEG of at most `max_size` pixels in width and height.

        Raises `ItemNotFoundError` if the item is unknown or removed, or has no image.
        """
        row = self._tombstone_filter.find_row(item_id)
        if row is None or not self.has_images or not self._items[IMAGE_HASH_COLUMN][row].is_valid:
            raise ItemNotFoundError(f"The index has no image for {item_id!r}.")
        [image] = BlobColumn.from_table(self._directory, self._items.slice(row, 1)).read()
        return create_thumbnail(image, max_size)

    def get_source_path(self, item_id: str) -> str | None:
        """Return the path of the file that the image of `item_id` was read from.

        Return None if the item is unknown or removed, or if its image was inside a Parquet or tar file.
        """
        row = self._tombstone_filter.find_row(item_id)
        path: str | None = None if row is None else self._items["path"][row].as_py()
        return path
