"""The types of a search query and its hits.

This module must not import torch, because the service's ingress uses it and loads no model.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypedDict

from crossray.modality import MODALITIES, Modality

FilterValue = str | bool | int | float
DEFAULT_KEYWORD_WEIGHT = 0.5


class Hit(TypedDict):
    """One search result: an item's image, or one of its captions."""

    id: str
    score: float  # the cosine, plus any contribution of the keywords and the reranker
    text: str | None  # the matching caption; for an image hit, the item's first caption
    label: str | None
    group: str | None
    attributes: dict[str, Any]
    image_hash: str | None  # None for an item without an image


class FilterCondition(NamedTuple):
    """One comparison of a filter, which `filters.parse_filter` has validated."""

    field: str  # "label" or the name of an attribute
    operator: str  # "in", "gt", "gte", "lt" or "lte"
    values: tuple[FilterValue, ...]  # exactly one, unless `operator` is "in"


@dataclass(frozen=True)
class SearchOptions:
    """Which hits a query returns: those of modality `target` at ranks `offset` to `offset + k`."""

    target: Modality = "image"
    k: int = 10
    conditions: tuple[FilterCondition, ...] = ()  # a hit must satisfy all of them
    offset: int = 0
    distinct: bool = True  # return at most one hit per group and per caption
    keywords: str | None = None
    keyword_weight: float = DEFAULT_KEYWORD_WEIGHT  # the score that the best keyword match adds to its cosine


class QueryTerm(NamedTuple):
    """One weighted input of a query.

    `value` is an item id for the kind "item", and a sequence of floats for "vector". For "text" and "image" it is the
    raw input at first, and must be replaced with its `EncoderOutput` before the search.
    """

    kind: Literal["text", "image", "item", "vector"]
    value: Any
    weight: float = 1.0


@dataclass(frozen=True)
class Query:
    """A search for the weighted sum of `terms`. A query by keywords alone has no terms."""

    terms: list[QueryTerm]
    options: SearchOptions

    @property
    def modalities(self) -> set[Modality]:
        """The modalities of the query's text and image terms, which must be encoded before the search."""
        return {term.kind for term in self.terms if term.kind in MODALITIES}

    def encode_terms(self, encode: Callable[[Modality, Any], Any]) -> Query:
        """Return a copy in which the value of each text and image term is `encode(modality, value)`."""
        terms = [
            term._replace(value=encode(term.kind, term.value)) if term.kind in MODALITIES else term
            for term in self.terms
        ]
        return replace(self, terms=terms)


def get_other_modality(modality: Modality) -> Modality:
    """Return the modality that makes a search for `modality` cross-modal: "text" for "image", and vice versa."""
    return "text" if modality == "image" else "image"
