"""The files and commands of docs/tutorial.md, with a tiny base model in place of the pretrained one."""

import csv
import json
import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from helpers.cli_process import CliProcess, find_free_port

pytestmark = pytest.mark.slow

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
# The tutorial introduces each file with "`NAME`:", and starts each command with "$ ".
FILE_PATTERN = re.compile(r"`([\w.]+)`:\n\n```(?:python|yaml)\n(.*?)```", re.DOTALL)
COMMAND_PATTERN = re.compile(r"^\$ (.+)", re.MULTILINE)
# Random weights need more and larger steps than pretrained ones.
TINY_MODEL_TRAINING = {"epochs": 12, "patience": 12, "learning_rate": 3e-3}


def use_tiny_base(directory: Path, siglip_checkpoint: Path) -> None:
    """Make `directory`'s job file train a copy of `siglip_checkpoint` whose tokenizer knows the catalog's words."""
    checkpoint = shutil.copytree(siglip_checkpoint, directory / "checkpoint")
    with (directory / "products.csv").open() as csv_file:
        catalog_words = sorted({word for row in csv.DictReader(csv_file) for word in row["title"].lower().split()})
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    replaceable_words = [word for word in vocabulary if word.isalnum()]
    for index, word in enumerate(catalog_words):
        vocabulary[word] = vocabulary.pop(replaceable_words[index])
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))

    job = yaml.safe_load((directory / "job.yaml").read_text())
    job["training"] |= {"base": str(checkpoint), **TINY_MODEL_TRAINING}
    (directory / "job.yaml").write_text(yaml.safe_dump(job))


@pytest.mark.timeout(900)
def test_tutorial_promotes_two_versions_and_rolls_back_while_serving(tmp_path, siglip_checkpoint):
    for name, content in FILE_PATTERN.findall(TUTORIAL):
        (tmp_path / name).write_text(content)
    port = find_free_port()
    variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    service, champion, served_versions = None, None, []

    def start_command(argv):
        return CliProcess(tmp_path, argv_prefix=argv, json_output=False, **variables)

    def is_champion_served():
        try:
            response = httpx.post(f"http://127.0.0.1:{port}/v1/search", json={"text": "rug"}, trust_env=False)
        except httpx.TransportError:
            return False
        return response.is_success and response.json()["release"]["version"] == champion

    with ExitStack() as exit_stack:
        for command_line in COMMAND_PATTERN.findall(TUTORIAL):
            argv = shlex.split(command_line.replace("127.0.0.1:8000", f"127.0.0.1:{port}"))
            if argv[:2] == ["crossray", "serve"]:
                service = exit_stack.enter_context(start_command([*argv, "--port", str(port)]))
                continue
            if argv[0] == "curl":
                service.wait_until(is_champion_served)
            with start_command(argv) as command:
                command.wait_for_exit()

            if argv[0] == "python":
                use_tiny_base(tmp_path, siglip_checkpoint)
            elif argv[0] == "curl":
                response_body = command.read_result()
                assert response_body["hits"], command_line
                served_versions.append(response_body["release"]["version"])
            elif argv[1] == "promote":
                champion = int(argv[2].partition("/")[2])
            elif argv[1] == "rollback":
                champion -= 1
        service.process.terminate()
        service.wait_for_exit()
    assert served_versions == [1, 2, 1]
