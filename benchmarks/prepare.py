"""Compares `crossray prepare` with a plain Pillow loop, and measures its time and memory as the data grows.

    python benchmarks/prepare.py COCO_IMAGES SCRATCH_DIRECTORY

All images are derived from the photos in COCO_IMAGES, and no two have the same bytes. The loop opens, converts, resizes
to Crossray's stored size and saves each image. It runs once in one process and once on all cores.
"""

import argparse
import io
import os
import shutil
import subprocess
import time
from functools import partial
from itertools import cycle, islice
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from processes import CROSSRAY_ARGV, CommandUsage, measure_process_tree_bytes


def encode_jpeg(image: Image.Image, quality: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def upscale_to_12_megapixels(file: Path) -> bytes:
    """Return `file` as a 4000 x 3000 JPEG, with added noise so that it is as large as a phone's photo."""
    pixels = np.asarray(Image.open(file).convert("RGB").resize((4000, 3000)), np.int16)
    noise = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    return encode_jpeg(Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)), 90)


def make_distinct_copies(images: list[bytes], image_count: int) -> list[bytes]:
    """Repeat the JPEG `images` up to `image_count`, appending a different number to each. Decoders ignore it."""
    return [image + b"%d" % index for index, image in enumerate(islice(cycle(images), image_count))]


def resize_with_pillow(output_directory: Path, file: Path) -> None:
    """Run the baseline on one `file`: decode it, shrink it to the area of 640 x 640 pixels, and save it."""
    image = Image.open(file).convert("RGB")
    scale = min(1, 640 / (image.width * image.height) ** 0.5)
    image.resize((int(image.width * scale), int(image.height * scale))).save(output_directory / file.name, quality=95)


def measure_prepare(data: Path, scratch_directory: Path) -> CommandUsage:
    """Run `crossray prepare` on `data` in an empty workspace, and return its time and peak memory."""
    workspace_directory = scratch_directory / "home"
    environment = {**os.environ, "CROSSRAY_HOME": str(workspace_directory)}
    start_time, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen([*CROSSRAY_ARGV, "prepare", data], env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_bytes = max(peak_bytes, measure_process_tree_bytes(process))
        psutil.wait_procs([process], timeout=3)
    seconds = time.perf_counter() - start_time
    assert list(workspace_directory.glob("datasets/*/dataset.json")), "crossray prepare wrote no dataset"
    shutil.rmtree(workspace_directory)
    return CommandUsage(seconds, peak_bytes / 2**30)


def compare_with_pillow(title: str, images: list[bytes], scratch_directory: Path) -> None:
    """Write `images` as files, and print the time that Crossray and the Pillow loop take to process them."""
    input_directory, output_directory = scratch_directory / "in", scratch_directory / "out"
    input_directory.mkdir(parents=True)
    output_directory.mkdir()
    files = [input_directory / f"{index}.jpg" for index in range(len(images))]
    for file, image in zip(files, images, strict=True):
        file.write_bytes(image)
    os.sync()
    crossray_seconds, loop_seconds = measure_prepare(input_directory, scratch_directory).seconds, []
    for process_count in (1, os.cpu_count()):
        start_time = time.perf_counter()
        with Pool(process_count) as pool:
            pool.map(partial(resize_with_pillow, output_directory), files)
        loop_seconds.append(time.perf_counter() - start_time)
    loops = ", ".join(f"{seconds:.1f} s ({seconds / crossray_seconds:.1f} times)" for seconds in loop_seconds)
    mean_megabytes = np.mean([len(image) for image in images]) / 1e6
    print(f"{title}, {len(files):,} of {mean_megabytes:.2f} MB: {crossray_seconds:.1f} s; loops {loops}", flush=True)
    shutil.rmtree(scratch_directory)


def measure_large_parquet(images: list[bytes], item_count: int, scratch_directory: Path) -> None:
    """Print the time and memory to prepare `item_count` items from one row group, which is how pandas writes them."""
    scratch_directory.mkdir(parents=True)
    image_column = pa.array(make_distinct_copies(images, item_count), pa.large_binary())
    file = scratch_directory / "a.parquet"
    captions = [f"photo {index}" for index in range(item_count)]
    pq.write_table(pa.table({"image": image_column, "caption": captions}), file)
    del image_column
    os.sync()
    seconds, peak_gib = measure_prepare(file, scratch_directory)
    print(f"{item_count:,} items, {file.stat().st_size / 1e9:.1f} GB: {seconds:.1f} s, {peak_gib:.2f} GiB", flush=True)
    shutil.rmtree(scratch_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", choices=["large", "small", "growth"])
    options = parser.parse_args()
    files, directory = sorted(options.photos.glob("*.jpg")), options.scratch / "prepare"
    if options.only in (None, "large"):
        images = [upscale_to_12_megapixels(file) for file in files[:10]]
        compare_with_pillow("12 megapixels", make_distinct_copies(images, 300), directory)
    if options.only in (None, "small"):
        images = [file.read_bytes() for file in files]
        for image_count in (1000, 10_000):
            compare_with_pillow("COCO's size", make_distinct_copies(images, image_count), directory)
    if options.only in (None, "growth"):
        images = [encode_jpeg(Image.open(file).convert("RGB").resize((384, 384)), 85) for file in files]
        for item_count in (10_000, 100_000):
            measure_large_parquet(images, item_count, directory)


if __name__ == "__main__":
    main()
