"""The image decoder for both datasets and queries, and the transforms that resize its output for a model.

A large image is reduced and recompressed to its stored form before any other step, whether it comes from a dataset or
from a query, so that both give exactly the same pixels.
"""

import base64
import io
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from crossray.errors import UserError, raise_if_system_failure
from crossray.storage import read_file_prefix

IMAGE_PREPROCESSING_VERSION = 1  # increment when decoding gives different pixels for any input
MAX_PIXELS = 80_000_000
MAX_DIMENSION = 1_000_000  # of the width and of the height
MAX_IMAGE_BYTES = 2**28
FILE_TOO_LARGE_REASON = f"the file is larger than {MAX_IMAGE_BYTES // 2**20} MiB"
# An image with over MAX_UNCHECKED_PIXELS is limited to MAX_PIXELS_PER_BYTE if it is a query, or if it is in a format
# whose decoder allocates 12 or more bytes per pixel.
MAX_UNCHECKED_PIXELS = 16_000_000
MAX_PIXELS_PER_BYTE = 100
_MEMORY_INTENSIVE_FORMATS = ("WEBP", "JPEG2000", "AVIF", "HEIF")
# An image within both of these limits is stored unchanged.
MAX_STORED_PIXELS = 640 * 640
MAX_STORED_BYTES = 2**20

# Pillow's other formats are rare, and some of their decoders start an external program.
_ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM")
# The white levels of float, 8-, 10-, 12- and 16-bit data. A file does not record how many bits its sensor used.
_FULL_SCALES = (1, 255, 1023, 4095, 65535)
_REDUCING_GAP = 3  # Pillow's `reducing_gap`: box-reduce to 3 times the target size, then resample
_STRIP_PIXELS = 2**21  # a large image is converted to RGB in horizontal strips of about this size
_MAX_JPEG_DIMENSION = 65500
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class InvalidImageError(UserError):
    """Input that cannot be used as an image or as region features.

    The message doubles as a row's reject reason. Values that vary by row go in parentheses, which the summary strips.
    """


