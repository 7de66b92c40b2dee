"""Changes to the items of a release: index refreshes, `remove` and `restore`. No service runs."""

import time

import pytest

from crossray.errors import UserError
from crossray.inference.encoder import Encoder
from crossray.registry.references import resolve_version
from crossray_jobs.pipelines.index import refresh_snapshot
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from crossray_jobs.pipelines.remove import exclude_removed_items
from helpers.synthetic_data import draw_bar_image, generate_bar_rows
from helpers.workspace import ROWS


def test_refresh_embeds_only_changed_items(harness, base_model, monkeypatch):
    batch_sizes, encode_rows = [], Encoder.encode_rows

    def record_batch_size(encoder, modality, rows, *arguments, **options):
        batch_sizes.append(len(rows))
        return encode_rows(encoder, modality, rows, *arguments, **options)

    version = harness.register_version(base_model)
    harness.promote(version)
    monkeypatch.setattr(Encoder, "encode_rows", record_batch_size)
    rows = [{**row, "price": row["price"] + 100} for row in ROWS]
    result = harness("index", version, harness.write_rows(rows), sets=["index.attributes=Price"])
    assert result["embedded"] == sum(batch_sizes) == 0
    vector_files = harness.workspace.get_snapshots_directory("shop", 1).rglob("image.f32")
    assert [file.stat().st_nlink for file in vector_files] == [2, 2]

    rows[0]["image"] = draw_bar_image("red", "top", 777)
    result = harness("index", version, harness.write_rows(rows[:-1]))
    assert (result["embedded"], result["reused"], result["removed"], batch_sizes) == (1, 70, 1, [1])
    assert harness.list_served_ids('{"Price": {"lt": 102}}') == {"red-top-0", "red-top-1"}


def test_rejected_refresh_publishes_no_snapshot(harness, base_model):
    version, earlier_time = harness.register_version(base_model), time.time()
    harness("index", version, harness.data, sets=["index.attributes=price"])
    for rows, message in [
        (ROWS[:64], "8 of the 72 indexed items would be dropped.*--allow-drop"),
        ([{**row, "price": "free"} for row in ROWS], "was number and is now text"),
        (generate_bar_rows(3), "No item has the attribute 'price'"),
    ]:
        with pytest.raises(UserError, match=message):
            harness("index", version, harness.write_rows(rows))
    context = harness.create_context()
    older_dataset = load_or_prepare_dataset(context, harness.write_rows(ROWS[1:]))
    resolved_version = resolve_version(harness.workspace, version)
    with pytest.raises(UserError, match="newer data"):
        refresh_snapshot(context, resolved_version, older_dataset, earlier_time)
    assert harness("index", version, harness.write_rows(ROWS[:64]), sets=["max_drop=1"])["snapshot"] == 3


def test_only_restore_brings_a_removed_item_back(harness, base_model, fine_tuned_model):
    harness.promote(harness.register_version(base_model))
    all_ids, removed_ids = harness.list_served_ids(), {"red-top-0", "red-top-1", "red-top-2", "blue-left-2"}
    with pytest.raises(UserError, match="'absent'; nothing was removed"):
        harness("remove", "shop", ["red-top", "absent"])
    assert harness.list_served_ids() == all_ids
    assert harness("remove", "shop", ["red-top", "blue-left-2"])["removed"] == 4
    harness("index", "shop", harness.write_rows([{**row, "group": None} for row in ROWS]))
    harness.promote(harness.register_version(fine_tuned_model))
    assert harness.list_served_ids() == all_ids - removed_ids

    full_dataset = load_or_prepare_dataset(harness.create_context(), harness.data)
    training_dataset = exclude_removed_items(harness.workspace, "shop", full_dataset)
    assert set(training_dataset.items["id"].to_pylist()) == all_ids - removed_ids
    assert training_dataset.summary.fingerprint != full_dataset.summary.fingerprint

    for key, message in (("red-top-1", "restore 'red-top'"), ("blue-left-1", "No removed item")):
        with pytest.raises(UserError, match=message):
            harness("restore", "shop", [key])
    assert harness("restore", "shop", ["red-top"])["restored"] == 3
    assert harness.list_served_ids() == all_ids - {"blue-left-2"}
