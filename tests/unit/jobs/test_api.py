"""The Python API in this process, on data that is too small for it to start Ray."""

import ast
import inspect
import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

import crossray_jobs
from crossray.errors import PromotionRejectedError, UserError
from helpers.synthetic_data import generate_bar_rows
from helpers.workspace import ROWS


def test_runtime_exports_match_the_type_checker_imports():
    statements = ast.walk(ast.parse(inspect.getsource(crossray_jobs)))
    imports = {
        alias.asname: node.module for node in statements if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    del imports[None]
    assert {name: getattr(crossray_jobs, name).__module__ for name in crossray_jobs.__all__} == imports


def test_importing_the_package_and_the_command_line_loads_no_heavy_library():
    program = "import sys, crossray_jobs.cli; print({'mlflow', 'numpy', 'pyarrow', 'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_pipelines_return_typed_results_for_a_table(harness, base_model, fine_tuned_model, tmp_path):
    table = pa.Table.from_pylist(ROWS)
    with harness.use_fake_session():
        trained = crossray_jobs.train_model(table, name="shop", base=base_model, epochs=0)
        indexed = crossray_jobs.build_index(trained.reference, table, attributes=["price"])
        promoted = crossray_jobs.promote_version(trained.reference)
        evaluated = crossray_jobs.evaluate_model(fine_tuned_model, table, split="all")
        compared = crossray_jobs.compare_models(["shop/1", fine_tuned_model], table, split="all")
        audited = crossray_jobs.audit_dataset(fine_tuned_model, table, top=2)
        removed = crossray_jobs.remove_items("shop", ROWS[-1]["id"])
        embedded = crossray_jobs.embed_dataset("shop/1", table, tmp_path / "vectors")
        restored = crossray_jobs.restore_items("shop", [ROWS[-1]["id"]])
        searched = crossray_jobs.search_index("shop", image=ROWS[5]["image"], k=1, filter={"price": 5})
        status = crossray_jobs.get_status("shop")
    assert (trained.version, indexed.items, promoted.champion, status.champion) == (1, len(ROWS), 1, 1)
    assert compared.models[1].mean_recall == evaluated.mean_recall > compared.models[0].mean_recall
    assert evaluated.text_to_image.r1 == compared.models[1].text_to_image[0]
    assert audited.pairs == pq.read_table(audited.out).num_rows == evaluated.captions
    assert (removed.removed, embedded.removed, restored.restored) == (1, 1, 1)
    assert pq.read_table(tmp_path / "vectors").num_rows == len(ROWS) - 1
    assert (searched.hits[0].id, searched.hits[0].score) == (ROWS[5]["id"], pytest.approx(1, abs=1e-4))
    results = [trained, indexed, promoted, evaluated, compared, audited, removed, embedded, searched, status]
    serialized = json.loads(json.dumps([result.to_dict() for result in results]))
    assert serialized[2] == {"name": "shop", "champion": 1}
    assert set(serialized[3]["image_to_text"]) == {"r1", "r5", "r10"}
    assert serialized[-1]["versions"][0]["test_mean_recall"] is None


def test_gate_evaluates_on_a_table(harness, base_model, fine_tuned_model):
    harness.promote(harness.register_version(fine_tuned_model), force=True)
    candidate = harness.register_version(base_model)
    with harness.use_fake_session(), pytest.raises(PromotionRejectedError) as rejection:
        crossray_jobs.promote_version(candidate, data=pa.Table.from_pylist(generate_bar_rows()))
    assert rejection.value.report["gain"] < 0
    assert rejection.value.report["items"] >= 20


def test_concurrent_calls_print_nothing_and_restore_the_environment(harness, monkeypatch, capfd, caplog):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    environment = dict(os.environ)
    tables = [pa.Table.from_pylist(ROWS[:count]) for count in (5, 6, 7)]
    with caplog.at_level(logging.INFO, "crossray_jobs"), ThreadPoolExecutor() as executor:
        assert [result.items for result in executor.map(crossray_jobs.prepare_dataset, tables)] == [5, 6, 7]
    assert dict(os.environ) == environment
    assert capfd.readouterr() == ("", "")
    assert "Dataset: 5 items" in caplog.text


def test_call_restores_the_log_levels_and_progress_bars_of_other_libraries(harness, siglip_checkpoint, caplog):
    transformers.logging.enable_progress_bar()
    with caplog.at_level(logging.DEBUG, "urllib3"):
        harness("run", harness.data, "shop", sets=[f"base={siglip_checkpoint}", "epochs=0"])
        assert logging.getLogger("urllib3").level == logging.DEBUG
    assert transformers.logging.is_progress_bar_enabled()


def test_option_of_another_function_is_rejected(harness):
    with pytest.raises(UserError, match=r"no option 'attributes'; its options are images.*epochs"):
        crossray_jobs.train_model(harness.data, name="shop", attributes=["price"])


def test_show_progress_prints_messages_only_inside_its_context(harness, capsys):
    with crossray_jobs.show_progress():
        crossray_jobs.prepare_dataset(harness.data)
    crossray_jobs.prepare_dataset(harness.data)
    assert capsys.readouterr().err.count(f"Dataset: {len(ROWS)} items") == 1
    assert logging.getLogger("crossray_jobs").handlers == []


def test_finished_call_does_not_protect_its_files_from_garbage_collection(harness):
    prepared = crossray_jobs.prepare_dataset(pa.Table.from_pylist(ROWS))
    deleted = [entry["folder"] for entry in crossray_jobs.collect_garbage().folders]
    assert sorted(name.split("/")[0] for name in deleted) == ["cache", "datasets"]
    assert not Path(prepared.folder).exists()
