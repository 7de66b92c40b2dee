"""Writes captioned images in every input format, with the format's reference library where one exists.

Each function in `FORMAT_WRITERS` writes `samples` under `directory` and returns the path to pass as `DATA`.
"""

import csv
import io
import json
import math
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from crossray.data.dataset import Dataset
from helpers.synthetic_data import draw_bar_image


class Sample(NamedTuple):
    """One image file and its captions."""

    file_name: str
    image: bytes
    captions: list[str]


# The captions contain quotes, delimiters and non-ASCII text, which a reader must preserve.
SAMPLES = [
    Sample(f"{index:05}.jpg", draw_bar_image("red", "top", index), [f'"Bar", no. {index}; red', f"红色 {index}"])
    for index in range(6)
]
IMAGE_A, IMAGE_B, IMAGE_C = (sample.image for sample in SAMPLES[:3])


def get_column(dataset: Dataset, name: str) -> list:
    """Return the column `name` of the items of `dataset`."""
    return dataset.items[name].to_pylist()


def read_images_and_captions(dataset: Dataset) -> list[tuple[bytes, list[str]]]:
    """Return the stored image and the captions of each item of `dataset`, sorted."""
    images = dataset.images.blobs.select(dataset.images.image_indices).read()
    return sorted(zip(images, get_column(dataset, "captions"), strict=True))


def list_images_and_captions(samples: list[Sample]) -> list[tuple[bytes, list[str]]]:
    """Return what `read_images_and_captions` should return for a dataset of `samples`."""
    return sorted((sample.image, sample.captions) for sample in samples)


def write_files(directory: Path, content_by_name: dict[str, str | bytes]) -> Path:
    """Write each file under `directory`, creating subdirectories as needed, and return `directory`."""
    for name, content in content_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def write_tar(file: Path, content_by_name: dict[str, bytes]) -> Path:
    """Write a tar archive with the members in the given order, and return `file`."""
    with tarfile.open(file, "w") as archive:
        for name, content in content_by_name.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file


def write_images(directory: Path, samples: list[Sample]) -> Path:
    """Write the image files of `samples` to `directory`, and return it."""
    return write_files(directory, {sample.file_name: sample.image for sample in samples})


def iterate_downloads(samples: list[Sample]) -> Iterator[tuple[dict, bytes]]:
    """Yield img2dataset's metadata and the image for one successful download per caption."""
    sample_captions = [(sample, caption) for sample in samples for caption in sample.captions]
    for index, (sample, caption) in enumerate(sample_captions):
        url = f"https://example.com/{sample.file_name}"
        yield {"url": url, "caption": caption, "key": f"{index:09}", "status": "success"}, sample.image


def _write_caption_csv(file: Path, header: tuple[str, str], samples: list[Sample], path_prefix="", **dialect) -> Path:
    """Write a table with one row of image path and caption for each caption, and return `file`."""
    rows = [(path_prefix + sample.file_name, caption) for sample in samples for caption in sample.captions]
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, **dialect).writerows([header, *rows])
    return file


def _write_url_table(directory: Path, samples: list[Sample]) -> None:
    """Write the table of URLs that img2dataset puts next to each shard."""
    rows = [metadata for metadata, _ in iterate_downloads(samples)]
    pq.write_table(pa.Table.from_pylist(rows), directory / "00000.parquet")


def write_hugging_face_bytes(directory, samples):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "captions": datasets.List(datasets.Value("string"))})
    rows = [{"image": {"path": name, "bytes": image}, "captions": captions} for name, image, captions in samples]
    datasets.Dataset.from_list(rows, features).to_parquet(directory / "data.parquet")
    return directory


def write_hugging_face_paths(directory, samples):
    write_images(directory / "images", samples)
    image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    images = pa.array([{"path": sample.file_name} for sample in samples], image_type)
    table = pa.table({"image": images, "text": [sample.captions for sample in samples]})
    pq.write_table(table, directory / "data.parquet")
    return directory / "data.parquet"


