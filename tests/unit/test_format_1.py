"""A workspace that version 0.1.0 wrote opens at a new path, and the stored and hashed names stay as they are."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from typer.testing import CliRunner

from crossray.data.settings import DataSettings
from crossray.index.settings import INDEX_PARAMETERS_SERIALIZER, IndexParameters
from crossray.inference.encoder import Encoder
from crossray.methods import METHODS
from crossray.model.spec import ImagePreprocessingSpec, ModelSpec, TokenHeadSpec, TowerSpec
from crossray.preprocessing.image import PatchResize, Resize
from crossray.registry.references import resolve_version
from crossray.serialization import RecordSerializer
from crossray.storage import hash_json, release_all_shared_locks
from crossray.training.checkpoint import get_stored_tensor_name
from crossray.training.settings import TrainingSettings
from crossray.workspace import Workspace
from crossray_jobs.cli import app
from crossray_jobs.settings_loading import load_settings
from helpers.stages import build_split_loader, build_trainer

# Computed with version 0.1.0.
STORED_NAMES = json.loads((Path(__file__).parents[1] / "fixtures" / "format_1_names.json").read_text())


def invoke_cli(*arguments):
    """Run a command in this process, and return its JSON output."""
    result = CliRunner().invoke(app, [*arguments, "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(autouse=True)
def _protect_test_process(monkeypatch):
    """Keep a command from taking over the signal handlers and the exit of the test process."""
    monkeypatch.setattr("crossray_jobs.cli.lifecycle._reduce_gc_overhead", lambda: None)
    monkeypatch.setattr("crossray_jobs.cli.lifecycle._set_stop_signal_handler", lambda _: None)


def test_hits_history_and_tombstones_are_unchanged(format_1):
    assert invoke_cli("status", "shop") == format_1["status"]
    for search in format_1["searches"]:
        result = invoke_cli(*search["arguments"])
        assert result["release"] == search["release"]
        assert result["hits"] == [{**hit, "score": pytest.approx(hit["score"], abs=1e-4)} for hit in search["hits"]]
    assert invoke_cli("restore", "shop", "pair")["restored"] == 2
    assert invoke_cli("rollback", "shop")["champion"] == 1


def test_nothing_is_trained_or_embedded_again_even_after_gc(format_1, monkeypatch):
    invoke_cli("restore", "shop", "red-top-0", "pair")  # the versions were trained before these were removed
    release_all_shared_locks()
    assert any(entry["folder"].startswith("cache/hidden-") for entry in invoke_cli("gc")["folders"])
    monkeypatch.setattr(Encoder, "encode_rows", lambda *_: pytest.fail("an input was embedded again"))
    for version, method in enumerate(("contrastive", "late"), 1):
        assert invoke_cli(*format_1["commands"][method])["version"] == version
        result = invoke_cli("index", f"shop/{version}", "data.parquet")
        assert (result["embedded"], result["snapshot"]) == (0, 1)
        assert invoke_cli("embed", f"shop/{version}", "data.parquet", "out", "--set=precision=fp32")["items"] == 120


def test_model_manifest_is_rewritten_byte_for_byte(format_1, tmp_path):
    directory = resolve_version(Workspace.current(), "shop/2").directory
    ModelSpec.from_directory(directory).write_manifest(tmp_path)
    assert (tmp_path / "crossray.json").read_bytes() == (directory / "crossray.json").read_bytes()


@pytest.mark.parametrize("method", METHODS)
def test_run_keys_and_checkpoint_tensor_names_are_unchanged(method, base_model, dataset):
    settings = load_settings(None, [f"method={method}", "towers.text=bigru"])
    assert hash_json(settings.serialize_run_settings(), settings.towers.serialize()) == STORED_NAMES["run_keys"][method]
    trainer = build_trainer(base_model, build_split_loader(base_model, dataset.select_training_items()), method=method)
    tensor_names = {*trainer.trainable_parameters, *trainer.method.state_dict(prefix="method.")}
    stored_names = [get_stored_tensor_name(trainer.root_module, name) for name in tensor_names]
    assert sorted(name for name in stored_names if ".backbone." not in name) == STORED_NAMES["tensors"][method]


def test_cache_and_shard_keys_are_unchanged():
    for name, resize in {"plain": Resize(8, 8, 2, 9), "patches": PatchResize(8, 32, 2, patch=8)}.items():
        preprocessing = ImagePreprocessingSpec(resize, [0.5], [0.25])
        tower = TowerSpec("family", 2, 4, 6, 8, preprocessing, token_head=TokenHeadSpec(4, 2, True))
        assert tower.compute_cache_key("fp32") == STORED_NAMES["cache_keys"][name]
    expected_parameters = {"recall": 0.95, "exact_up_to": 20_000, "shard_vectors": 4_000_000}
    assert INDEX_PARAMETERS_SERIALIZER.serialize(IndexParameters()) == expected_parameters
    assert DataSettings(rescan=True, max_reject_rate=1).serialize() == DataSettings().serialize()


def test_new_setting_changes_a_hash_only_when_it_is_set():
    @dataclass(frozen=True)
    class ExtendedSettings(TrainingSettings):
        new_setting: int = 0

    assert ExtendedSettings().serialize() == TrainingSettings().serialize()
    assert ExtendedSettings(new_setting=1).serialize() == {**TrainingSettings().serialize(), "new_setting": 1}


def test_field_without_a_stored_key_is_an_error():
    @dataclass(frozen=True)
    class Record:
        item_count: int
        shard_count: int

    with pytest.raises(TypeError, match="shard_count"):
        RecordSerializer(Record, items="item_count")
