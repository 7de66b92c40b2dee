"""Crossray installed outside the checkout, from a wheel and from a Git URL."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import httpx
import pytest
import ray

from helpers import synthetic_data
from helpers.cli_process import CliProcess, find_free_port, run_cli

REPOSITORY_ROOT = Path(__file__).parents[2]
PACKAGE_PATHS = ("platform/crossray", "cluster/crossray_cluster", "jobs/crossray_jobs", "serve/crossray_serve")
PACKAGED_SUFFIXES = (".py", ".html", ".css", ".js")


def copy_project(output_directory: Path) -> Path:
    """Copy what a build needs to `output_directory`, so that the build writes nothing into the checkout."""
    for path in PACKAGE_PATHS:
        shutil.copytree(REPOSITORY_ROOT / path, output_directory / path, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY_ROOT / name, output_directory)
    return output_directory


def list_package_files(package_directories) -> set[str]:
    """Return the modules and web page files in `package_directories`, as their paths in a wheel."""
    return {
        path.relative_to(directory.parent).as_posix()
        for directory in package_directories
        for path in directory.rglob("*")
        if path.suffix in PACKAGED_SUFFIXES
    }


def install_crossray(requirement: str, environment_directory: Path) -> list[str]:
    """Install `requirement` into a new virtual environment, and return the argv of its `crossray` script.

    The environment reads this one's dependencies through a .pth file. Python does not process the .pth files of a
    directory that was added that way, so the editable install of the checkout stays invisible.
    """
    venv.create(environment_directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment_directory)}))
    (site_packages / "dependencies.pth").write_text(str(Path(ray.__file__).parents[1]))
    pip_options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    python = environment_directory / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", *pip_options, requirement], cwd=environment_directory, check=True)

    expected_files = list_package_files(REPOSITORY_ROOT / path for path in PACKAGE_PATHS)
    assert list_package_files(site_packages.glob("crossray*")) == expected_files
    return [str(environment_directory / "bin" / "crossray")]


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    project_directory = copy_project(tmp_path_factory.mktemp("project"))
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=project_directory, check=True)
    return next(project_directory.glob("dist/*.whl"))


@pytest.fixture
def git_url(tmp_path_factory):
    repository = copy_project(tmp_path_factory.mktemp("repository"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "--all"], ["commit", "--message=Add the project"]):
        subprocess.run([*git, *arguments], cwd=repository, check=True)
    return f"git+{repository.as_uri()}"


def test_wheel_contains_every_module_and_the_search_page(wheel_path):
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel_files = {name for name in wheel.namelist() if name.endswith(PACKAGED_SUFFIXES)}
    assert wheel_files == list_package_files(REPOSITORY_ROOT / path for path in PACKAGE_PATHS)


@pytest.mark.slow
def test_run_from_a_wheel_serves_uncaptioned_images_behind_an_api_key(wheel_path, siglip_checkpoint, tmp_path):
    argv_prefix = install_crossray(str(wheel_path), tmp_path / "venv")
    rows = [{"image": row["image"]} for row in synthetic_data.generate_bar_rows(1)]
    data_path = synthetic_data.write_parquet(tmp_path / "images.parquet", rows)
    training_arguments = [data_path, "--name", "photos", "--base", siglip_checkpoint]
    run_arguments = ["run", *training_arguments, "--port", find_free_port()]

    with CliProcess(tmp_path, *run_arguments, argv_prefix=argv_prefix, CROSSRAY_API_KEY="correct") as service:
        with httpx.Client(base_url=service.read_result()["url"], trust_env=False, timeout=60) as client:
            assert client.get("/readyz").status_code == 200
            for api_key, expected_status in (("wrong", 401), ("correct", 200)):
                headers = {"Authorization": f"Bearer {api_key}"}
                response = client.post("/v1/search", json={"text": "red"}, headers=headers)
                assert response.status_code == expected_status
        assert len(response.json()["hits"]) == 10
        service.process.terminate()
        service.wait_for_exit()

    assert run_cli(tmp_path, "status", "photos", argv_prefix=argv_prefix)["versions"][0]["method"] == "untuned"
    result = run_cli(tmp_path, "train", *training_arguments, argv_prefix=argv_prefix, expected_exit_code=2)
    assert "--epochs 0" in result["error"]["message"]


@pytest.mark.slow
def test_run_from_a_git_url_indexes_on_ray_and_promotes(git_url, synthetic_parquet, siglip_checkpoint, tmp_path):
    argv_prefix = install_crossray(git_url, tmp_path / "venv")
    arguments = ["run", synthetic_parquet, "--name", "bars", "--base", siglip_checkpoint, "--epochs", 0, "--no-serve"]
    assert run_cli(tmp_path, *arguments, argv_prefix=argv_prefix)["champion"] == 1
    hits = run_cli(tmp_path, "search", "bars", "--item", "red-top-0", argv_prefix=argv_prefix)["hits"]
    assert hits[0]["id"] == "red-top-0"


def test_serve_on_a_public_address_requires_an_api_key(tmp_path):
    result = run_cli(tmp_path, "serve", "photos", "--host", "0.0.0.0", expected_exit_code=2)
    assert "CROSSRAY_API_KEY" in result["error"]["message"]
