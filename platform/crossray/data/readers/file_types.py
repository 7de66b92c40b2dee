"""Classifies input files by their names."""

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif mpo png apng webp gif tif tiff bmp avif heic heif hif jp2 j2k ppm pgm pbm".split()  # noqa: SIM905
)
SIDECAR_SUFFIXES = ("txt", "caption", "json", "cls")  # files that describe the image with the same name


def get_suffix(name: str) -> str:
    """Return the file extension of the path `name` in lowercase and without the dot, or "" if it has none."""
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


def is_image_file(name: str) -> bool:
    """Return whether the path `name` has the extension of a supported image format."""
    return get_suffix(name) in IMAGE_SUFFIXES


def is_hidden(name: str) -> bool:
    """Return whether the file or directory `name` is a dot file or an operating system's metadata.

    A leading underscore does not hide a file, because cameras write names such as `_DSC0001.JPG`.
    """
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
