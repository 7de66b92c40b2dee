import base64

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from crossray.preprocessing.image import (
    MAX_STORED_BYTES,
    MAX_STORED_PIXELS,
    InvalidImageError,
    Resize,
    create_thumbnail,
    decode_base64_image,
    decode_image,
    encode_for_storage,
)
from helpers.synthetic_data import encode_image

EXIF_ORIENTATION_TAG = 0x0112
WHITE = (255, 255, 255)


def create_noise_image(width=40, height=30) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_exif_orientation_is_applied_once(orientation, image_format):
    image = create_noise_image()
    image.getexif()[EXIF_ORIENTATION_TAG] = orientation
    decoded = decode_image(encode_image(image, image_format, exif=image.getexif()))
    assert np.array_equal(decoded, ImageOps.exif_transpose(image))


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "WEBP"])
def test_exif_orientation_is_applied_to_phone_formats(image_format):
    pillow_heif.register_heif_opener()
    image = Image.linear_gradient("L").resize((96, 64)).convert("RGB")
    image.getexif()[EXIF_ORIENTATION_TAG] = 6
    decoded = decode_image(encode_image(image, image_format, exif=image.getexif().tobytes(), quality=95))
    assert np.abs(np.asarray(decoded, int) - ImageOps.exif_transpose(image)).mean() < 3


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_corrupt_exif_data_is_ignored():
    data = encode_image(create_noise_image(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\xff")
    assert decode_image(data).size == (40, 30)


def test_transparency_decodes_as_white():
    assert decode_image(encode_image(Image.new("RGBA", (4, 4), (0, 0, 0, 0)))).getpixel((0, 0)) == WHITE


def test_png_color_key_decodes_as_white_at_every_bit_depth(real_data_directory):
    for file in (real_data_directory / "pictures/pngsuite").glob("tb*.png"):
        assert decode_image(file.read_bytes()).getpixel((0, 0)) == WHITE, file.name


@pytest.mark.parametrize("bit_depth", [10, 12, 16])
def test_high_bit_depth_grayscale_is_scaled_to_8_bits(bit_depth):
    image = Image.fromarray(np.full((4, 4), round((2**bit_depth - 1) * 200 / 255), np.uint16))
    assert decode_image(encode_image(image)).getpixel((0, 0)) == (200, 200, 200)


def test_small_image_is_stored_unchanged():
    data = encode_image(create_noise_image(), "JPEG")
    assert encode_for_storage(data) == data


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_large_image_has_the_same_pixels_stored_and_as_a_query(image_format):
    data = encode_image(create_noise_image(1500, 900), image_format)
    stored_data = encode_for_storage(data)
    assert np.prod(decode_image(stored_data).size) <= MAX_STORED_PIXELS
    assert encode_for_storage(stored_data) == stored_data
    assert np.array_equal(decode_image(stored_data), decode_image(data))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM"])
def test_reencoding_keeps_pixels_and_strips_metadata(image_format):
    data = encode_image(Image.new("RGB", (24, 16), "red"), image_format, comment=b"at home")
    for reencoded_data in (create_thumbnail(data, 200), encode_for_storage(data + bytes(MAX_STORED_BYTES))):
        assert b"at home" not in reencoded_data
        assert np.abs(np.asarray(decode_image(reencoded_data), int) - (255, 0, 0)).max() < 8


@pytest.mark.parametrize(
    ("data", "expected_reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (encode_image(create_noise_image(), "JPEG")[:-300], "damaged"),
        (encode_image(Image.new("1", (9000, 9000))), "pixels"),
    ],
    ids=["empty", "html", "truncated", "too large"],
)
def test_error_for_invalid_image_names_the_reason(data, expected_reason):
    with pytest.raises(InvalidImageError, match=expected_reason):
        decode_image(data)


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1), (33, 47)])
def test_center_crop_accepts_any_aspect_ratio(size):
    resize = Resize(32, 32, Image.Resampling.BICUBIC, short_side=32)
    assert resize(Image.new("RGB", size)).shape == (32, 32, 3)


def test_base64_decoder_accepts_plain_text_and_data_uris_but_not_urls():
    data = bytes(range(200))
    text = base64.encodebytes(data).decode()
    assert decode_base64_image(text) == decode_base64_image(f"data:image/png;base64,{text}") == data
    with pytest.raises(InvalidImageError, match="never fetched"):
        decode_base64_image("https://example.com/a.png")


def test_every_real_image_decodes_to_rgb(real_data_directory):
    files = [file for file in (real_data_directory / "pictures").rglob("*.*") if file.suffix != ".README"]
    assert len(files) > 150
    assert {decode_image(file.read_bytes()).mode for file in files} == {"RGB"}
