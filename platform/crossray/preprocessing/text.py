"""The text normalizer for both captions and queries."""

import unicodedata

TEXT_PREPROCESSING_VERSION = 1  # increment when `normalize_text` gives a different result for any input


def normalize_text(text: str) -> str:
    """Return `text` in lowercase and Unicode NFC, with each run of whitespace collapsed to one space and trimmed.

    Texts that differ only in letter case, spacing or Unicode composition therefore get the same vector.
    """
    return " ".join(unicodedata.normalize("NFC", text.lower()).split())
