"""The stored names of a snapshot's files and columns, and access to Lance, which holds its keywords and tokens."""

import warnings
from typing import Any

from crossray.modality import Modality

MANIFEST_FILE = "snapshot.json"
MATCH_CALIBRATOR_FILE = "matcher.npz"
IMAGE_DIRECTORY = "pictures"

# The files in each shard's directory.
ITEMS_FILE = "items.arrow"
KEYWORD_INDEX_FILE = "words.lance"
VECTOR_SUFFIX = ".f32"
FAISS_SUFFIX = ".faiss"

# The columns of `ITEMS_FILE` that locate an item's image and vectors.
IMAGE_ADDRESS_COLUMNS = ["pack", "offset", "size", "path"]
IMAGE_ROW_COLUMN = "picture_row"  # the row in the image vector file, or -1 for an item without an image
TEXT_ROWS_COLUMN = "text_rows"  # the row of each caption in the text vector file

TOKENS_COLUMN = "tokens"  # the only column of a token table


def get_attribute_column_name(attribute_index: int) -> str:
    """Return the item table's column name for an attribute. A number avoids collisions with other column names."""
    return f"attribute_{attribute_index}"


def get_vector_file_name(modality: Modality) -> str:
    """Return the name of the file that holds a shard's float32 vectors of `modality`."""
    return f"{modality}{VECTOR_SUFFIX}"


def get_token_file_name(modality: Modality) -> str:
    """Return the name of the Lance table that holds a shard's token features of `modality`, for reranking."""
    return f"{modality}-tokens.lance"


def import_lance() -> Any:
    """Import and return the `lance` module, which takes half a second and so is not imported at module level."""
    # Lance warns at every fork, even one that only starts another program.
    warnings.filterwarnings("ignore", "lance is not fork-safe")
    import lance.query

    return lance
