"""The request and response bodies of the HTTP API, and their limits. The docstrings appear in `/docs`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, StrictBool, StringConstraints, model_validator

from crossray.index.query import DEFAULT_KEYWORD_WEIGHT
from crossray.index.query_builder import MAX_KEYWORD_CHARACTERS
from crossray.modality import Modality

MAX_BODY_BYTES = 32 * 2**20
MAX_JSON_VALUES = 300_000
MAX_K = 1000
MAX_CHARACTERS = 10_000
MAX_TERMS = 16
MAX_QUERIES = 64
MAX_HITS = 10_000  # the total over the queries of a batch
MAX_EMBEDDED_TEXTS = 2048
MAX_EMBEDDED_IMAGES = 64
_MAX_FIELDS = 32
_MAX_EMBEDDING_DIM = 16_384

_BoundedString = Annotated[str, StringConstraints(max_length=MAX_CHARACTERS)]
Text = Annotated[_BoundedString, StringConstraints(strip_whitespace=True, min_length=1)]
_Keywords = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_KEYWORD_CHARACTERS)]
_ModelPin = Annotated[
    _BoundedString | None,
    Field(description="`name/3` or `name@alias` pins that version: status 409 if another is served"),
]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_field_count(cls, body: Any) -> Any:
        """Reject a body with many fields. Pydantic would report each unknown one, which takes minutes for a million."""
        if isinstance(body, dict) and len(body) > _MAX_FIELDS:
            raise ValueError(f"too many fields: {len(body)}, and the limit is {_MAX_FIELDS}")
        return body


class QueryInput(_Request):
    """A text, an image, an indexed item or a vector to search by."""

    text: Text | None = None
    image: str | None = Field(default=None, description="Base64 or a data URI")
    item: _BoundedString | None = Field(default=None, description="The id of an indexed item")
    vector: list[FiniteFloat] | None = Field(default=None, max_length=_MAX_EMBEDDING_DIM, fail_fast=True)

    @property
    def input_count(self) -> int:
        """How many of the fields `text`, `image`, `item` and `vector` are set."""
        return sum(value is not None for value in (self.text, self.image, self.item, self.vector))


class MixTerm(QueryInput):
    """One term of a weighted sum of inputs."""

    weight: FiniteFloat = Field(default=1, description="A negative weight moves the query away from this term")

    @model_validator(mode="after")
    def _validate_one_input(self) -> Self:
        """Reject a body that has several inputs, or nothing to search by."""
        if self.input_count != 1:
            raise ValueError("give each term exactly one of text, image, item and vector")
        return self


class SearchQuery(QueryInput):
    """One query: its input or mix, its keywords, and which hits to return."""

    mix: list[MixTerm] | None = Field(default=None, min_length=1, max_length=MAX_TERMS)
    keywords: StrictBool | _Keywords | None = Field(
        default=None, description="Words to match literally; true uses `text`"
    )
    keyword_weight: float = Field(default=DEFAULT_KEYWORD_WEIGHT, gt=0, le=100)
    target: Modality = "image"
    k: int = Field(default=10, ge=1, le=MAX_K)
    offset: int = Field(default=0, ge=0, le=MAX_K)
    distinct: bool = Field(default=True, description="One hit for each group, and for each caption")
    filter: dict[str, Any] | None = Field(
        default=None, description="For `label` or an attribute: a value, a list, or eq, in, gt, gte, lt and lte"
    )

    @model_validator(mode="after")
    def _validate_one_input(self) -> Self:
        """Reject a body that has several inputs, or nothing to search by."""
        if self.keywords is True and not self.text:
            raise ValueError("keywords: true needs a text")
        input_count = self.input_count + bool(self.mix)
        if input_count > 1 or not (input_count or self.keywords):
            raise ValueError("give exactly one of text, image, item, vector and mix, or keywords alone")
        return self


class SearchRequest(SearchQuery):
    """The body of `/v1/search`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"text": "a harbor at dusk", "k": 5}]})

    model: _ModelPin = None