@dataclass(frozen=True)
class Resize:
    """Resizes an image to `height` by `width` with the Pillow filter `resample`.

    With `short_side`, the image's shorter edge is scaled to that length and the center is cropped. Without it, the
    image is stretched to the output size.
    """

    height: int
    width: int
    resample: int
    short_side: int | None = None

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return the resized RGB `image` as a uint8 array of shape [height, width, 3]."""
        crop_box = None
        if self.short_side:
            # The crop is mapped back to source coordinates, so a long, thin image needs no huge scaled copy.
            scaled_width, scaled_height = (max(1, self.short_side * length // min(image.size)) for length in image.size)
            left, top = (scaled_width - self.width) // 2, (scaled_height - self.height) // 2
            scale_x, scale_y = image.width / scaled_width, image.height / scaled_height
            crop_box = (
                left * scale_x,
                top * scale_y,
                min(image.width, (left + self.width) * scale_x),
                min(image.height, (top + self.height) * scale_y),
            )
        return np.asarray(image.resize((self.width, self.height), self.resample, crop_box))


@dataclass(frozen=True)
class PatchResize(Resize):
    """Resizes an image at its original aspect ratio and splits it into square patches, as SigLIP 2 NaFlex requires.

    `patch` is the edge length of a patch in pixels. The patch count is at most that of a `height` by `width` image.
    """

    patch: int = 16

    @property
    def values_per_patch(self) -> int:
        """The length of one output row: a patch's RGB values, then the row count and column count of the patch grid."""
        return 3 * self.patch**2 + 2

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return the patches of the RGB `image` as an int16 array of shape [patch_count, values_per_patch]."""
        from transformers.models.siglip2.image_processing_pil_siglip2 import get_image_size_for_max_num_patches

        patch_size = self.patch
        max_patch_count = self.height * self.width // patch_size**2
        height, width = get_image_size_for_max_num_patches(image.height, image.width, patch_size, max_patch_count)
        row_count, column_count = height // patch_size, width // patch_size
        pixels = np.asarray(image.resize((width, height), self.resample))
        patch_grid = pixels.reshape(row_count, patch_size, column_count, patch_size, 3).swapaxes(1, 2)
        patches = patch_grid.reshape(-1, 3 * patch_size**2)
        return np.hstack([patches, np.tile([row_count, column_count], (len(patches), 1))]).astype(np.int16)


def decode_base64_image(text: str) -> bytes:
    """Return the file bytes that `text` holds as plain base64 or as a data URI."""
    payload = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode(payload.encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        raise InvalidImageError("the image is neither base64 nor a data URI (URLs are never fetched)") from None


def read_image_file(path: str) -> bytes:
    """Return the bytes of the local or S3 file `path`. Raise `InvalidImageError` if it is missing or too large."""
    try:
        data = read_file_prefix(path, MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError, MemoryError) as error:
        raise_if_system_failure(error, path)  # a rejected row would be cached, and would drop the item from the index
        raise InvalidImageError(f"the file does not exist ({path})") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise InvalidImageError(FILE_TOO_LARGE_REASON)
    return data


def encode_for_storage(data: bytes) -> bytes:
    """Validate the image file `data`, and return the bytes to store: a small file unchanged, a large one reduced."""
    image, is_small = _load_image(data, validate_only_if_small=True)
    return data if is_small else _compress_for_storage(image)


def decode_image(data: bytes) -> Image.Image:
    """Decode the image file `data` to RGB, with its EXIF orientation applied and transparency replaced by white.

    The result has the same pixels as decoding `encode_for_storage(data)`.
    """
    image, is_small = _load_image(data)
    return image if is_small else _load_image(_compress_for_storage(image))[0]


def create_thumbnail(data: bytes, max_dimension: int) -> bytes:
    """Return the image file `data` as a JPEG without metadata, at most `max_dimension` pixels wide and high."""
    image = decode_image(data)
    scale = max_dimension / max(image.size)
    if scale < 1:
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    return _encode_jpeg_without_metadata(image, quality=80)


def check_query_image(data: bytes) -> None:
    """Raise `InvalidImageError` for a small file that would decode to a very large image. Only its header is read."""
    with _open_image(data) as source:
        _check_compression_ratio(source, len(data))


def _check_compression_ratio(source: Image.Image, byte_count: int) -> None:
    """Raise `InvalidImageError` if `source` is large and has too many pixels for a file of `byte_count` bytes."""
    if source.width * source.height > max(MAX_UNCHECKED_PIXELS, MAX_PIXELS_PER_BYTE * byte_count):
        raise InvalidImageError(
            f"the image has over {MAX_UNCHECKED_PIXELS:,} pixels and over {MAX_PIXELS_PER_BYTE} pixels for each byte "
            f"({source.width:,} x {source.height:,} in {byte_count:,} bytes)"
        )


@contextmanager
def _open_image(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """Check the header of `data` against the size limits, and yield the image without decoding its pixels.

    A decoding error inside the block is raised as `InvalidImageError`.
    """
    if not data:
        raise InvalidImageError("the image is empty")
    too_many_pixels_error = InvalidImageError(f"the image has more than {MAX_PIXELS:,} pixels")
    try:
        source = Image.open(io.BytesIO(data), formats=_select_formats(data))
        if source.width * source.height > MAX_PIXELS:
            raise too_many_pixels_error
        if max(source.size) > MAX_DIMENSION:
            raise InvalidImageError(f"the image's width or height exceeds {MAX_DIMENSION:,} pixels")
        if source.format in _MEMORY_INTENSIVE_FORMATS:
            _check_compression_ratio(source, len(data))
        yield source
    except InvalidImageError:
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels_error from None
    except UnidentifiedImageError:
        raise InvalidImageError("the bytes are not an image in a supported format") from None
    except Exception as error:  # Pillow's decoders raise many exception types for a damaged file
        raise_if_system_failure(error, "an image")
        raise InvalidImageError(f"the image is damaged ({error})") from None


def _load_image(data: bytes, validate_only_if_small: bool = False) -> tuple[Image.Image, bool]:
    """Return `data` as upright RGB of at most `MAX_STORED_PIXELS`, and whether `data` is small enough to store as is.

    With `validate_only_if_small`, a small JPEG is decoded at a lower resolution, for callers that discard its pixels.
    """
    with _open_image(data) as source:
        pixel_count = source.width * source.height
        is_small = pixel_count <= MAX_STORED_PIXELS and len(data) <= MAX_STORED_BYTES
        if pixel_count > MAX_STORED_PIXELS:
            source.draft(None, _compute_stored_size(source))
        elif is_small and validate_only_if_small:
            source.draft(None, (1, 1))  # the JPEG decoder still reads every byte, so it detects damage
        _scale_png_color_key(source)
        source.load()
        if source.width * source.height > MAX_STORED_PIXELS:  # `draft` may have reduced the size
            image = _reduce_to_stored_size(source)
        else:
            image = _convert_to_rgb(source, _find_full_scale([source]))
    transpose = _get_exif_transpose(source)
    return image if transpose is None else image.transpose(transpose), is_small


def _reduce_to_stored_size(source: Image.Image) -> Image.Image:
    """Return `source` as RGB, downscaled to `MAX_STORED_PIXELS`. It is converted in strips to bound memory."""
    size = _compute_stored_size(source)
    if source.mode == "RGB" and not source.has_transparency_data:
        return source.resize(size, Image.Resampling.BICUBIC, reducing_gap=_REDUCING_GAP)
    factor_x, factor_y = (max(1, int(old / new / _REDUCING_GAP)) for old, new in zip(source.size, size, strict=True))
    strip_height = factor_y * max(1, _STRIP_PIXELS // (source.width * factor_y))
    strip_boxes = [
        (0, top, source.width, min(top + strip_height, source.height)) for top in range(0, source.height, strip_height)
    ]
    full_scale = _find_full_scale(map(source.crop, strip_boxes))
    width, height = source.width / factor_x, source.height / factor_y
    reduced = Image.new("RGB", (math.ceil(width), math.ceil(height)))
    for box in strip_boxes:
        strip = _convert_to_rgb(source.crop(box), full_scale).reduce((factor_x, factor_y))
        reduced.paste(strip, (0, box[1] // factor_y))
    return reduced.resize(size, Image.Resampling.BICUBIC, (0, 0, width, height))


def _select_formats(data: bytes) -> tuple[str, ...]:
    """Return the Pillow formats to try for `data`. The HEIF plugin is loaded only for a matching file header."""
    if data[4:8] != b"ftyp":
        return _ALLOWED_FORMATS
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return (*_ALLOWED_FORMATS, "HEIF")


def _scale_png_color_key(source: ImageFile.ImageFile) -> None:
    """Scale a PNG's transparent color to 8 bits in place. Pillow scales the pixels, but not this color."""
    color_key = source.info.get("transparency")
    raw_mode = source.format == "PNG" and source.tile[0].args
    if color_key is not None and raw_mode in ("L;2", "L;4"):
        source.info["transparency"] = color_key * (85 if raw_mode == "L;2" else 17)
    elif color_key is not None and raw_mode == "RGB;16B":
        source.info["transparency"] = tuple(level >> 8 for level in color_key)


