"""Small files that decode to very large images are either rejected or decoded within a memory limit."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from crossray.preprocessing import image as image_module
from crossray.preprocessing.image import (
    MAX_DIMENSION,
    InvalidImageError,
    check_query_image,
    decode_image,
    encode_for_storage,
)
from helpers.stages import prepare_rows
from helpers.synthetic_data import encode_image

# Decodes standard input with at most 300 MiB of additional memory and 20 seconds of additional CPU time.
LIMITED_DECODE_SCRIPT = """
import resource, sys, time, psutil
from crossray.preprocessing.image import decode_image
data = sys.stdin.buffer.read()
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 300 * 2**20, -1))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, -1))
assert decode_image(data).getpixel((0, 0)) == (255, 255, 255)
"""


def encode_blank_png(width, height):
    """Return a 1-bit PNG with a transparent color, without allocating a byte for each pixel."""

    def encode_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 1, 3, 0, 0, 0),
        b"PLTE": bytes(6),
        b"tRNS": b"\x00",
        b"IDAT": zlib.compress(bytes(height * (1 + (width + 7) // 8))),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks.items())


def test_highly_compressed_png_is_rejected_as_a_query_above_16_million_pixels():
    check_query_image(encode_blank_png(4000, 4000))
    with pytest.raises(InvalidImageError, match="100 pixels for each byte"):
        check_query_image(encode_blank_png(8900, 8900))


def test_png_of_79_million_pixels_decodes_within_the_memory_limit():
    subprocess.run([sys.executable, "-c", LIMITED_DECODE_SCRIPT], input=encode_blank_png(8900, 8900), check=True)


def test_highly_compressed_webp_is_also_rejected_in_a_dataset():
    with pytest.raises(InvalidImageError, match="100 pixels for each byte"):
        encode_for_storage(encode_image(Image.new("RGB", (4100, 4000)), "WEBP", lossless=True, method=0))


def test_height_of_79_million_pixels_is_rejected_before_decoding():
    data = bytearray(encode_blank_png(1, 1))
    data[20:24] = struct.pack(">I", 79_000_000)  # the height in the IHDR chunk
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InvalidImageError, match="width or height exceeds 1,000,000"):
        encode_for_storage(bytes(data))


@pytest.mark.parametrize("size", [(1, MAX_DIMENSION), (MAX_DIMENSION, 1), (600, 1)])
def test_image_with_an_extreme_aspect_ratio_is_prepared(tmp_path, size):
    assert len(prepare_rows(tmp_path, [{"image": encode_blank_png(*size)}])) == 1


@pytest.mark.parametrize("mode", ["RGBA", "P", "1", "I;16"])
@pytest.mark.parametrize("size", [(131, 97), (1001, 703)])
def test_decoding_in_strips_matches_a_full_size_conversion(monkeypatch, mode, size):
    monkeypatch.setattr(image_module, "MAX_STORED_PIXELS", 64 * 64)
    monkeypatch.setattr(image_module, "_STRIP_PIXELS", 5000)
    levels = np.random.default_rng(0).integers(0, 256, (*size, 4), np.uint8)
    gradient = (levels[..., 0] * np.linspace(0, 16, size[0])[:, None]).astype(np.uint16)
    data = encode_image(Image.fromarray(gradient) if mode == "I;16" else Image.fromarray(levels).convert(mode))
    source = Image.open(io.BytesIO(data))
    converted = image_module._convert_to_rgb(source, image_module._find_full_scale([source]))
    expected = converted.resize(image_module._compute_stored_size(source), Image.Resampling.BICUBIC, reducing_gap=3)
    assert encode_for_storage(data) == image_module._compress_for_storage(expected)
    assert decode_image(data).size == expected.size
