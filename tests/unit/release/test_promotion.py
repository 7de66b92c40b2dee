"""`promote` and `rollback`, and the promotion log that they write. No service runs."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from crossray.errors import PromotionRejectedError, UserError
from crossray.registry.client import get_mlflow_client
from crossray.registry.references import resolve_version
from helpers.synthetic_data import COLORS, draw_bar_image, generate_bar_rows
from helpers.workspace import ROWS


def test_gate_accepts_a_better_model_and_rejects_a_worse_one(harness, base_model, fine_tuned_model):
    assert harness.promote(harness.register_version(base_model)) == {"name": "shop", "champion": 1}
    report = harness.promote(harness.register_version(fine_tuned_model))
    assert (report["champion"], report["items"]) == (2, 24)
    assert 0 < report["interval"][0] < report["gain"] < report["interval"][1]
    assert {comparison["value"] for comparison in report["slices"]} == set(COLORS)
    with pytest.raises(PromotionRejectedError, match=r"worse than shop/2: mean recall .* interval") as rejection:
        harness.promote("shop/1")
    assert (rejection.value.report["champion"], rejection.value.report["gain"]) == (2, -report["gain"])
    assert harness.promote("shop/1", force=True)["champion"] == 1

    assert [harness("rollback", "shop")["champion"] for _ in range(2)] == [2, 1]
    with pytest.raises(UserError, match="no earlier champion"):
        harness("rollback", "shop")
    actions = [action for action, _ in harness.list_history()]
    assert actions == ["promoted", "promoted", "refused", "forced", "rolled back", "rolled back"]
    record = harness("status", "shop")["history"][1]
    assert record["who"] and record["when"] and record["figures"]["gain"] == report["gain"]


def test_first_fine_tuned_version_is_compared_with_its_base_on_held_out_items(harness, fine_tuned_model):
    version = harness.register_version(fine_tuned_model)
    with pytest.raises(PromotionRejectedError, match=r"has 24 held-out items .* gate\.min_items=25"):
        harness.promote(version, sets=["min_items=25"])
    training_rows = [row for row in generate_bar_rows() if row["split"] != "test"][:99]
    with pytest.raises(PromotionRejectedError, match="has 0 held-out items"):
        harness.promote(version, sets=[f"gate.data={harness.write_rows(training_rows)}"])
    assert harness.promote(version)["baseline"] == "the untuned base"


def test_regression_dataset_rejects_a_model_that_is_better_overall(harness, base_model, fine_tuned_model, tmp_path):
    harness.promote(harness.register_version(base_model))
    version = harness.register_version(fine_tuned_model)
    unseen_rows = [
        {**row, "image": draw_bar_image(*row["id"].split("-")[:2], 5000 + index)}
        for index, row in enumerate(generate_bar_rows(4))
    ]
    # With mismatched captions, an untrained model is at chance level and a trained model is below it.
    mismatched_rows = [
        {**row, "captions": unseen_rows[(index + 52) % len(unseen_rows)]["captions"], "label": "odd"}
        for index, row in enumerate(unseen_rows)
    ]
    job_file = tmp_path / "job.yaml"
    job_file.write_text(f"gate:\n  guards: [{{data: {harness.write_rows(mismatched_rows)}, margin: 0.5}}]")
    with pytest.raises(PromotionRejectedError, match=r"worse on the .*\.parquet") as rejection:
        harness.promote(version, config=job_file)
    assert rejection.value.report["gain"] > 0


def test_force_overrides_neither_a_missing_index_nor_wrong_golden_vectors(harness, base_model, fine_tuned_model):
    version = harness.register_version(fine_tuned_model, indexed=False)
    with pytest.raises(PromotionRejectedError, match="no index"):
        harness.promote(version, force=True)
    harness("index", version, harness.data)
    next(harness.workspace.get_snapshots_directory("shop", 1).rglob("image.f32")).unlink()
    with pytest.raises(PromotionRejectedError, match="is incomplete"):
        harness.promote(version, force=True)
    assert harness("index", version, harness.data)["snapshot"] == 2
    shutil.copy(base_model / "text/model.safetensors", resolve_version(harness.workspace, version).directory / "text")
    with pytest.raises(PromotionRejectedError, match="golden vectors"):
        harness.promote(version, force=True)
    assert harness("status", "shop")["champion"] is None


def test_concurrent_promotions_and_an_alias_move_in_mlflow_form_one_history(harness, base_model):
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(harness.promote, [harness.register_version(base_model) for _ in range(3)]))
    status = harness("status", "shop")
    champions = [record["version"] for record in status["history"]]
    assert [record["previous"] for record in status["history"]] == [None, *champions[:2]]
    assert (sorted(champions), status["champion"]) == ([1, 2, 3], champions[2])
    get_mlflow_client(harness.workspace).set_registered_model_alias("shop", "champion", str(champions[0]))
    assert harness("rollback", "shop")["champion"] == champions[2]
    assert harness.list_history()[3:] == [("moved in MLflow", champions[0]), ("rolled back", champions[2])]


@pytest.mark.parametrize(
    ("failing_method", "expected_champion"), [("set_registered_model_alias", 1), ("set_terminated", 2)]
)
def test_interrupted_promotion_counts_only_if_the_alias_moved(
    harness, base_model, monkeypatch, failing_method, expected_champion
):
    harness.promote(harness.register_version(base_model))
    version = harness.register_version(base_model)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(get_mlflow_client(harness.workspace), failing_method, lambda *_: 1 / 0)
        harness.promote(version)
    assert harness("status", "shop")["champion"] == expected_champion
    assert harness.list_history()[-1] == ("promoted", expected_champion)
    harness.promote(version)
    assert harness.list_history() == [("promoted", 1), ("promoted", 2)]


def test_promotion_and_rollback_refresh_a_stale_index(harness, base_model, fine_tuned_model):
    harness.promote(harness.register_version(base_model))
    candidate = harness.register_version(fine_tuned_model)
    harness("index", "shop/1", harness.write_rows(ROWS[1:]), sets=["index.attributes=price"])
    harness.promote(candidate)
    assert harness.list_served_ids('{"price": {"lt": 2}}') == {"red-top-1"}
    harness("index", "shop", harness.write_rows([*ROWS[2:], {**ROWS[0], "id": "new"}]))
    harness("rollback", "shop")
    assert harness.list_served_ids('{"price": {"lt": 2}}') == {"new"}
    harness("index", "shop", harness.data)
    get_mlflow_client(harness.workspace).set_registered_model_alias("shop", "champion", "2")
    harness.promote(candidate)
    assert harness.list_served_ids('{"price": {"lt": 1}}') == {"red-top-0"}


def test_candidate_that_lacks_served_items_or_attributes_is_rejected(harness, base_model):
    harness.promote(harness.register_version(base_model))
    version = harness.register_version(base_model, indexed=False)
    harness("index", version, harness.write_rows(ROWS[:9]))
    with pytest.raises(PromotionRejectedError, match="63 of the 72"):
        harness.promote(version, force=True)
    harness("index", "shop", harness.data, sets=["index.attributes=price", "shard_vectors=99"])
    assert harness("index", version, harness.data, sets=["index.attributes=none"])["shards"] == 3
    with pytest.raises(PromotionRejectedError, match="lose the attribute 'price'"):
        harness.promote(version)
    harness("index", "shop", harness.write_rows(ROWS[1:]))
    assert harness.list_served_ids('{"price": 1}') == {"red-top-1"}
