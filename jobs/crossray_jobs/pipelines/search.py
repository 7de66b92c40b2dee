"""Searches a release in this process, without a running service."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from crossray.index.image_store import ImageStore
from crossray.index.query import Hit, Query
from crossray.index.query_builder import build_query, build_terms
from crossray.modality import Modality
from crossray.model.inputs import preprocess_text
from crossray.release.release import Release
from crossray_jobs.context import open_job_context
from crossray_jobs.pipelines.result import PipelineResult

if TYPE_CHECKING:
    from crossray.inference.encoder import ImageInput


@dataclass(frozen=True)
class SearchHit(PipelineResult):
    """One result. `path` is the image's source file, or None if the image was stored in a table or an archive."""

    id: str
    score: float
    text: str | None
    label: str | None
    group: str | None
    attributes: dict[str, Any]
    path: str | None


@dataclass(frozen=True)
class SearchResult(PipelineResult):
    """The name, version and snapshot of the release that was searched, and the hits in descending order of score."""

    release: dict[str, Any]
    hits: list[SearchHit]


def search_index(
    name: str,
    *,
    text: str | None = None,
    image: ImageInput | None = None,
    item: str | None = None,
    keywords: str | None = None,
    target: Modality = "image",
    k: int = 10,
    filter: Mapping[str, Any] | None = None,
    distinct: bool = True,
) -> SearchResult:
    """Return the `k` best images or texts, according to `target`, in the index of the served version of `name`.

    Each call loads the model and the index. For many queries, start a service and use `crossray.client`.

    Args:
        name: A registered model, or one of its versions as `name/3`.
        text, image, item: The query. `image` is a path, bytes or a PIL image, and `item` is the id of an indexed
            item. If several are given, they are combined with equal weights.
        keywords: Words, such as a product code, whose literal occurrence raises an item's score.
        filter: Conditions on the label and the attributes, as in the HTTP API.
        distinct: Whether to return only the best hit of each group, and each caption only once.
    """
    with open_job_context() as context:
        release = Release.from_reference(context.workspace, name)
        terms = build_terms(text=text, image=image, item=item)
        attribute_types = release.snapshot.manifest.inputs.attributes
        query = build_query(
            terms, attribute_types, target=target, k=k, filter=filter, distinct=distinct, keywords=keywords
        )
        encoded_query = _encode_query(release, query)
        hits = release.load_index().search(encoded_query)
        image_store = ImageStore(release.snapshot, release.tombstones_file)
        return SearchResult(release.describe(), [_convert_hit(hit, image_store) for hit in hits])


def _encode_query(release: Release, query: Query) -> Query:
    """Return `query` with its texts and images embedded by the model of `release`, which is loaded only if needed."""
    if not query.modalities:
        return query
    encoder = release.load_encoder()

    def encode_term(modality: Modality, value: Any) -> Any:
        """Preprocess and embed `value`, one image or text according to `modality`."""
        row = encoder.preprocess_image(value) if modality == "image" else preprocess_text(value)
        return encoder.encode_rows(modality, [row])

    return query.encode_terms(encode_term)


def _convert_hit(hit: Hit, image_store: ImageStore) -> SearchHit:
    """Return `hit` as a `SearchHit`, with the source path of its image from `image_store`."""
    path = image_store.get_source_path(hit["id"]) if hit["image_hash"] else None
    return SearchHit(hit["id"], hit["score"], hit["text"], hit["label"], hit["group"], hit["attributes"], path)
