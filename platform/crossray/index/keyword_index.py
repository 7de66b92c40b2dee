"""BM25 search over each item's id, label, captions and text attributes, using Lance's full-text index."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossray.index.files import KEYWORD_INDEX_FILE, import_lance

_ITEM_ROW_COLUMN = "item"
_TEXT_COLUMN = "words"


def write_keyword_index(shard_directory: Path, items: pa.Table, attributes: list[pa.Array]) -> None:
    """Index the text fields of `items` and the text columns among `attributes`, as one document per item."""
    space = pa.scalar(" ", pa.large_string())
    text_columns = [items["id"], items["label"], *(column for column in attributes if pa.types.is_string(column.type))]
    documents = pc.binary_join_element_wise(
        pc.binary_join(items["captions"], space),
        *(column.cast(space.type).fill_null("") for column in text_columns),
        space,
    )
    table = pa.table({_ITEM_ROW_COLUMN: np.arange(len(items)), _TEXT_COLUMN: documents})
    # ICU segments scripts without spaces, such as Chinese and Thai. Product codes and names must match literally, so
    # stemming and stop words are disabled.
    import_lance().write_dataset(table, str(shard_directory / KEYWORD_INDEX_FILE)).create_scalar_index(
        _TEXT_COLUMN, "INVERTED", base_tokenizer="icu/split", stem=False, remove_stop_words=False, max_token_length=200
    )


class KeywordIndex:
    """The keyword index of one shard. It is opened at the first search."""

    def __init__(self, shard_directory: Path) -> None:
        self._path = shard_directory / KEYWORD_INDEX_FILE

    @cached_property
    def _table(self) -> Any:
        """The Lance dataset that holds the full-text index, opened at first use."""
        return import_lance().dataset(str(self._path))

    def search(self, keywords: str, max_count: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the item rows and BM25 scores of the best `max_count` matches (all if None), best first.

        `keywords` is plain text: quotes and operators in it have no special meaning.
        """
        query = import_lance().query.MatchQuery(keywords, _TEXT_COLUMN)
        matches = self._table.to_table(columns=[_ITEM_ROW_COLUMN, "_score"], full_text_query=query, limit=max_count)
        return matches[_ITEM_ROW_COLUMN].to_numpy(), matches["_score"].to_numpy()
