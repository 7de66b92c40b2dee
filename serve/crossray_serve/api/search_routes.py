"""The routes for searching, matching and thumbnails."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import APIRouter, File, Form, UploadFile
from fastapi import Query as QueryParameter
from pydantic import Json, TypeAdapter
from starlette.responses import JSONResponse, Response

from crossray.errors import CrossrayError, UserError
from crossray.index.match_calibration import MATCH_THRESHOLD
from crossray.index.query import Hit, Query, QueryTerm
from crossray.index.query_builder import build_query, build_terms
from crossray.modality import Modality
from crossray.preprocessing.image import decode_base64_image
from crossray.storage import disable_retries
from crossray_serve.api import schema
from crossray_serve.api.error_handlers import describe_error, sanitize_message
from crossray_serve.api.middleware import THUMBNAIL_PATH, AccessPolicy
from crossray_serve.errors import OverloadedError
from crossray_serve.routing.release_client import ReleaseClient, raise_if_error
from crossray_serve.routing.router import ReleaseRouter

_THUMBNAIL_SIZE = 320  # pixels on the longer side
_MAX_ID_LENGTH = 4096  # in a URL, whose length is limited anyway
_MAX_PENDING_THUMBNAILS = 512
_FILTER_ADAPTER: TypeAdapter[Any] = TypeAdapter(Json[dict[str, Any]])


def create_search_routes(router: ReleaseRouter, policy: AccessPolicy) -> APIRouter:
    """Return the routes that `router`'s active release answers. `policy` signs the URLs of thumbnails."""
    routes = APIRouter()
    thumbnail_executor = ThreadPoolExecutor(1)
    thumbnail_slots = asyncio.Semaphore(_MAX_PENDING_THUMBNAILS)

    async def run_search(request: schema.SearchRequest, uploaded_image: bytes | None = None) -> Response:
        """Answer one search `request`. An `uploaded_image` replaces the request's input."""
        async with router.acquire_release(request.model) as client:
            [result] = await client.search_queries([_parse_query(client, request, uploaded_image)])
        hits = _format_hits(raise_if_error(result), client, policy)
        return JSONResponse({"release": client.release_info, "hits": hits})

    @routes.post("/v1/search", response_model=schema.SearchResponse)
    async def search_index(request: schema.SearchRequest) -> Response:
        """Find images or texts by a text, an image, an indexed item, a vector, a mix of those, or keywords."""
        return await run_search(request)

    @routes.post("/v1/search/upload", response_model=schema.SearchResponse)
    async def search_by_file(
        image: Annotated[UploadFile, File()],
        target: Annotated[Modality, Form()] = "image",
        k: Annotated[int, Form(ge=1, le=schema.MAX_K)] = 10,
        offset: Annotated[int, Form(ge=0, le=schema.MAX_K)] = 0,
        distinct: Annotated[bool, Form()] = True,
        filter: Annotated[str, Form(description="A JSON object")] = "{}",
        model: Annotated[str, Form()] = "",
    ) -> Response:
        """Search by an uploaded image. This route also handles a multipart form that is sent to /v1/search."""
        conditions = _FILTER_ADAPTER.validate_python(filter)
        request = schema.SearchRequest(
            image="", target=target, k=k, offset=offset, distinct=distinct, filter=conditions, model=model
        )
        return await run_search(request, await image.read())

    @routes.post("/v1/search/batch", response_model=schema.BatchResponse)
    async def search_batch(request: schema.BatchRequest) -> Response:
        """Run several queries on one release. A query that fails gets an `error` instead of `hits`."""
        queries: dict[int, Query] = {}
        results: dict[int, list[Hit] | CrossrayError] = {}
        async with router.acquire_release(request.model) as client:
            for index, body in enumerate(request.queries):
                try:
                    queries[index] = _parse_query(client, body)
                except UserError as error:
                    results[index] = error
            results.update(zip(queries, await client.search_queries(list(queries.values())), strict=True))
        entries = [_format_batch_result(results[index], client, policy) for index in range(len(request.queries))]
        return JSONResponse({"release": client.release_info, "results": entries})

    @routes.post("/v1/match", response_model=schema.MatchResponse)
    async def match_pair(request: schema.MatchRequest) -> Response:
        """Estimate whether an image and a text belong together."""
        async with router.acquire_release(request.model) as client:
            probability = await client.compute_match_probability(decode_base64_image(request.image), request.text)
        is_match = probability >= MATCH_THRESHOLD
        return JSONResponse({"release": client.release_info, "match": is_match, "probability": probability})

    @routes.get(THUMBNAIL_PATH, response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    async def get_thumbnail(id: Annotated[str, QueryParameter(max_length=_MAX_ID_LENGTH)]) -> Response:
        """Return a small JPEG of an item's image. A hit's `thumbnail` is a URL of this route."""
        if thumbnail_slots.locked():
            raise OverloadedError
        async with thumbnail_slots, router.acquire_release() as client:
            jpeg = await asyncio.wrap_future(thumbnail_executor.submit(_read_thumbnail, client, id))
        # The cache lifetime is short, so that browsers soon stop showing a removed item.
        return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=5"})

    return routes


def _parse_query(client: ReleaseClient, body: schema.SearchQuery, uploaded_image: bytes | None = None) -> Query:
    """Convert `body` to a query on `client`'s release. Raises `UserError` for an invalid image or filter.

    An `uploaded_image` replaces the input in `body`.
    """
    if uploaded_image is not None:
        terms = build_terms(image=uploaded_image)
    elif body.mix:
        terms = [term for mix_term in body.mix for term in _parse_input(client, mix_term, mix_term.weight)]
    else:
        terms = _parse_input(client, body)
    return build_query(
        terms,
        client.release.snapshot.manifest.inputs.attributes,
        target=body.target,
        k=body.k,
        offset=body.offset,
        filter=body.filter,
        distinct=body.distinct,
        keywords=body.keywords,
        keyword_weight=body.keyword_weight,
    )


def _parse_input(client: ReleaseClient, query_input: schema.QueryInput, weight: float = 1.0) -> list[QueryTerm]:
    """Return the term for `query_input`, or no term if none of its fields is set."""
    image = None
    if query_input.image is not None:
        client.require_capacity("image")  # first, so that a rejected request does not pay for decoding base64
        image = decode_base64_image(query_input.image)
    terms = build_terms(
        text=query_input.text, image=image, item=query_input.item, vector=query_input.vector, weight=weight
    )
    if query_input.text is not None and not terms:  # Python strips a few control characters that pydantic keeps
        raise UserError(f"text must not be blank, but is {query_input.text!r}.")
    return terms


def _format_hits(hits: list[Hit], client: ReleaseClient, policy: AccessPolicy) -> list[dict[str, Any]]:
    """Return `hits` in the form of `schema.SearchHit`, which has a thumbnail's URL instead of the image's hash."""
    entries: list[dict[str, Any]] = [dict(hit) for hit in hits]
    for entry in entries:
        image_hash = entry.pop("image_hash")
        has_thumbnail = image_hash and client.images.has_images
        entry["thumbnail"] = policy.build_thumbnail_url(entry["id"], image_hash) if has_thumbnail else None
    return entries


def _format_batch_result(
    result: list[Hit] | CrossrayError, client: ReleaseClient, policy: AccessPolicy
) -> dict[str, Any]:
    """Return one query's hits or error in the form of `schema.BatchResult`."""
    if isinstance(result, CrossrayError):
        status, message = describe_error(result)
        return {"error": {"status": status, "message": sanitize_message(message)}}
    return {"hits": _format_hits(result, client, policy)}


def _read_thumbnail(client: ReleaseClient, item_id: str) -> bytes:
    """Return the JPEG thumbnail of the item `item_id`. Blocks on storage."""
    with disable_retries():  # all thumbnails share one thread, so retrying one would delay the others
        return client.images.read_thumbnail(item_id, _THUMBNAIL_SIZE)