class BatchRequest(_Request):
    """The body of `/v1/search/batch`."""

    queries: list[SearchQuery] = Field(min_length=1, max_length=MAX_QUERIES)
    model: _ModelPin = None

    @model_validator(mode="after")
    def _validate_totals(self) -> Self:
        """Reject a batch that exceeds `MAX_HITS` hits or `MAX_QUERIES` terms in total."""
        hit_count = sum(query.k + query.offset for query in self.queries)
        if hit_count > MAX_HITS:
            raise ValueError(f"k and offset add up to {hit_count} over all queries, and the limit is {MAX_HITS}")
        term_count = sum(len(query.mix or [query]) for query in self.queries)
        if term_count > MAX_QUERIES:
            raise ValueError(f"the queries have {term_count} terms in total, and the limit is {MAX_QUERIES}")
        return self


class MatchRequest(_Request):
    """The body of `/v1/match`."""

    image: str = Field(description="Base64 or a data URI")
    text: Text
    model: _ModelPin = None


class EmbeddingsRequest(BaseModel):
    """OpenAI's embeddings request, with Infinity's `modality`. Other fields, which their clients send, are ignored."""

    input: str | Annotated[list[Any], Field(min_length=1, max_length=MAX_EMBEDDED_TEXTS)]
    model: _ModelPin = None
    modality: Modality = "text"
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(default=None, description="The model's embedding dimension, or 0")


class ErrorDetail(BaseModel):
    """The cause of a failed request."""

    message: str


class ErrorResponse(BaseModel):
    """The body of every response with a status of 400 or more."""

    error: ErrorDetail


class ReleaseInfo(BaseModel):
    """The model version and index snapshot that answered a request."""

    name: str
    version: int
    snapshot: int


class SearchHit(BaseModel):
    """One image or caption in the results of a search."""

    id: str
    score: float = Field(description="Cosine similarity, combined with any keyword and reranker scores")
    text: str | None
    label: str | None
    group: str | None
    attributes: dict[str, Any]
    thumbnail: str | None = Field(description="A path on this service, signed if it has an API key")


class SearchResponse(BaseModel):
    """The hits of one query, best first."""

    release: ReleaseInfo
    hits: list[SearchHit]


class QueryErrorDetail(ErrorDetail):
    """The error of one query in a batch, with the status that it would get as a single request."""

    status: int


class BatchResult(BaseModel):
    """Either the hits or the error of one query in a batch."""

    hits: list[SearchHit] | None = None
    error: QueryErrorDetail | None = None


class BatchResponse(BaseModel):
    """One result for each query of a batch, in order."""

    release: ReleaseInfo
    results: list[BatchResult]


class MatchResponse(BaseModel):
    """Whether an image and a text belong together, and the probability that they do."""

    release: ReleaseInfo
    match: bool
    probability: float = Field(description="Assumes that matching and non-matching pairs are equally common")


class Embedding(BaseModel):
    """The unit vector of one input, as numbers or as base64 of little-endian float32."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    truncated: bool = Field(description="The text had more tokens than the model reads, and its end was ignored")


class EmbeddingsResponse(BaseModel):
    """OpenAI's embeddings response, with the release that computed it."""

    object: Literal["list"]
    model: str = Field(description="The version, as name/3. Store it with the vectors, and send it as a pin")
    release: ReleaseInfo
    data: list[Embedding]
    usage: dict[str, int] = Field(description="Counted in characters or images")


class ReleaseDetails(BaseModel):
    """The served release's size, filter fields, mean recall by split, and promotion history."""

    release: ReleaseInfo
    items: int
    width: int
    indexed_as_of: float
    attributes: dict[str, str]
    labels: list[str] = Field(description="The 200 most frequent labels")
    mean_recall: dict[str, float]
    history: list[dict[str, Any]]
