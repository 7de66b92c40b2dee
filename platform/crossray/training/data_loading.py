"""Reads the rows of a batch and turns them into tensors on the training device.

The data loading processes import this module, so it imports torch only inside the functions that need it.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from crossray.data.pairs import PairIndex
from crossray.modality import Modality
from crossray.model.inputs import InputSource
from crossray.training.batch_sampler import BatchIndices, select_local_rows

if TYPE_CHECKING:
    from crossray.model.towers.batch import TowerInputs
    from crossray.training.trainer import LocalBatch, Trainer

# One rank's batch before collation: the step index, the image rows and the text rows.
RawBatch = tuple[int, Sequence[bytes], Sequence[bytes]]


@dataclass(frozen=True)
class SplitLoader:
    """Reads the distinct images and texts of one dataset split, or their cached hidden states."""

    pairs: PairIndex
    images: InputSource
    texts: InputSource

    @property
    def sources(self) -> tuple[InputSource, InputSource]:
        """The two input sources, in the order of `MODALITIES`."""
        return self.images, self.texts

    def read_batch(self, indices: BatchIndices, rank: int, world_size: int) -> RawBatch:
        """Read the part of the global batch `indices` that belongs to `rank`."""
        image_rows = self.images.read_rows(select_local_rows(indices.images, rank, world_size))
        text_rows = self.texts.read_rows(select_local_rows(indices.texts, rank, world_size))
        return indices.step, image_rows, text_rows


def collate_rows(trainer: Trainer, modality: Modality, source: InputSource, rows: Sequence[bytes]) -> TowerInputs:
    """Collate `rows`, which were read from `source`, into inputs for the `modality` tower on the trainer's device."""
    from crossray.model.device import TORCH_DTYPES

    cache_dtype = TORCH_DTYPES[trainer.precision] if source.is_cached else None
    return trainer.model.get_tower(modality).collate_rows(rows, cache_dtype).to(trainer.device)


def prefetch_batches(
    trainer: Trainer, loader: SplitLoader, raw_batches: Iterable[RawBatch]
) -> Generator[LocalBatch, None, None]:
    """Yield each of `raw_batches`, which `loader` read, collated and on the trainer's device.

    A background thread prepares the next batch while the caller trains on the current one.
    """
    from crossray.training.trainer import LocalBatch

    remaining_batches = iter(raw_batches)

    def load_next_batch() -> LocalBatch | None:
        """Return the next batch, collated and on the trainer's device, or None after the last one."""
        raw_batch = next(remaining_batches, None)
        if raw_batch is None:
            return None
        step, image_rows, text_rows = raw_batch
        return LocalBatch(
            trainer.batch_sampler.sample_batch(step),
            collate_rows(trainer, "image", loader.images, image_rows),
            collate_rows(trainer, "text", loader.texts, text_rows),
        )

    with ThreadPoolExecutor(1) as executor:
        next_batch = executor.submit(load_next_batch)
        while batch := next_batch.result():
            next_batch = executor.submit(load_next_batch)
            yield batch
