"""When the `embed` and `index` pipelines build, validate, use and keep int8 graphs."""

import shutil

import pytest

import crossray
from crossray.errors import UserError
from crossray.evaluation import int8_validation
from crossray.inference import int8
from crossray.model import golden_vectors
from crossray_jobs.pipelines import batch_inference, engine_selection
from helpers import synthetic_data

pytestmark = pytest.mark.usefixtures("require_openvino")

FORCE_INT8 = ["precision=int8"]
# Enough distinct images and captions to validate both towers.
ROWS = [
    {**row, "captions": [*row["captions"], f"number {index}", f"bar {index}"]}
    for index, row in enumerate(synthetic_data.generate_bar_rows(4))
]


@pytest.fixture
def harness(harness, monkeypatch):
    """The usual harness, with `ROWS` as its data and every job running in this process."""
    monkeypatch.setattr(batch_inference, "_MAX_IN_PROCESS_IMAGES", 1000)
    # With so few pairs, a single query changes mean recall by more than the default limit.
    monkeypatch.setattr(int8_validation, "MAX_RECALL_LOSS", 100)
    harness.data = harness.write_rows(ROWS)
    return harness


@pytest.fixture
def run_embed(harness, fine_tuned_model, tmp_path):
    """A function that embeds `rows` with `model`, and returns the name of the engine that was used."""

    def embed_rows(rows=ROWS, model=fine_tuned_model, sets=()):
        return harness("embed", str(model), harness.write_rows(rows), str(tmp_path / "output"), sets=sets)["engine"]

    return embed_rows


def treat_every_job_as_long(monkeypatch):
    """Lower the job size at which `precision=auto` starts each step of the int8 validation."""
    for step in ("COSINE_CHECK", "RECALL_CHECK", "GRAPH_BUILD", "LARGER_RECALL_CHECK"):
        monkeypatch.setattr(engine_selection, f"_MIN_FLOPS_FOR_{step}", 1)


def list_graphs(harness):
    return sorted(harness.workspace.root.glob("engines/[0-9]*"))


def test_version_keeps_the_engine_of_its_first_index(harness, fine_tuned_model):
    fp32_version = harness.register_version(fine_tuned_model)
    int8_version = harness.register_version(fine_tuned_model, indexed=False)
    assert harness("index", int8_version, harness.data, sets=FORCE_INT8)["engine"] == "int8"
    new_row = {**ROWS[0], "id": "new", "image": synthetic_data.draw_bar_image("red", "top", 999)}
    extended_data = harness.write_rows([*ROWS, new_row])
    assert harness("index", fp32_version, extended_data, sets=FORCE_INT8)["engine"] == "fp32"
    refresh_result = harness("index", int8_version, extended_data, sets=["precision=fp32"])
    assert (refresh_result["engine"], refresh_result["embedded"]) == ("int8", 1)
    assert str(crossray.load(fp32_version, "cpu").engine) != "int8"
    assert str(crossray.load(int8_version, "cpu").engine) == "int8"


def test_short_job_builds_no_graphs_and_long_jobs_build_them_once(harness, run_embed, base_model, monkeypatch):
    assert run_embed(model=base_model) == "fp32"
    assert list_graphs(harness) == []
    treat_every_job_as_long(monkeypatch)
    assert run_embed() == "int8"
    built_graphs = list_graphs(harness)
    assert len(built_graphs) == 2
    assert run_embed(ROWS[1:]) == "int8"
    assert list_graphs(harness) == built_graphs


@pytest.mark.parametrize(("threshold", "impossible_value"), [("MIN_MEAN_COSINE", 1), ("MAX_RECALL_LOSS", -100)])
def test_graph_that_fails_validation_is_neither_used_nor_kept(
    harness, run_embed, monkeypatch, threshold, impossible_value
):
    monkeypatch.setattr(int8_validation, threshold, impossible_value)
    treat_every_job_as_long(monkeypatch)
    with pytest.raises(UserError, match="not accurate enough"):
        run_embed(sets=FORCE_INT8)
    assert run_embed() == "fp32"
    assert list_graphs(harness) == []


def test_forced_int8_is_rejected_with_too_few_inputs_to_validate(run_embed):
    with pytest.raises(UserError, match="56 images or 128 texts"):
        run_embed(ROWS[:5], sets=FORCE_INT8)


def test_text_tower_is_not_quantized_if_only_the_test_split_has_captions(harness, run_embed):
    captions = [f"number {index}" for index in range(200)]
    rows = [{**row, "captions": captions if row["split"] == "test" else []} for row in ROWS]
    assert run_embed(rows, sets=FORCE_INT8) == "int8"
    assert len(list_graphs(harness)) == 1


def test_version_indexed_in_fp32_embeds_in_fp32_even_in_a_long_job(harness, run_embed, fine_tuned_model, monkeypatch):
    version = harness.register_version(fine_tuned_model, indexed=False)
    harness("index", version, harness.write_rows(ROWS[:5]))
    treat_every_job_as_long(monkeypatch)
    assert run_embed(model=version) == "fp32"


@pytest.mark.parametrize("fault", ["golden_vectors", "exception"])
def test_validation_error_falls_back_to_fp32(harness, run_embed, monkeypatch, fault):
    treat_every_job_as_long(monkeypatch)
    if fault == "golden_vectors":
        monkeypatch.setitem(golden_vectors._MIN_COSINE, "int8", 2)
    else:
        monkeypatch.delattr(int8, "build_int8_graph")
    assert run_embed() == "fp32"
    assert list_graphs(harness) == []


def test_index_with_a_missing_graph_reports_it_and_can_be_rebuilt(harness, fine_tuned_model):
    version = harness.register_version(fine_tuned_model, indexed=False)
    harness("index", version, harness.data, sets=FORCE_INT8)
    shutil.rmtree(list_graphs(harness)[0])
    with pytest.raises(UserError, match="engine is missing"):
        harness.search(version)
    assert harness("index", version, harness.data)["engine"] == "fp32"
    assert len(harness.search(version)) == len(ROWS)
