"""The ingress's client for one release: it chooses the encoder, applies admission control and retries lost calls."""

import asyncio
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow.compute as pc
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError

from crossray.errors import CrossrayError, ServiceUnavailableError
from crossray.index.image_store import ImageStore
from crossray.index.query import Hit, Query
from crossray.index.tombstones import TOMBSTONE_COLUMNS, Tombstones
from crossray.logs import log_suppressed
from crossray.modality import MODALITIES, Modality
from crossray_serve.errors import OverloadedError, VersionMismatchError
from crossray_serve.metrics import Metrics
from crossray_serve.routing.admission import AdmissionController
from crossray_serve.routing.encoder_response import EncoderResponse, QueryEmbedding
from crossray_serve.routing.routing_state import ENCODER_NAMES, ReleaseDeployment

_SHORT_QUEUE_LENGTHS: dict[Modality, int] = {"image": 8, "text": 24}
_MAX_ATTEMPTS = 3
_CALL_TIMEOUT_SECONDS = 60
_MAX_LISTED_LABELS = 200


class IndexStatistics(NamedTuple):
    """The number of served items, and their most frequent labels in alphabetical order."""

    item_count: int
    labels: list[str]


class ReleaseClient:
    """Calls the encoders of `deployment`, and admits up to `queue_seconds` of pending work for each."""

    def __init__(self, deployment: ReleaseDeployment, metrics: Metrics, queue_seconds: float) -> None:
        self.deployment = deployment
        self.release = deployment.release
        self.release_info = self.release.describe()
        self.version_name = str(self.release.version)  # such as `photos/3`
        self.images = ImageStore(self.release.snapshot, self.release.tombstones_file)
        self.admission = {
            modality: AdmissionController(queue_seconds, _SHORT_QUEUE_LENGTHS[modality]) for modality in MODALITIES
        }
        self.active_request_count = 0
        self._metrics = metrics
        self._get_cached_statistics = lru_cache(1)(self._compute_statistics)
        self._handles: dict[Modality, Any] = {
            modality: serve.get_deployment_handle(ENCODER_NAMES[modality], application)
            for modality, application in deployment.encoder_applications.items()
        }

    def get_index_statistics(self) -> IndexStatistics:
        """Return the statistics of the items that are not removed. They are cached until the tombstones change."""
        return self._get_cached_statistics(Tombstones.get_current(self.release.tombstones_file))

    def _compute_statistics(self, tombstones: Tombstones) -> IndexStatistics:
        """Count the snapshot's items and their labels, excluding those that `tombstones` removes."""
        items = self.release.snapshot.read_items([*TOMBSTONE_COLUMNS, "label"])
        labels = items["label"].filter(~tombstones.compute_removed_mask(items))
        counts = pc.value_counts(labels.drop_null())
        most_frequent = pc.array_sort_indices(counts.field("counts"), "descending")[:_MAX_LISTED_LABELS]
        return IndexStatistics(len(labels), sorted(counts.field("values").take(most_frequent).to_pylist()))

    def require_capacity(self, modality: Modality) -> None:
        """Raise `OverloadedError` if the queue for `modality` is full, so that a caller can skip costly decoding."""
        if self.admission[modality].is_full:
            raise OverloadedError

    def validate_pin(self, model: str | None, aliases: Container[str]) -> None:
        """Raise `VersionMismatchError` if `model` pins another version than this one, whose aliases are `aliases`.

        OpenAI's clients must send some `model`, so only the forms `name/3` and `name@alias` count as pins.
        """
        if not model:
            return
        if re.fullmatch(r"[^/]+/\d+", model) and model != self.version_name:
            raise VersionMismatchError(
                f"{self.version_name} is being served, and its vectors are not comparable with those of {model}."
            )
        pin = re.fullmatch(r"(?P<name>[^/@]+)@(?P<alias>[^/@]+)", model)
        if pin and (pin["name"] != self.release.version.name or pin["alias"] not in aliases):
            raise VersionMismatchError(f"{self.version_name} is being served, and {model} is not an alias of it.")

    async def ping_encoders(self) -> None:
        """Return once a replica of each encoder, and through it every shard, has responded."""
        for handle in self._handles.values():
            with suppress(BackPressureError):  # an overloaded encoder is still alive
                await handle.ping.remote()

    async def embed_inputs(self, modality: Modality, inputs: list[Any]) -> list[QueryEmbedding | CrossrayError]:
        """Return the embedding or the error for each of `inputs`, which are texts or the bytes of image files."""
        return await self._call_encoder(modality, "embed_inputs", inputs)

    async def compute_match_probability(self, image: bytes, text: str) -> float:
        """Return the probability that `image` and `text` belong together."""
        [output] = await self._call_encoder("image", "encode_inputs", [image])
        [probability] = await self._call_encoder("text", "match_pairs", [(raise_if_error(output).vectors, text)])
        return float(raise_if_error(probability))

    async def search_queries(self, queries: list[Query]) -> list[list[Hit] | CrossrayError]:
        """Return the hits or the error for each of `queries`.

        One encoder embeds a query's terms and searches the index. That is the image encoder for a query with images
        and no text, and otherwise the text encoder, which gets any images already encoded.
        """
        results: dict[int, list[Hit] | CrossrayError] = {}
        routed: dict[Modality, dict[int, Query]] = {modality: {} for modality in MODALITIES}
        for index, query in enumerate(queries):
            modalities = query.modalities
            if "image" not in modalities:
                routed["text"][index] = query
            elif "text" not in modalities:
                routed["image"][index] = query
            elif isinstance(encoded := await self._encode_image_terms(query), CrossrayError):
                results[index] = encoded
            else:
                routed["text"][index] = encoded
        for modality, batch in routed.items():
            batch_results = await self._call_encoder(modality, "search_queries", list(batch.values()))
            results.update(zip(batch, batch_results, strict=True))
        return [results[index] for index in range(len(queries))]

    async def _encode_image_terms(self, query: Query) -> Query | CrossrayError:
        """Return `query` with each image replaced by its encoder output, or the error of the first invalid image."""
        images = [term.value for term in query.terms if term.kind == "image"]
        outputs = await self._call_encoder("image", "encode_inputs", images)
        if errors := [output for output in outputs if isinstance(output, CrossrayError)]:
            return errors[0]
        terms = [term._replace(value=outputs.pop(0)) if term.kind == "image" else term for term in query.terms]
        return replace(query, terms=terms)

    async def _call_encoder(self, modality: Modality, method_name: str, inputs: list[Any]) -> list[Any]:
        """Call a method of `EncoderDeployment` on `inputs` in batches, and return a result or an error for each."""
        admission, method = self.admission[modality], getattr(self._handles[modality], method_name)
        results: list[Any] = []
        while len(results) < len(inputs):
            batch = inputs[len(results) : len(results) + admission.batch_size]
            input_count = sum(max(1, len(value.terms)) if isinstance(value, Query) else 1 for value in batch)
            with admission.admit_inputs(input_count, already_admitted=bool(results)):
                response = await _call_with_retries(method, batch)
            for stage, seconds in response.stage_seconds.items():
                self._metrics.stage_seconds.labels(stage, self.version_name).observe(seconds)
            for outcome, count in response.cache_lookups.items():
                self._metrics.cache_lookups.labels(outcome, self.version_name).inc(count)
            results += response.results
        return results


async def _call_with_retries(method: Any, inputs: list[Any]) -> EncoderResponse:
    """Call a deployment's `method`, and repeat the call if its replica dies. Encoder calls have no side effects."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_CALL_TIMEOUT_SECONDS):
            for _ in range(_MAX_ATTEMPTS):
                with log_suppressed("Retrying a call whose replica died", RayActorError):
                    response: EncoderResponse = await method.remote(inputs)
                    return response
    raise ServiceUnavailableError("An encoder is unavailable; try again shortly.")


def raise_if_error[T](result: T | CrossrayError) -> T:
    """Raise `result` if it is an error, and otherwise return it."""
    if isinstance(result, CrossrayError):
        raise result
    return result
