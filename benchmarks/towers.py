"""Trains the recipes with custom towers on a small sample of RSICD. Requires the `detr` extra.

    python benchmarks/towers.py RSICD_DIRECTORY [RECIPE ...]

For flickr30k.yaml, the region features of an image are ResNet-50's 6 x 6 x 2048 feature map.
"""

import argparse
import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image

import benchmark_environment  # noqa: F401
from crossray.preprocessing.regions import encode_regions
from crossray.workspace import Workspace
from processes import run_crossray
from rsicd import write_sample

RECIPES_DIRECTORY = Path(__file__).parents[1] / "jobs" / "recipes"
SPLIT_SIZES = {"train": 600, "validation": 50, "test": 200}
CHANCE_MEAN_RECALL = 100 * (1 + 5 + 10) / 3 / SPLIT_SIZES["test"]


@torch.inference_mode()
def write_region_features(rows: list[dict], file: Path) -> None:
    """Replace the image of each of `rows` with its region features, and write the rows to the parquet `file`."""
    model = transformers.AutoModel.from_pretrained("microsoft/resnet-50")
    processor = transformers.AutoImageProcessor.from_pretrained(
        "microsoft/resnet-50", backend="pil", size={"shortest_edge": 192}
    )
    for row in rows:
        inputs = processor(Image.open(io.BytesIO(row.pop("image"))), return_tensors="pt")
        row["regions"] = encode_regions(model(**inputs).last_hidden_state[0].flatten(1).T.numpy())
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rsicd", type=Path)
    parser.add_argument("recipes", nargs="*", default=["detector", "bigru", "pairing", "flickr30k"])
    options = parser.parse_args()
    directory = Workspace.current().root
    image_data, region_data = directory / "towers-images.parquet", directory / "towers-regions.parquet"
    rows = write_sample(options.rsicd, image_data, SPLIT_SIZES)
    for name in options.recipes:
        data = image_data
        if name == "flickr30k":
            write_region_features(rows, region_data)
            data = region_data
        config_flag = f"--config={RECIPES_DIRECTORY / name}.yaml"
        version = run_crossray("train", data, "--name", name, config_flag, "--epochs=8")["version"]
        recall = run_crossray("status", name)["versions"][version - 1]["test_mean_recall"]
        print(f"{name}: test mean recall {recall:.1f}; chance is {CHANCE_MEAN_RECALL:.1f}", flush=True)


if __name__ == "__main__":
    main()