def _compute_stored_size(image: Image.Image) -> tuple[int, int]:
    """Return the width and height that give `image` an area of `MAX_STORED_PIXELS` at its aspect ratio."""
    scale = math.sqrt(MAX_STORED_PIXELS / (image.width * image.height))
    return max(1, int(image.width * scale)), max(1, int(image.height * scale))


def _get_exif_transpose(source: Image.Image) -> Image.Transpose | None:
    """Return the operation that makes `source` upright according to its EXIF orientation, or None if it needs none."""
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(source.getexif().get(_EXIF_ORIENTATION_TAG, 1))
    except Exception:  # corrupt EXIF data is no reason to reject the image
        return None


def _find_full_scale(strips: Iterable[Image.Image]) -> float | None:
    """Return the pixel value of white in the high-bit-depth grayscale image made of `strips`, such as 4095.

    Return None if the image has any other mode.
    """
    max_level = 0.0
    for strip in strips:
        if not (strip.mode.startswith("I") or strip.mode == "F"):
            return None
        max_level = max(max_level, float(np.nan_to_num(np.asarray(strip, np.float32)).max()))
    return next((scale for scale in _FULL_SCALES if max_level <= scale), max_level)


def _convert_to_rgb(image: Image.Image, full_scale: float | None) -> Image.Image:
    """Return `image` as 8-bit RGB on white. `full_scale` is the value of white in a high-bit-depth image, or None."""
    if full_scale:  # Pillow's conversion would clip every level over 255 to white
        levels = np.nan_to_num(np.asarray(image, np.float32))
        levels[levels == image.info.get("transparency")] = full_scale
        image = Image.fromarray((levels.clip(0) * (255 / full_scale)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _compress_for_storage(image: Image.Image) -> bytes:
    """Return `image` as a high-quality JPEG, shrinking any dimension that exceeds the format's limit."""
    if max(image.size) > _MAX_JPEG_DIMENSION:
        image = image.resize((min(image.width, _MAX_JPEG_DIMENSION), min(image.height, _MAX_JPEG_DIMENSION)))
    return _encode_jpeg_without_metadata(image, quality=95, subsampling=0)


def _encode_jpeg_without_metadata(image: Image.Image, **save_options: int) -> bytes:
    """Return `image` as a JPEG without the source file's metadata, which may include a GPS position."""
    stripped_image = image.copy()  # the decoder of an open file still needs the original's `info`
    stripped_image.info = {}
    buffer = io.BytesIO()
    stripped_image.save(buffer, "JPEG", **save_options)
    return buffer.getvalue()
