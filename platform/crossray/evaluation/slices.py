"""Slices: the subsets of a test set that the gate evaluates separately, by label, attribute and caption script."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

    from crossray.data.dataset import Dataset

_MAX_SLICES_PER_COLUMN = 100  # only the most frequent values get a slice
_MAX_UNBINNED_NUMBERS = 20  # a numeric column with more distinct values is binned into quartiles
_KANA_SCRIPTS = {"HIRAGANA", "KATAKANA"}


@dataclass(frozen=True)
class Slice:
    """The queries of a test set that have one `value` in one `column`: "label", "script" or an attribute's name."""

    column: str
    value: str
    image_mask: np.ndarray  # [P] which of the unique images are in the slice
    caption_mask: np.ndarray  # [C] which of the captions are in the slice


def build_slices(dataset: Dataset, attribute_names: list[str]) -> Iterator[Slice]:
    """Yield the query subset (slice) of `dataset` for each label, value of `attribute_names` and writing system.

    `dataset` must come from `Dataset.select_paired_items`. A column with a single value yields no slice, because that
    slice would be the entire test set.
    """
    from crossray.data.attributes import build_attribute_columns  # imports pyarrow, which this package must not need

    captions = dataset.captions
    _, first_item_indices = np.unique(dataset.images.image_indices, return_index=True)
    columns = {
        "label": dataset.items["label"].combine_chunks(),
        **build_attribute_columns(dataset.items, attribute_names),
    }
    for name, column in columns.items():
        for value, item_mask in _iterate_value_masks(_bin_into_quartiles(column) or column.to_pylist()):
            yield Slice(name, value, item_mask[first_item_indices], item_mask[captions.item_indices])
    scripts = np.array([detect_script(text.decode()) for text in captions.texts.read()], object)
    for script, caption_mask in _iterate_value_masks(scripts[captions.text_indices].tolist()):
        # An image has no script, so these slices have only caption queries.
        yield Slice("script", script, np.zeros(len(first_item_indices), bool), caption_mask)


def detect_script(text: str) -> str | None:
    """Return the writing system of `text`, such as "Latin", "Cyrillic" or "Chinese", or None if it has no letters.

    Any kana makes it "Japanese". Otherwise the most frequent non-Latin script wins, because brand names and units are
    written in Latin letters in any language.
    """
    letter_counts = Counter(_get_letter_script(character) for character in text if character.isalpha())
    if not letter_counts:
        return None
    if letter_counts.keys() & _KANA_SCRIPTS:
        return "Japanese"
    script = next((name for name, _ in letter_counts.most_common() if name != "LATIN"), "LATIN")
    return "Chinese" if script == "CJK" else script.title()


@cache
def _get_letter_script(letter: str) -> str:
    """Return the first word of the Unicode name of `letter`, such as "LATIN" or "CJK"."""
    return unicodedata.name(unicodedata.normalize("NFKC", letter)[0], "UNKNOWN").split()[0]


def _iterate_value_masks(values: list[object]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the most frequent non-null `values`, each with a mask of its occurrences. Yield none if all are equal."""
    value_counts = Counter(values)
    if len(value_counts) < 2:
        return
    value_array = np.array(values, object)
    for value, _ in value_counts.most_common(_MAX_SLICES_PER_COLUMN):
        if value is not None:
            yield str(value), value_array == value


def _bin_into_quartiles(column: pa.Array) -> list[object] | None:
    """Return each row's quartile range, such as "10 to 25", or None unless `column` has many distinct numbers."""
    from crossray.data.attributes import get_attribute_type

    if get_attribute_type(column) != "number" or len(column.unique()) <= _MAX_UNBINNED_NUMBERS:
        return None
    numbers = column.to_numpy(zero_copy_only=False).astype(float)
    edges = np.nanquantile(numbers, [0, 0.25, 0.5, 0.75, 1])
    quartile_indices = np.searchsorted(edges[1:-1], numbers)
    return [
        None if np.isnan(number) else f"{edges[quartile]:g} to {edges[quartile + 1]:g}"
        for number, quartile in zip(numbers, quartile_indices, strict=True)
    ]
