"""The encoder deployment: it embeds the queries of one modality and searches the index with them."""

import asyncio
import gc
import os
import sys
import time
from collections import OrderedDict
from collections.abc import Awaitable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from ray import serve

from crossray.errors import CrossrayError, UserError
from crossray.index.match_calibration import TOO_FEW_PAIRS_MESSAGE
from crossray.index.query import Hit, Query
from crossray.inference.encoder_output import EncoderOutput
from crossray.modality import Modality
from crossray.model.inputs import preprocess_text
from crossray.preprocessing.image import check_query_image
from crossray.release.release import Release
from crossray.storage import hash_bytes
from crossray_cluster.devices import get_assigned_device
from crossray_cluster.ray_compat import configure_replica
from crossray_serve.deployments.shard import RemoteShardSet
from crossray_serve.routing.encoder_response import EncoderResponse, QueryEmbedding

_CACHE_SIZE = 4096
_DECODER_THREAD_COUNT = 2  # decoding an image can take several hundred megabytes
_MAX_CONCURRENT_REMOTE_SEARCHES = 16
_MAX_INT8_BATCH_SIZE = 4  # a larger batch is no faster per input in an int8 graph, and delays its first inputs
# On shared cores, text queries have priority over image queries, and both over a release that is loading.
_NICENESS: dict[Modality, int] = {"text": 0, "image": 2}
_LOADING_NICENESS = 4


class _BatchInput(NamedTuple):
    row: bytes  # a preprocessed text or image
    checks_truncation: bool


@dataclass
class _CacheEntry:
    output: EncoderOutput
    is_truncated: bool | None  # None if it was not checked, since the check tokenizes a long text a second time


