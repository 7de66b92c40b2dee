"""A client for the search service. It needs no model, and imports neither torch nor Ray.

Example:
    with Client("http://127.0.0.1:8000") as client:
        for hit in client.search(text="a red bicycle", k=5).hits:
            print(hit.id, hit.score)
"""

from __future__ import annotations

import base64
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

import httpx

ImageInput = bytes | str | os.PathLike[str]  # the bytes or the path of an image file
_MAX_RETRIES = 3
_RETRIED_STATUS_CODES = (429, 503)
_TIMEOUT_SECONDS = 300


class Term(TypedDict, total=False):
    """One entry of `Query.mix`: exactly one of `text`, `image`, `item` and `vector`, with a `weight` (default 1)."""

    text: str
    image: ImageInput
    item: str
    vector: Sequence[float]
    weight: float


class Query(TypedDict, total=False):
    """The fields of a search. Set exactly one of `text`, `image`, `item`, `vector` and `mix`, or only `keywords`."""

    text: str
    image: ImageInput
    item: str  # the id of an indexed item
    vector: Sequence[float]
    mix: Sequence[Term]  # searches by the weighted sum of these terms
    keywords: str | bool  # words to match literally; True uses `text`
    keyword_weight: float  # the score that the best keyword match gains (default 0.5)
    target: Literal["image", "text"]  # the modality of the hits (default "image")
    k: int  # the number of hits (default 10)
    offset: int  # the number of hits to skip
    filter: Mapping[str, Any]  # such as {"label": "shoe", "price": {"lt": 50}}
    distinct: bool  # whether to return at most one hit per group and per caption (default True)


@dataclass(frozen=True)
class Hit:
    """One search result."""

    id: str
    score: float
    text: str | None  # the matching caption; for an image hit, the item's first caption
    label: str | None
    group: str | None
    attributes: dict[str, Any]
    thumbnail: str | None  # an absolute URL


@dataclass(frozen=True)
class Results:
    """The hits of one query, best first."""

    model: str  # the version that answered, such as "photos/3"
    hits: list[Hit]


@dataclass(frozen=True)
class Embeddings:
    """One unit vector for each input, in order."""

    model: str  # the version that computed them, such as "photos/3"
    vectors: list[list[float]]
    truncated: list[bool] = field(default_factory=list)  # for each input, whether it exceeded the model's token limit


class ServiceError(Exception):
    """An error response from the service. `status` is its HTTP status code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class Client:
    """A connection to a Crossray service. Use it as a context manager, which closes the connection.

    A request that gets status 429 or 503 is retried three times. Any remaining error raises `ServiceError`.

    Args:
        url: The base URL of the service.
        key: The API key, by default the value of `CROSSRAY_API_KEY`.
        model: A version to pin, such as "photos/3". Requests fail with status 409 while another version is served.
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", key: str | None = None, model: str | None = None) -> None:
        """Create an HTTP client for the service at `url`, with the API `key` and an optional pinned `model`."""
        key = key or os.environ.get("CROSSRAY_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT_SECONDS)
        self._model = model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def search(self, **query: Unpack[Query]) -> Results:
        """Return the hits for one query, whose keyword arguments are the fields of `Query`."""
        response = self._post_json("/v1/search", _serialize_query(query))
        return self._parse_results(response["release"], response["hits"])

    def search_many(self, queries: Sequence[Query]) -> list[Results | ServiceError]:
        """Return the results of `queries` in order, all from one index. A failed query gives a `ServiceError`."""
        response = self._post_json("/v1/search/batch", {"queries": [_serialize_query(query) for query in queries]})
        return [
            ServiceError(**result["error"])
            if result.get("error")
            else self._parse_results(response["release"], result["hits"])
            for result in response["results"]
        ]

    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        """Return the vectors of `texts`. A single string counts as one text."""
        return self._request_embeddings([texts] if isinstance(texts, str) else list(texts), "text")

    def embed_images(self, images: Sequence[ImageInput]) -> Embeddings:
        """Return the vectors of `images`, each the bytes or the path of an image file."""
        return self._request_embeddings([_encode_base64(image) for image in images], "image")

    def match(self, image: ImageInput, text: str) -> float:
        """Return the calibrated probability that `text` describes `image`."""
        return float(self._post_json("/v1/match", {"image": _encode_base64(image), "text": text})["probability"])

    def _request_embeddings(self, inputs: list[str], modality: str) -> Embeddings:
        """Request the embeddings of `inputs`, which are texts or base64 images according to `modality`."""
        response = self._post_json("/v1/embeddings", {"input": inputs, "modality": modality})
        vectors = [entry["embedding"] for entry in response["data"]]
        truncated = [bool(entry.get("truncated")) for entry in response["data"]]
        return Embeddings(response["model"], vectors, truncated)

    def _parse_results(self, release: dict[str, Any], hits: list[dict[str, Any]]) -> Results:
        """Return `Results` for a response's `hits` and `release` (model name and version), with absolute URLs."""
        base_url = str(self._http.base_url).rstrip("/")
        parsed_hits = [
            Hit(
                id=hit["id"],
                score=hit["score"],
                text=hit.get("text"),
                label=hit.get("label"),
                group=hit.get("group"),
                attributes=hit["attributes"],
                thumbnail=hit["thumbnail"] and base_url + hit["thumbnail"],
            )
            for hit in hits
        ]
        return Results(f"{release['name']}/{release['version']}", parsed_hits)

    def _post_json(self, path: str, body: dict[str, Any]) -> Any:
        """Post `body` to `path` with retries, and return the parsed response or raise `ServiceError`."""
        for remaining_retries in reversed(range(_MAX_RETRIES + 1)):
            response = self._http.post(path, json={**body, "model": self._model})
            if response.status_code not in _RETRIED_STATUS_CODES or not remaining_retries:
                break
            time.sleep(float(response.headers.get("Retry-After", 1)))
        if response.is_success:
            return response.json()
        is_json = response.headers.get("Content-Type") == "application/json"  # a proxy's error page is not
        raise ServiceError(response.status_code, response.json()["error"]["message"] if is_json else response.text)


def _serialize_query(query: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `Query` or a `Term` as JSON values, with images in base64 and vectors as lists of floats."""
    converters: dict[str, Callable[[Any], Any]] = {
        "image": _encode_base64,
        "vector": lambda vector: [float(component) for component in vector],
        "mix": lambda terms: [_serialize_query(term) for term in terms],
    }
    return {name: converters[name](value) if name in converters else value for name, value in query.items()}


def _encode_base64(image: ImageInput) -> str:
    """Return the base64 encoding of `image`, which is the bytes or the path of an image file."""
    return base64.b64encode(image if isinstance(image, bytes) else Path(image).read_bytes()).decode()