def write_webdataset_shards(directory, samples):
    import webdataset

    with webdataset.ShardWriter(str(directory / "%04d.tar"), maxcount=math.ceil(len(samples) / 3), verbose=0) as writer:
        for name, image, captions in samples:
            writer.write({"__key__": name.partition(".")[0], "jpg": image, "txt": "\n".join(captions)})
    return directory / "{0000..0002}.tar"


def write_img2dataset_parquet(directory, samples):
    rows = [{**metadata, "jpg": image} for metadata, image in iterate_downloads(samples)]
    pq.write_table(pa.Table.from_pylist(rows), directory / "00000.parquet")
    return write_files(directory, {"00000_stats.json": "{}"})


def write_img2dataset_tar(directory, samples):
    import webdataset

    with webdataset.TarWriter(str(directory / "00000.tar")) as writer:
        for metadata, image in iterate_downloads(samples):
            writer.write({"__key__": metadata["key"], "jpg": image, "txt": metadata["caption"], "json": metadata})
    _write_url_table(directory, samples)
    return directory


def write_img2dataset_files(directory, samples):
    for index, (metadata, image) in enumerate(iterate_downloads(samples)):
        key = metadata["key"]
        files = {f"{key}.jpg": image, f"{key}.txt": metadata["caption"], f"{key}.json": json.dumps(metadata)}
        write_files(directory / f"{index // 1000:05}", files)
    _write_url_table(directory, samples)
    return directory


def write_caption_sidecars(directory, samples):
    sidecars = {f"{Path(sample.file_name).stem}.txt": "\n".join(sample.captions) for sample in samples}
    write_files(directory, {**sidecars, "README.txt": "Images with a caption, each."})
    return write_images(directory, samples)


def write_metadata_csv(directory, samples):
    _write_caption_csv(directory / "metadata.csv", ("file_name", "text"), samples)
    return write_images(directory, samples)


def write_metadata_jsonl(directory, samples):
    lines = [json.dumps({"file_name": sample.file_name, "text": sample.captions}) for sample in samples]
    write_files(directory, {"metadata.jsonl": "\n".join(lines)})
    return write_images(directory, samples)


def write_open_clip_csv(directory, samples):
    path_prefix = f"{write_images(directory / 'images', samples)}/"
    return _write_caption_csv(directory / "data.csv", ("filepath", "title"), samples, path_prefix, delimiter="\t")


def write_coco(directory, samples):
    write_images(directory / "val2017", samples)
    images, annotations = [], []
    for image_id, sample in enumerate(samples):
        images.append({"id": image_id, "file_name": sample.file_name, "coco_url": "http://example.com"})
        annotations += [{"image_id": image_id, "caption": caption} for caption in sample.captions]
    content = json.dumps({"images": images, "annotations": annotations})
    return write_files(directory, {"annotations/captions_val2017.json": content})


def write_karpathy(directory, samples):
    write_images(directory / "val2014", samples)
    images = [
        {"filepath": "val2014", "filename": name, "split": "restval", "sentences": [{"raw": text} for text in captions]}
        for name, _, captions in samples
    ]
    write_files(directory, {"dataset_coco.json": json.dumps({"images": images})})
    return directory / "dataset_coco.json"


def write_flickr(directory, samples):
    write_images(directory / "Flicker8k_Dataset", samples)
    lines = [f"{name}#{index}\t{caption}" for name, _, captions in samples for index, caption in enumerate(captions)]
    return write_files(directory, {"Flickr8k_text/Flickr8k.token.txt": "\n".join(lines)})


FORMAT_WRITERS = [
    write_hugging_face_bytes,
    write_hugging_face_paths,
    write_webdataset_shards,
    write_img2dataset_parquet,
    write_img2dataset_tar,
    write_img2dataset_files,
    write_caption_sidecars,
    write_metadata_csv,
    write_metadata_jsonl,
    write_open_clip_csv,
    write_coco,
    write_karpathy,
    write_flickr,
]
