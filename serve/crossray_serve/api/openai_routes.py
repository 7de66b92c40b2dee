"""OpenAI's embeddings API, with the Infinity server's `modality` field and its paths without `/v1`."""

import base64
import time
from typing import Any

from fastapi import APIRouter
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from crossray.errors import CrossrayError, UserError
from crossray.preprocessing.image import InvalidImageError, decode_base64_image
from crossray_serve.api import schema
from crossray_serve.routing.encoder_response import QueryEmbedding
from crossray_serve.routing.release_client import raise_if_error
from crossray_serve.routing.router import ReleaseRouter

_TEXTS_ADAPTER = TypeAdapter(list[schema.Text])


def create_openai_routes(router: ReleaseRouter) -> APIRouter:
    """Return the routes that OpenAI's and Infinity's clients call, which `router`'s active release answers."""
    routes = APIRouter()

    @routes.post("/embeddings", include_in_schema=False)
    @routes.post("/v1/embeddings", response_model=schema.EmbeddingsResponse)
    async def create_embeddings(request: schema.EmbeddingsRequest) -> Response:
        """Return the unit vectors of texts, or with `"modality": "image"` of images given as data URIs."""
        inputs = _parse_inputs(request)
        async with router.acquire_release(request.model) as client:
            embedding_dim = client.release.snapshot.manifest.embedding_dim
            if request.dimensions not in (None, 0, embedding_dim):
                raise HTTPException(
                    400,
                    f"dimensions={request.dimensions} is not supported: this model's vectors have {embedding_dim} "
                    "dimensions and cannot be shortened.",
                )
            results = await client.embed_inputs(request.modality, inputs)
        data = [_format_embedding(index, result, request.encoding_format) for index, result in enumerate(results)]
        usage_count = sum(len(value) if isinstance(value, str) else 1 for value in inputs)
        usage = {"prompt_tokens": usage_count, "total_tokens": usage_count}
        return JSONResponse(
            {
                "object": "list",
                "data": data,
                "model": client.version_name,
                "release": client.release_info,
                "usage": usage,
            }
        )

    @routes.get("/models", include_in_schema=False)
    @routes.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """List two values for `model`: the served version, which pins it, and its name, which follows upgrades."""
        async with router.acquire_release() as client:
            fields = {"object": "model", "created": int(router.state.data_timestamp), "owned_by": "crossray"}
            model_ids = (client.version_name, client.release.version.name)
            return {"object": "list", "data": [{"id": model_id, **fields} for model_id in model_ids]}

    @routes.get("/health", include_in_schema=False)
    async def get_infinity_health() -> dict[str, float]:
        """Return the current time, as the Infinity server's health check does."""
        return {"unix": time.time()}

    return routes


def _parse_inputs(request: schema.EmbeddingsRequest) -> list[Any]:
    """Return the validated texts of `request`, or the bytes of its image files."""
    values = [request.input] if isinstance(request.input, str) else request.input
    if not all(isinstance(value, str) for value in values):
        raise HTTPException(
            400, "Send texts, not another model's token ids; in LangChain, set check_embedding_ctx_length=False."
        )
    if request.modality == "text":
        if any(value.startswith("data:image/") for value in values):
            raise HTTPException(400, 'An image needs "modality": "image"; otherwise its data URI is embedded as text.')
        return _TEXTS_ADAPTER.validate_python(values)
    if len(values) > schema.MAX_EMBEDDED_IMAGES:
        raise HTTPException(422, f"input: {len(values)} images, and the limit is {schema.MAX_EMBEDDED_IMAGES}")
    try:
        return [decode_base64_image(value) for value in values]
    except InvalidImageError as error:
        raise HTTPException(400, str(error)) from None


def _format_embedding(
    index: int, result: QueryEmbedding | CrossrayError, encoding_format: str | None
) -> dict[str, Any]:
    """Return the entry of `data` for the input at `index`, or raise that input's error."""
    if isinstance(result, UserError):
        raise HTTPException(400, f"Input {index}: {result}")
    embedding = raise_if_error(result)
    vector = embedding.vector.astype("<f4")
    values = base64.b64encode(vector.tobytes()).decode() if encoding_format == "base64" else vector.tolist()
    return {"object": "embedding", "index": index, "embedding": values, "truncated": embedding.is_truncated}
