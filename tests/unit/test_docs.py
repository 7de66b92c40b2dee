"""The manual's examples run, its links resolve, and its tables match the code."""

import re
import runpy
from pathlib import Path

import pytest
import typer

import crossray_jobs
from crossray_jobs.cli import app
from crossray_jobs.settings import JobSettings
from crossray_jobs.settings_loading import load_settings
from helpers.docs import PAGES, PROJECT_ROOT, read_code_blocks
from helpers.stages import build_split_loader, build_trainer, iterate_batches
from helpers.synthetic_data import draw_bar_image


def list_anchors(page):
    """Return the anchor that GitHub gives each heading of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_model_examples_encode_an_image(harness, base_model, tmp_path, monkeypatch):
    import mlflow

    harness("run", harness.data, "photos", sets=[f"base={base_model}", "epochs=0"])
    monkeypatch.chdir(tmp_path)
    Path("photo.png").write_bytes(draw_bar_image("red", "top", 0))
    examples = read_code_blocks("python", "models.md")
    assert examples
    try:
        for code in examples:
            exec(code, variables := {})
            assert variables["image_vectors"].shape == (1, 32)
    finally:
        mlflow.set_tracking_uri(None)


def test_example_method_reduces_its_loss(base_model, dataset, tmp_path, monkeypatch):
    (tmp_path / "my_methods.py").write_text(*read_code_blocks("python", "methods.md"))
    monkeypatch.syspath_prepend(tmp_path)
    loader = build_split_loader(base_model, dataset.select_training_items())
    trainer = build_trainer(base_model, loader, method="my_methods:Sigmoid")
    losses = [trainer.run_step(batch)["loss"] for batch in iterate_batches(trainer, loader)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("content", read_code_blocks("yaml"), ids=lambda content: content.split()[0])
def test_example_job_file_is_valid(content, tmp_path):
    (tmp_path / "job.yaml").write_text(content)
    assert load_settings(tmp_path / "job.yaml") != JobSettings()


def test_settings_reference_is_up_to_date():
    generator = runpy.run_path(str(PROJECT_ROOT / "docs" / "update_settings.py"))
    assert generator["PAGE"].read_text() == generator["render_page"](), "Run `python docs/update_settings.py`."


def test_command_reference_lists_every_command():
    page = (PROJECT_ROOT / "docs" / "commands.md").read_text()
    assert set(re.findall(r"\| `crossray (\w+)", page)) == set(typer.main.get_command(app).commands)


def test_python_reference_lists_every_function():
    page = (PROJECT_ROOT / "docs" / "python.md").read_text()
    assert [name for name in crossray_jobs.__all__ if name.islower() and f"`{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken_links = []
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []
