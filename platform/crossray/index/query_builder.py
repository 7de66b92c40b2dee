"""Builds a `Query` from user input, for the command line, the Python API and the HTTP API alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from crossray.data.attributes import AttributeType
from crossray.errors import UserError
from crossray.index.filters import parse_filter
from crossray.index.query import DEFAULT_KEYWORD_WEIGHT, Query, QueryTerm, SearchOptions
from crossray.modality import MODALITIES, Modality

MAX_KEYWORD_CHARACTERS = 500


def build_terms(
    *,
    text: str | None = None,
    image: Any = None,
    item: str | None = None,
    vector: Sequence[float] | None = None,
    weight: float = 1.0,
) -> list[QueryTerm]:
    """Return one term of `weight` for each input that is not None.

    `text` is stripped, and omitted if it is blank. `image` may have any form that the caller's encoder accepts.
    """
    terms = [
        QueryTerm("item", item, weight),
        QueryTerm("image", image, weight),
        QueryTerm("text", (text or "").strip() or None, weight),
        QueryTerm("vector", vector, weight),
    ]
    return [term for term in terms if term.value is not None]


def build_query(
    terms: Sequence[QueryTerm],
    attribute_types: Mapping[str, AttributeType],
    *,
    target: Modality = "image",
    k: int = 10,
    offset: int = 0,
    filter: Mapping[str, Any] | None = None,
    distinct: bool = True,
    keywords: str | bool | None = None,
    keyword_weight: float = DEFAULT_KEYWORD_WEIGHT,
) -> Query:
    """Validate the user's input and return it as a query whose text and image terms are not yet encoded.

    Args:
        terms: The inputs to search by, from `build_terms`. It may be empty if there are `keywords`.
        attribute_types: The attributes of the snapshot to search, against which `filter` is validated.
        filter: The conditions on the label and the attributes, in the form that `parse_filter` reads.
        keywords: Words to match literally, or True to use the start of the query's text.
        target, k, offset, distinct, keyword_weight: See `SearchOptions`.

    Raises:
        UserError: The query is empty, or an option or the filter is invalid.
    """
    if target not in MODALITIES:
        raise UserError(f"target must be 'image' or 'text', not {target!r}.")
    if k < 1 or offset < 0:
        raise UserError(f"k must be at least 1 and offset at least 0, not k={k} and offset={offset}.")
    conditions = parse_filter(filter, attribute_types)
    keyword_text = _resolve_keywords(keywords, terms)
    if not terms and not keyword_text:
        raise UserError("The query is empty. Provide a text that is not blank, an image, an item or keywords.")
    return Query(list(terms), SearchOptions(target, k, conditions, offset, distinct, keyword_text, keyword_weight))


def _resolve_keywords(keywords: str | bool | None, terms: Sequence[QueryTerm]) -> str | None:
    """Return the text to match by keyword search, or None if there is none."""
    if keywords is not True:
        return (keywords or "").strip() or None
    texts: list[str] = [term.value for term in terms if term.kind == "text"]
    if not texts:
        raise UserError("keywords=True takes the keywords from the query's text, but the query has no text.")
    return texts[0][:MAX_KEYWORD_CHARACTERS]