class EncoderDeployment:
    """A replica that holds the `modality` tower of `release`.

    Torch uses `thread_count` threads, and an int8 graph `int8_thread_count`. The replica searches the shards in
    `shard_applications`. If there are none, it loads the entire index, which saves a network hop for each search.
    """

    def __init__(
        self,
        release: Release,
        modality: Modality,
        thread_count: int,
        int8_thread_count: int,
        max_batch_size: int,
        shard_applications: list[str],
    ) -> None:
        configure_replica()
        self._modality = modality
        self._remote_shards = RemoteShardSet(shard_applications) if shard_applications else None
        with _pause_garbage_collection(), _create_executor(1, 1, _LOADING_NICENESS) as loader:
            loader.submit(self._load_release, release, get_assigned_device(), int8_thread_count).result()
        # Only one thread uses the model, so batches never compete for cores and the event loop is never blocked.
        self._model_executor = _create_executor(1, thread_count, _NICENESS[modality])
        self._model_executor.submit(self._encoder.prepare_for_queries, modality).result()
        self._decode_executor = _create_executor(_DECODER_THREAD_COUNT, thread_count, _NICENESS[modality])
        self._search_executor = ThreadPoolExecutor(_MAX_CONCURRENT_REMOTE_SEARCHES if shard_applications else 1)
        # An LRU cache of vectors and not of hits, so that removing an item invalidates nothing.
        self._cache: OrderedDict[str, _CacheEntry] = OrderedDict()
        if modality in release.engine.graphs:
            max_batch_size = min(max_batch_size, _MAX_INT8_BATCH_SIZE)
        # batch_wait_timeout_s=0: requests that queue during one forward pass form the next batch.
        batch_decorator: Any = serve.batch(max_batch_size=max_batch_size, batch_wait_timeout_s=0)
        self._encode_batched = batch_decorator(self._encode_batch)

    def _load_release(self, release: Release, device: str, int8_thread_count: int) -> None:
        """Load `release`'s model on `device`, its index, and for the text encoder its match calibrator."""
        self._encoder = release.load_encoder(device, int8_thread_count)
        self._index = release.load_index(self._remote_shards)
        self._calibrator = release.snapshot.load_match_calibrator() if self._modality == "text" else None
        # An int8 tower is loaded later, since OpenVINO's threads would inherit this thread's low priority.
        if self._modality not in release.engine.graphs:
            self._encoder.get_tower(self._modality)  # verifying its golden vectors also warms it up

    async def ping(self) -> None:
        """Return once this replica and all remote shards have responded."""
        if self._remote_shards:
            await asyncio.to_thread(self._remote_shards.ping_shards)

    async def encode_inputs(self, inputs: list[str | bytes]) -> EncoderResponse:
        """Return an `EncoderOutput` for each text or image file in `inputs`."""
        response = EncoderResponse()
        return await _gather_results(response, (self._encode_input(value, response) for value in inputs))

    async def embed_inputs(self, inputs: list[str | bytes]) -> EncoderResponse:
        """Return a `QueryEmbedding`, which also reports truncation, for each text or image file in `inputs`."""
        response = EncoderResponse()
        return await _gather_results(response, (self._embed_input(value, response) for value in inputs))

    async def search_queries(self, queries: list[Query]) -> EncoderResponse:
        """Return the hits for each of `queries`. Terms of the other modality must already be encoded."""
        response = EncoderResponse()
        return await _gather_results(response, (self._search_query(query, response) for query in queries))

    async def match_pairs(self, pairs: list[tuple[np.ndarray, str]]) -> EncoderResponse:
        """Return the match probability for each pair of an image's vector and a text. Only for the text encoder."""
        response = EncoderResponse()
        return await _gather_results(response, (self._match_pair(image, text, response) for image, text in pairs))

    async def _match_pair(self, image_vectors: np.ndarray, text: str, response: EncoderResponse) -> float:
        """Return the probability that `text` matches the image whose embedding is the one row of `image_vectors`."""
        if self._calibrator is None:
            raise UserError(TOO_FEW_PAIRS_MESSAGE)
        text_output = await self._encode_input(text, response)
        return float(self._calibrator.compute_probabilities(image_vectors, text_output.vectors)[0])

    async def _search_query(self, query: Query, response: EncoderResponse) -> list[Hit]:
        """Encode the terms of `query` that have this replica's modality, and return its hits."""
        terms = [
            term._replace(value=await self._encode_input(term.value, response)) if term.kind == self._modality else term
            for term in query.terms
        ]
        start_time = time.monotonic()
        hits = await asyncio.wrap_future(self._search_executor.submit(self._index.search, replace(query, terms=terms)))
        response.stage_seconds["search"] = time.monotonic() - start_time
        return hits

    async def _encode_input(self, value: str | bytes, response: EncoderResponse) -> EncoderOutput:
        """Return the encoder output for a text or an image file, without checking for truncation."""
        return (await self._get_or_encode(value, response, checks_truncation=False)).output

    async def _embed_input(self, value: str | bytes, response: EncoderResponse) -> QueryEmbedding:
        """Return the vector of a text or an image file, and whether the text was truncated."""
        entry = await self._get_or_encode(value, response, checks_truncation=self._modality == "text")
        return QueryEmbedding(entry.output.vectors[0], bool(entry.is_truncated))

    async def _get_or_encode(
        self, value: str | bytes, response: EncoderResponse, checks_truncation: bool
    ) -> _CacheEntry:
        """Return the cache entry for `value`, and encode it on a miss. Records its measurements in `response`."""
        start_time = time.monotonic()
        row = preprocess_text(value) if isinstance(value, str) else value
        key = hash_bytes(row)
        entry = self._cache.get(key)
        response.cache_lookups["hit" if entry else "miss"] += 1
        if not entry:
            if self._modality == "image":  # before batching, so that an invalid image fails only its own request
                row = await asyncio.wrap_future(self._decode_executor.submit(self._decode_image, row))
                response.stage_seconds["decode"] = time.monotonic() - start_time
                start_time = time.monotonic()
            entry = await self._encode_batched(_BatchInput(row, checks_truncation))
            response.stage_seconds[f"encode_{self._modality}"] = time.monotonic() - start_time
        elif checks_truncation and entry.is_truncated is None:  # a search cached this text
            entry.is_truncated = await asyncio.wrap_future(self._model_executor.submit(self._encoder.is_truncated, row))
        self._cache[key] = entry
        self._cache.move_to_end(key)
        if len(self._cache) > _CACHE_SIZE:
            self._cache.popitem(last=False)
        return entry

    async def _encode_batch(self, batch: list[_BatchInput]) -> list[_CacheEntry]:
        """Run `_run_model` on the model's thread, for a `batch` that `serve.batch` collected."""
        return await asyncio.wrap_future(self._model_executor.submit(self._run_model, batch))

    def _run_model(self, batch: list[_BatchInput]) -> list[_CacheEntry]:
        """Encode `batch` in one forward pass, and check for truncation where an input asks for it."""
        outputs = self._encoder.encode_rows(self._modality, [row for row, _ in batch]).split_rows()
        return [
            _CacheEntry(output, self._encoder.is_truncated(row) if checks_truncation else None)
            for output, (row, checks_truncation) in zip(outputs, batch, strict=True)
        ]

    def _decode_image(self, data: bytes) -> bytes:
        """Convert the image file `data` to the tower's input row. Raises `InvalidImageError` if it is unusable."""
        if self._encoder.spec.image.image_preprocessing:  # otherwise the tower takes region features, not an image
            check_query_image(data)
        return self._encoder.preprocess_image(data)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable Python's garbage collector in the block. It otherwise takes a fifth of the time to import torch."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _create_executor(worker_count: int, torch_thread_count: int, niceness: int) -> ThreadPoolExecutor:
    """Return a pool of `worker_count` threads, each with the given number of torch threads and CPU priority."""

    def configure_thread() -> None:
        """Set the calling thread's CPU priority and its number of torch threads."""
        if sys.platform == "linux":  # elsewhere, niceness applies to the entire process
            os.nice(niceness)
        import torch

        torch.set_num_threads(torch_thread_count)

    return ThreadPoolExecutor(worker_count, initializer=configure_thread)


async def _gather_results(response: EncoderResponse, tasks: Iterable[Awaitable[Any]]) -> EncoderResponse:
    """Run `tasks` concurrently, and store each one's result or `CrossrayError` in `response`. Raises other errors."""
    response.results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in response.results:
        if isinstance(result, BaseException) and not isinstance(result, CrossrayError):
            raise result
    return response
