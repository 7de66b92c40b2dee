"""Which items a removal applies to, and that they stay removed."""

import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossray.data.schema import IMAGE_HASH_COLUMN
from crossray.errors import ServiceUnavailableError, UserError
from crossray.index.tombstone_editor import edit_tombstones
from crossray.index.tombstones import Tombstones
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from crossray_jobs.pipelines.remove import exclude_removed_items
from helpers.stages import prepare_rows
from helpers.synthetic_data import draw_bar_image, write_parquet
from helpers.workspace import ROWS, WorkspaceHarness


def test_key_of_both_an_item_and_a_group_is_ambiguous(harness, base_model):
    harness.data = harness.write_rows([{**row, "id": index, "group": index // 4} for index, row in enumerate(ROWS)])
    harness.promote(harness.register_version(base_model))
    all_ids = harness.list_served_ids()
    with pytest.raises(UserError, match=r"'2' is ambiguous.*--item or --group"):
        harness("remove", "shop", ["2"])
    assert harness("remove", "shop", ["2"], True)["removed"] == 4
    assert all_ids - harness.list_served_ids() == {"8", "9", "10", "11"}
    assert harness("remove", "shop", ["2"], False, True)["removed"] == 1
    with pytest.raises(UserError, match="ambiguous"):
        harness("restore", "shop", ["2"])
    assert harness("restore", "shop", ["2"], True)["restored"] == 4
    assert all_ids - harness.list_served_ids() == {"2"}
    with pytest.raises(UserError, match="No group is named '70'"):
        harness("remove", "shop", ["70"], True)


def test_removed_image_stays_removed_under_a_new_id(harness, base_model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "crossray_jobs")
    renamed_row, copied_row = ROWS[9], ROWS[10]
    rows = [*ROWS, {**copied_row, "id": "copy"}]
    harness.data = harness.write_rows(rows)
    harness.promote(harness.register_version(base_model))
    result = harness("remove", "shop", [renamed_row["id"], copied_row["id"]])
    assert result["same_image"] == [{"id": "copy", "removed_id": copied_row["id"]}]

    new_rows = [{**row, "id": "renamed"} if row is renamed_row else row for row in rows if row is not copied_row]
    new_data = harness.write_rows(new_rows)
    new_dataset = load_or_prepare_dataset(harness.create_context(), new_data)
    assert len(exclude_removed_items(harness.workspace, "shop", new_dataset)) == len(new_rows) - 1
    assert harness("embed", "shop", new_data, str(tmp_path / "embeddings"))["removed"] == 1
    assert harness("index", "shop", new_data)["still_removed"] == 1
    assert "'renamed', have the image of a removed item" in caplog.text
    assert {"copy", "renamed"} & harness.list_served_ids() == {"copy"}
    assert set(pq.read_table(tmp_path / "embeddings")["id"].to_pylist()) == harness.list_served_ids()
    assert harness("status", "shop")["removed"] == 2

    for key in ("renamed", renamed_row["id"]):
        assert harness("restore", "shop", [key])["restored"] == 1
        assert harness("index", "shop", new_data)["still_removed"] == 0
        assert "renamed" in harness.list_served_ids()


def test_later_copy_and_replaced_image_are_removed_once_the_original_id_is_gone(harness, base_model):
    harness.promote(harness.register_version(base_model))
    harness("remove", "shop", [ROWS[-1]["id"], ROWS[-2]["id"]])
    copy_row, replaced_row = {**ROWS[-1], "id": "copy"}, {**ROWS[-2], "image": draw_bar_image("red", "top", 777)}
    with_original_ids = harness.write_rows([*ROWS[:-2], replaced_row, ROWS[-1], copy_row])
    assert harness("index", "shop", with_original_ids)["still_removed"] == 0
    without_original_ids = harness.write_rows([*ROWS[:-2], {**replaced_row, "id": "new"}, copy_row])
    assert harness("index", "shop", without_original_ids)["still_removed"] == 2
    assert len(harness.list_served_ids()) == len(ROWS) - 2


def test_removed_group_keeps_its_size_when_its_items_are_renamed(harness, base_model):
    harness.promote(harness.register_version(base_model))
    harness("remove", "shop", ["red-top"])
    renamed_rows = [{**row, "id": f"new-{row['id']}"} if row["group"] else row for row in ROWS]
    harness("index", "shop", harness.write_rows(renamed_rows))
    assert harness("status", "shop")["removed"] == harness("restore", "shop", ["red-top"])["restored"] == 3


def test_removal_stored_in_format_1_tracks_its_image(format_1, base_model, tmp_path):
    harness = WorkspaceHarness(tmp_path, base_model)
    rows = pq.read_table("data.parquet").drop_columns(["id", "group"]).to_pylist()
    data = write_parquet(tmp_path / "without_ids.parquet", rows)
    assert harness("index", "shop", str(data), sets=["max_drop=1"])["still_removed"] == 3
    assert len(harness.list_served_ids()) == len(rows) - 3


def test_search_fails_when_the_tombstones_file_disappears(harness, base_model):
    harness.promote(harness.register_version(base_model))
    harness("remove", "shop", ["red-top"])
    assert len(harness.list_served_ids()) == len(ROWS) - 3
    harness.workspace.get_tombstones_file("shop").unlink()
    with pytest.raises(ServiceUnavailableError, match="removed items cannot be read"):
        harness.list_served_ids()


@pytest.mark.parametrize(("old_image_count", "new_image_count", "key"), [(1, 2, None), (2, 1, None), (2, 1, "x")])
def test_removal_persists_when_an_id_gains_or_loses_an_image(tmp_path, old_image_count, new_image_count, key):
    """A `key` of None removes the first item by its full id, which has a `#hash` suffix if there are two images."""
    old_items, new_items = (
        prepare_rows(tmp_path, [{"id": "x", "image": row["image"]} for row in ROWS[:image_count]]).items
        for image_count in (old_image_count, new_image_count)
    )
    file = tmp_path / "tombstones.json"
    with edit_tombstones(file) as editor:
        editor.remove_keys([key or old_items["id"][0].as_py()], None, [old_items])
    assert Tombstones.from_file(file).compute_removed_mask(new_items).all()


def build_item_table(id_prefix, id_suffixes):
    """Return eight items whose images are always in the same order, with the ids `id_prefix-suffix`."""
    ids = [f"{id_prefix}-{suffix}" for suffix in id_suffixes]
    image_hashes = [f"{image_index:x}" * 32 for image_index in range(8)]
    return pa.table({"id": ids, "group": pa.nulls(8, pa.string()), IMAGE_HASH_COLUMN: image_hashes})


@given(st.lists(st.permutations(range(8)), min_size=1, max_size=4), st.sets(st.integers(0, 7), min_size=1))
def test_exactly_the_removed_images_are_hidden_after_any_renames(tmp_path_factory, renames, removed_rows):
    file, keys = tmp_path_factory.mktemp("tombstones") / "shop.json", [f"first-{row}" for row in removed_rows]
    with edit_tombstones(file) as editor:
        editor.remove_keys(keys, None, [build_item_table("first", range(8))])
    for generation, id_suffixes in enumerate(renames):
        items = build_item_table(generation, id_suffixes)
        with edit_tombstones(file) as editor:
            editor.track_images([items])
        assert set(Tombstones.from_file(file).compute_removed_mask(items).nonzero()[0]) == removed_rows
    with edit_tombstones(file) as editor:
        assert editor.restore_keys(keys, None) == len(keys)
    assert Tombstones.from_file(file).ids == []
