"""Fine-tunes SigLIP B/16 with open_clip, in its own environment, for `training.py` and `fine_tuning.py`.

It uses open_clip's model, layer locking and loss in a minimal loop with fused AdamW. Only the steps are timed, not the
start-up, image decoding or the final embedding of the validation split. The results go to `open_clip.npz`.
"""

import argparse
import io
import math
import random
import time
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import open_clip
import pyarrow.parquet as pq
import torch
from huggingface_hub import snapshot_download
from open_clip.loss import SigLipLoss
from PIL import Image

WARMUP_FRACTION = 0.1


def split_batches(rows: Iterable[dict], batch_size: int) -> Iterator[tuple[dict, ...]]:
    """Return an iterator over consecutive batches of `rows`. The last batch can be smaller."""
    remaining_rows = iter(rows)
    return iter(lambda: tuple(islice(remaining_rows, batch_size)), ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a parquet file; the results are written to the same directory")
    parser.add_argument("precision", choices=["bf16", "fp32"])
    parser.add_argument("--minutes", type=float, help="the total time of the steps; by default, train for one epoch")
    parser.add_argument("--batch", type=int, required=True, help="the batch size")
    parser.add_argument("--rate", type=float, required=True, help="the peak learning rate")
    parser.add_argument("--unlocked", type=int, default=3, help="3 trains the head and the top two blocks, and 0 all")
    options = parser.parse_args()
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=options.precision == "bf16")
    torch.manual_seed(0)
    random.seed(0)
    name = f"local-dir:{snapshot_download('timm/ViT-B-16-SigLIP', ignore_patterns=['*.bin'])}"
    model, _, transform = open_clip.create_model_and_transforms(name)
    tokenizer = open_clip.get_tokenizer(name)
    if options.unlocked:
        model.lock_image_tower(options.unlocked)
        model.lock_text_tower(options.unlocked)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer, compute_loss = torch.optim.AdamW(groups, fused=True), SigLipLoss()
    rows = pq.read_table(options.data).to_pylist()
    training, validation = ([row for row in rows if row["split"] == split] for split in ("train", "validation"))

    def decode_images(batch: tuple[dict, ...]) -> torch.Tensor:
        return torch.stack([transform(Image.open(io.BytesIO(row["image"])).convert("RGB")) for row in batch])

    model.train()
    step_seconds = []
    shuffled_epochs = chain.from_iterable(random.sample(training, len(training)) for _ in count())
    for batch in split_batches(shuffled_epochs, options.batch):
        if options.minutes:
            progress = sum(step_seconds) / 60 / options.minutes
        else:
            progress = len(step_seconds) * options.batch / len(training)
        if progress >= 1:
            break
        pixels, tokens = decode_images(batch), tokenizer([random.choice(row["captions"]) for row in batch])
        start_time = time.monotonic()
        for group in optimizer.param_groups:
            group["lr"] = options.rate * min(0.05 + progress / WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
        with autocast:
            images, texts = model.encode_image(pixels, normalize=True), model.encode_text(tokens, normalize=True)
            loss = compute_loss(images, texts, model.logit_scale.exp(), model.logit_bias)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_seconds.append(time.monotonic() - start_time)

    model.eval()
    captions = sorted({caption for row in validation for caption in row["captions"]})
    with torch.no_grad(), autocast:
        image_batches = map(decode_images, split_batches(validation, 16))
        images = torch.cat([model.encode_image(pixels, normalize=True) for pixels in image_batches])
        texts = torch.cat([model.encode_text(tokens, normalize=True) for tokens in tokenizer(captions).split(32)])
    results = {"images": images.float(), "texts": texts.float(), "captions": captions, "seconds": step_seconds}
    np.savez(options.data.with_name("open_clip.npz"), **results)


if __name__ == "__main__":
    main()
