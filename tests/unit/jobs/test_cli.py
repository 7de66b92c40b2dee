"""The command line's help and output."""

import io
import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from crossray.progress import track_progress
from crossray_jobs import show_progress
from crossray_jobs.cli import app
from crossray_jobs.cli.options import format_data_options
from crossray_jobs.cli.output import ResultWriter

COMMANDS = typer.main.get_command(app).commands


def test_help_lists_every_command_in_a_section():
    output = CliRunner().invoke(app, ["--help"]).output
    sections = dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", output, re.MULTILINE))
    assert list(sections) == ["Options", "Get started", "Data and models", "Releases", "Search", "Clusters"]
    assert "rollback" in sections["Releases"]
    assert all(f"\n  {name} " in output for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses(name):
    example = CliRunner().invoke(app, [name, "--help"]).output.partition("Example:")[2]
    program, command_name, *arguments = shlex.split(example)
    assert (program, command_name) == ("crossray", name)
    assert COMMANDS[name].make_context(name, arguments).args == []


def test_suggested_command_repeats_the_data_options():
    data_arguments = ["--config", "job.yaml", "--set", "data.layout=pictures", "--id-column", "sku"]
    arguments = ["rows.csv", "--name", "shop", "--epochs", "1", "--set", "batch_size=8", "--rescan", *data_arguments]
    assert format_data_options(COMMANDS["train"].make_context("train", arguments).obj) == data_arguments


def test_piped_table_has_one_line_per_row(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    caption, stream = "a long caption " * 30 + "ends", io.StringIO()
    hits = [{"id": "x" * 100, "text": caption}, {"id": "b", "text": "[red]two\nlines\x1b[2J"}]
    ResultWriter(stream, as_json=False).write_result({"hits": hits})
    header, first_row, second_row = stream.getvalue().splitlines()
    assert header.split() == ["id", "text"]
    assert first_row.split(maxsplit=1) == ["x" * 100, caption]
    assert second_row.rstrip().endswith("[red]two lines [2J")


def test_text_output_rounds_scores_but_not_attributes():
    stream = io.StringIO()
    result = {"interval": (0.0, 12.345), "spread": 1.5, "hits": [{"score": 0.12345, "attributes": {"weight": 0.0004}}]}
    ResultWriter(stream, as_json=False).write_result(result)
    assert " ".join(stream.getvalue().split()) == "interval: 0.00 / 12.35 score attributes 0.123 weight 0.0004"


def test_progress_bar_shows_its_unit_and_detail(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress(), track_progress("Training", 1200, "steps") as report_progress:
        report_progress(300, "loss 0.42")
    output = capsys.readouterr().err
    assert "300/1,200 steps" in output
    assert "loss 0.42" in output
