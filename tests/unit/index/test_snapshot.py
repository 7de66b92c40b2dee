"""Publishing, validating and comparing snapshots."""

from dataclasses import replace

import pytest

from crossray.errors import UserError
from crossray.index.diff import count_changes
from crossray.index.image_store import ImageStore
from crossray.index.snapshot import MANIFEST_SERIALIZER, Snapshot
from helpers.stages import embed_locally, prepare_locally, prepare_rows, publish_index
from helpers.synthetic_data import draw_bar_image, write_parquet


def test_validation_rejects_another_model_and_a_truncated_file(collection_embeddings, tmp_path):
    snapshot = publish_index(tmp_path / "shop" / "3", collection_embeddings)
    snapshot.validate_for_model("model")
    with pytest.raises(UserError, match="another model"):
        snapshot.validate_for_model("other")
    (snapshot.directory / "shard-000" / "text.f32").write_bytes(b"")
    with pytest.raises(UserError, match=r"incomplete: shard-000/text.f32 has 0 bytes.*crossray index shop/3"):
        snapshot.validate_for_model("model")


def test_manifest_stores_graph_names_under_their_format_1_keys(snapshot):
    inputs = replace(snapshot.manifest.inputs, graph_names={"image": "first", "text": "second"})
    content = MANIFEST_SERIALIZER.serialize(replace(snapshot.manifest, inputs=inputs))
    assert content["content"]["graphs"] == {"picture": "first", "text": "second"}
    assert MANIFEST_SERIALIZER.deserialize(content).inputs == inputs


def test_failed_build_publishes_nothing(collection_embeddings, tmp_path):
    first_snapshot = publish_index(tmp_path, collection_embeddings)
    texts = collection_embeddings.texts
    unreadable_texts = replace(texts, blobs=replace(texts.blobs, pack_names=["lost"]))
    with pytest.raises(OSError, match="lost"):
        publish_index(tmp_path, replace(collection_embeddings, texts=unreadable_texts))
    assert Snapshot.find_latest(tmp_path) == first_snapshot


def test_count_changes_compares_images_and_captions_but_not_labels(snapshot, collection_rows, tmp_path):
    rows = [
        {**collection_rows[0], "captions": ["new"]},
        {**collection_rows[1], "label": "new"},
        {**collection_rows[2], "id": "new"},
        *collection_rows[4:],
    ]
    changes = count_changes(snapshot, prepare_rows(tmp_path, rows))
    assert changes == {"items": 50, "embedded": 2, "reused": 48, "removed": 2}


def test_duplicate_image_in_a_separate_pack_has_a_thumbnail(base_model, tmp_path):
    for item_id in "ab":
        row = {"id": item_id, "image": draw_bar_image("red", "top", 0)}
        write_parquet(tmp_path / "data" / f"{item_id}.parquet", [row])
    embeddings = embed_locally(base_model, prepare_locally(tmp_path / "data"))
    assert len(set(embeddings.dataset.items["pack"].to_pylist())) == 2
    images = ImageStore(publish_index(tmp_path / "indexes", embeddings), tmp_path / "tombstones.json")
    assert images.read_thumbnail("b", 16) == images.read_thumbnail("a", 16)
