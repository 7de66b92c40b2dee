import math
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

from crossray.errors import UserError
from crossray.settings import setting, validate_settings
from crossray_jobs.settings_loading import load_settings
from helpers.docs import PROJECT_ROOT
from helpers.stages import build_split_loader, build_trainer, iterate_batches


def test_options_override_assignments_which_override_the_file(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text("training:\n  epochs: 7\n  batch_size: 8\n  learning_rate: 1e-3\nserving:\n")
    settings = load_settings(file, ["batch_size=16", "training.epochs=8", "data.id_column=007"], {"epochs": 0})
    assert (settings.training.epochs, settings.training.batch_size, settings.training.learning_rate) == (0, 16, 0.001)
    assert settings.data.id_column == "007"


@pytest.mark.parametrize(
    "source",
    [
        {"training": {"batch_size": 8, "base": Path("base")}, "methods": {"contrastive": {"scale": 30}}},
        {"training.batch_size": 8, "training.base": "base", "methods.contrastive.scale": 30},
        {"batch_size": 8, "training": {"base": "base"}, "methods.contrastive": {"scale": 30}},
    ],
)
def test_dictionary_can_be_nested_or_dotted(source):
    settings = load_settings(source)
    assert (settings.training.batch_size, settings.training.base) == (8, "base")
    assert settings.get_method_settings("contrastive").scale == 30


def test_job_file_overrides_only_the_defaults_that_it_names(tmp_path):
    (tmp_path / "job.yaml").write_text("training: {epochs: 7}")
    settings = load_settings(tmp_path / "job.yaml", defaults={"training": {"epochs": 1, "seed": 5}})
    assert (settings.training.epochs, settings.training.seed) == (7, 5)


def test_loading_does_not_modify_its_source():
    source = {"methods": {"contrastive": {"scale": 30}}, "training": {"epochs": 1}}
    load_settings(source, ["methods.contrastive.scale=5"], {"epochs": 2})
    assert source == {"methods": {"contrastive": {"scale": 30}}, "training": {"epochs": 1}}


def test_settings_object_is_loaded_unchanged():
    settings = load_settings({"gate.guards": [{"data": "a", "margin": 2}], "training.method": {"late": 1, "mutual": 2}})
    assert load_settings(settings) == settings


@pytest.mark.parametrize(("allow_drop", "max_drop"), [(None, 0.1), (False, 0.1), (True, 1)])
def test_allow_drop_sets_max_drop(allow_drop, max_drop):
    assert load_settings(options={"allow_drop": allow_drop}).index.max_drop == max_drop


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("training.epoch=2", "no setting training.epoch; there are: base"),
        ("nothing=2", "no setting nothing; there are: data"),
        ("epochs", "section.key=value"),
        ("epochs=many", "training.epochs.*'many'"),
        ("batch_size=1", "training.batch_size must be at least 2, not 1"),
        ("learning_rate=nan", "at least 0"),
        ("workers=0", "resources.workers"),
        ("port=70000", "serving.port must be at least 1 and at most 65535, not 70000"),
        ("methods.contrastive.temperature=1", "no setting methods.contrastive.temperature; there are: scale"),
        ("methods.other.scale=1", "no method 'other'"),
    ],
)
def test_invalid_setting_is_named(assignment, message):
    with pytest.raises(UserError, match=message):
        load_settings(None, [assignment])


@pytest.mark.parametrize("value", [0, 1.5, math.nan])
def test_value_outside_its_bounds_is_rejected(value):
    @dataclass(frozen=True)
    class Settings:
        fraction: float = setting(1, "A fraction.", above=0, maximum=1)

    validate_settings(Settings(), "section")
    with pytest.raises(UserError, match=r"section\.fraction must be .*above 0"):
        validate_settings(Settings(value), "section")


def test_name_that_a_method_shares_with_the_gate_needs_its_section():
    assert load_settings(None, ["margin=0.3"]).gate.margin == 0.3
    with pytest.raises(UserError, match=r"gate\.margin or methods\.selective\.margin"):
        load_settings(None, ["margin=0.3"], {"method": "selective"})
    with pytest.raises(UserError, match=r"gate\.margin or methods\.selective\.margin"):
        load_settings({"margin": 0.3, "method": "selective"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("training: {epochs: 1}\ngate: {margin: 1}\ntraining: {seed: 2}\n", "'training' is on lines 1 and 3"),
        ("training:\n  epochs: 1\n  epochs: 2\n", "'epochs' is on lines 2 and 3"),
    ],
)
def test_repeated_key_is_rejected(tmp_path, content, message):
    (tmp_path / "job.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        load_settings(tmp_path / "job.yaml")


@pytest.mark.parametrize("recipe", sorted(PROJECT_ROOT.glob("jobs/recipes/*.yaml")), ids=lambda file: file.name)
def test_recipe_trains_one_step(recipe, base_model, dataset):
    """The step runs on the tiny base model, even if the recipe names other towers."""
    settings, loader = load_settings(recipe), build_split_loader(base_model, dataset.select_training_items())
    trainer = build_trainer(base_model, loader, options=settings.get_method_options(), **asdict(settings.training))
    assert settings != load_settings()
    assert 0 < trainer.run_step(next(iterate_batches(trainer, loader)))["gradient_norm"] < math.inf
