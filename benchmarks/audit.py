"""Measures how well `crossray audit` finds wrong captions, after a tenth of COCO's are moved to other images.

python benchmarks/audit.py COCO_DIRECTORY
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

import benchmark_environment  # noqa: F401
from crossray.training.settings import TrainingSettings
from processes import run_crossray


def build_corrupted_rows(image_files: dict[int, Path], pairs: list[tuple[int, str]]) -> list[dict]:
    """Return one row per image, after rotating a random tenth of the (image id, caption) `pairs` among their images."""
    image_ids = np.array([image_id for image_id, _ in pairs])
    moved_pairs = np.random.default_rng(0).permutation(len(pairs))[: len(pairs) // 10]
    image_ids[moved_pairs] = np.roll(image_ids[moved_pairs], 1)
    return [
        {
            "id": str(image_id),
            "image": file.read_bytes(),
            "captions": [pairs[index][1] for index in np.flatnonzero(image_ids == image_id)],
        }
        for image_id, file in image_files.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--model", default=TrainingSettings.base)
    options = parser.parse_args()
    coco = json.loads(next(options.coco.glob("annotations/captions_*.json")).read_text())
    image_files = {image["id"]: next(options.coco.glob(f"*/{image['file_name']}")) for image in coco["images"]}
    pairs = [(annotation["image_id"], annotation["caption"]) for annotation in coco["annotations"]]
    with tempfile.TemporaryDirectory() as directory:
        data, output_file = Path(directory, "swapped.parquet"), Path(directory, "audit.parquet")
        pq.write_table(pa.Table.from_pylist(build_corrupted_rows(image_files, pairs)), data)
        flagged_count = run_crossray("audit", options.model, data, "--out", output_file)["flagged"]
        audited = pq.read_table(output_file).to_pylist()  # the flagged pairs come first
    correct_pairs = {(str(image_id), *caption.split()) for image_id, caption in pairs}
    is_correct = np.array([(pair["id"], *pair["caption"].split()) in correct_pairs for pair in audited])
    print(f"AUROC {roc_auc_score(is_correct, [pair['probability'] for pair in audited]):.4f} on {len(audited)} pairs")
    is_wrong = ~is_correct
    print(f"{flagged_count} flagged, among them {is_wrong[:flagged_count].sum()} of the {is_wrong.sum()} wrong ones")


if __name__ == "__main__":
    main()
