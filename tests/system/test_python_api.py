"""The Python API with real Ray: the manual's examples, and a Ray session that the calling program started."""

import os
import subprocess
import sys

import pandas as pd
import pytest

from crossray_cluster.local import create_local_ray_variables
from helpers.docs import read_code_blocks
from helpers.synthetic_data import generate_bar_rows

pytestmark = pytest.mark.slow

DOCUMENTED_BASE = "google/siglip2-base-patch16-224"
# The tiny base has random weights, so it needs more training than the documented one.
TINY_BASE_TRAINING = "epochs=6, settings={'batch_size': 14, 'learning_rate': 3e-3, 'patience': 6}"
# The examples run as in a notebook cell: inside an event loop, in a program that has initialized Ray itself.
NOTEBOOK = """
import asyncio, os, signal, sys
from pathlib import Path

import pandas, ray, ray.data

ray.init(include_dashboard=False, log_to_driver=False)
import crossray_jobs

def get_process_state():
    return dict(os.environ), signal.getsignal(signal.SIGTERM), sys.stdout, Path.cwd()

async def run_cells():
    state, variables = get_process_state(), {}
    for file in sys.argv[1:]:
        exec(Path(file).read_text(), variables)
    assert get_process_state() == state
    assert ray.is_initialized()

asyncio.run(run_cells())
expected = crossray_jobs.prepare_dataset("products.csv")
products = pandas.read_csv("products.csv")
rows = ray.data.from_pandas([products[:100], products[100:]])
assert crossray_jobs.prepare_dataset(rows).fingerprint == expected.fingerprint
images = ray.data.read_images("images", include_paths=True, override_num_blocks=4)
prepared = crossray_jobs.prepare_dataset(images)
assert prepared.items == expected.items
assert crossray_jobs.prepare_dataset(images).folder == prepared.folder
assert not images.context.execution_options.preserve_order
print("history:", [record["action"] for record in crossray_jobs.get_status("shop").history])
"""


def write_product_catalog(directory):
    """Write products.csv and the images that it lists."""
    (directory / "images").mkdir()
    products = []
    for index, row in enumerate(generate_bar_rows()):
        image_path = f"images/{row['id']}.png"
        (directory / image_path).write_bytes(row["image"])
        caption = row["captions"][0]
        products.append(
            {"id": row["id"], "image": image_path, "caption": caption, "price": index, "split": row["split"]}
        )
    pd.DataFrame(products).to_csv(directory / "products.csv", index=False)


def test_documented_examples_run_in_the_callers_ray_session(siglip_checkpoint, tmp_path):
    write_product_catalog(tmp_path)
    cell_files = []
    # With the same arguments as the manual's first example, the README's reuses that training run.
    [readme_example] = read_code_blocks("python", "README.md")
    readme_example = readme_example.replace('name="shop")', f'name="shop", base="{DOCUMENTED_BASE}", epochs=3)')
    for index, code in enumerate([*read_code_blocks("python", "python.md"), readme_example]):
        cell_files.append(tmp_path / f"cell_{index}.py")
        cell_files[-1].write_text(
            code.replace("epochs=3", TINY_BASE_TRAINING).replace(DOCUMENTED_BASE, str(siglip_checkpoint))
        )
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # in HOME, it disables Ray's cloud metadata query
    variables = {**create_local_ray_variables(), "HOME": str(tmp_path), "CROSSRAY_HOME": str(tmp_path / "workspace")}
    argv = [sys.executable, "-c", NOTEBOOK, *cell_files]
    process = subprocess.run(argv, cwd=tmp_path, env={**os.environ, **variables}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-5000:]
    assert "Rejected, with a gain of -" in process.stdout
    assert "history: ['promoted', 'refused']" in process.stdout
    assert (tmp_path / "vectors" / "part-00000.parquet").is_file()
