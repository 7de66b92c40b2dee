"""A synthetic dataset of colored bars with captions, which a tiny model learns in seconds."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

COLORS = ["red", "green", "blue", "yellow", "purple", "orange"]
# The bounding box of the bar in a 32 x 32 image, by the word that its captions use.
BAR_POSITIONS = {"top": (0, 0, 31, 9), "bottom": (0, 22, 31, 31), "left": (0, 0, 9, 31), "right": (22, 0, 31, 31)}


def encode_image(image: Image.Image, image_format: str = "PNG", **options: object) -> bytes:
    """Return `image` as the content of a file in `image_format`. `options` are passed to Pillow's `save`."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def draw_bar_image(color: str, position: str, seed: int) -> bytes:
    """Return a 32 x 32 PNG file of a bar in `color` at `position`, on gray noise that `seed` determines."""
    image = Image.fromarray(np.random.default_rng(seed).integers(100, 140, (32, 32, 3), np.uint8))
    ImageDraw.Draw(image).rectangle(BAR_POSITIONS[position], color)
    return encode_image(image)


def draw_images_of_two_shapes() -> list[bytes]:
    """Return PNG files of the same bar at 32 x 32 and at 90 x 50 pixels, the second of which a model has to resize."""
    image = Image.open(io.BytesIO(draw_bar_image("red", "top", 0)))
    return [encode_image(image.resize(size)) for size in [(32, 32), (90, 50)]]


def generate_bar_rows(copy_count: int = 10) -> list[dict]:
    """Return `copy_count` items for each color and position, sorted by label as real datasets often are.

    The first copy is in the test split, the second in the validation split, and the others in the training split.
    """
    combinations = [
        (color, position, copy_index)
        for color in COLORS
        for position in BAR_POSITIONS
        for copy_index in range(copy_count)
    ]
    return [
        {
            "id": f"{color}-{position}-{copy_index}",
            "image": draw_bar_image(color, position, seed),
            "captions": [f"A {color} bar at the {position}", f"{color} stripe {position}"],
            "label": color,
            "split": {0: "test", 1: "validation"}.get(copy_index, "train"),
        }
        for seed, (color, position, copy_index) in enumerate(combinations)
    ]


def write_parquet(file: Path, rows: list[dict]) -> Path:
    """Write `rows` to `file` in row groups of 50, creating its directory if necessary, and return `file`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=50)
    return file
