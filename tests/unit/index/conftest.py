"""A small collection with random vectors, indexed both as one shard and as four."""

import numpy as np
import pytest

from crossray.inference.embedding_store import DatasetEmbeddings, StoredEmbeddings
from crossray.model.spec import TowerSpec
from crossray.storage.packs import BlobColumn
from helpers.stages import prepare_rows, publish_index
from helpers.synthetic_data import draw_bar_image, generate_bar_rows

EMBEDDING_DIM = 32  # that of the `base_model` fixture


@pytest.fixture(scope="session")
def build_embeddings():
    """Return a function that attaches the provided vectors, or else random ones, to a dataset."""
    tower = TowerSpec("any", layer_count=1, hidden_size=32, max_sequence_length=1, embedding_dim=EMBEDDING_DIM)

    def store_vectors(file, vectors, vector_count):
        if vectors is None:
            vectors = np.random.default_rng(vector_count).normal(size=(vector_count, EMBEDDING_DIM))
        return StoredEmbeddings(BlobColumn.write(file, [row.tobytes() for row in vectors.astype(np.float32)]), tower)

    def build(dataset, image_vectors=None, text_vectors=None):
        images = store_vectors(dataset.directory / "image-vectors", image_vectors, len(dataset.images.keys))
        texts = store_vectors(dataset.directory / "text-vectors", text_vectors, len(dataset.captions.keys))
        return DatasetEmbeddings(dataset, images, texts)

    return build


@pytest.fixture(scope="session")
def collection_rows():
    """48 items in groups of four, then a duplicate image, an item without captions and an item without an image."""
    bar_rows = generate_bar_rows(2)
    return [
        *(
            {**row, "price": index / 2, "a.b `c`": index % 7, "group": f"g{index // 4}"}
            for index, row in enumerate(bar_rows)
        ),
        {"id": "twin", "image": bar_rows[5]["image"], "captions": ["a twin"], "label": "blue"},
        {"id": "no caption", "image": draw_bar_image("red", "top", 999), "captions": [], "label": None},
        {"id": "no image", "image": None, "captions": ["only words", "ONLY words"], "label": "it's"},
    ]


@pytest.fixture(scope="session")
def collection_embeddings(collection_rows, build_embeddings, tmp_path_factory):
    return build_embeddings(prepare_rows(tmp_path_factory.mktemp("rows"), collection_rows))


@pytest.fixture(scope="session", params=[(1000, 1), (40, 4)], ids=["one-shard", "four-shards"])
def snapshot(request, collection_embeddings, tmp_path_factory):
    shard_vectors, expected_shard_count = request.param
    snapshot = publish_index(
        tmp_path_factory.mktemp("indexes"),
        collection_embeddings,
        attributes=["price", "a.b `c`"],
        shard_vectors=shard_vectors,
    )
    assert snapshot.shard_count == expected_shard_count
    return snapshot
