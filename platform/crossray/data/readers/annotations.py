"""Readers for JSON Lines, JSON lists, COCO and Karpathy JSON, and Flickr's token file."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from crossray.data.readers.records import ERROR_KEY, Record, RecordTable, SourceFile
from crossray.data.settings import NO_COLUMN, DataSettings
from crossray.errors import UserError
from crossray.storage import StoragePath

NOT_AN_OBJECT_REASON = "the JSON is not an object"
_TOKEN_LINE_PATTERN = re.compile(r"(.+?)#\d+[\t ](.*)")
_NEWLINE_PATTERN = re.compile(r"\r\n?|\n")  # `str.splitlines` also splits at characters that a caption may contain
_SPLIT_BY_FLICKR_NAME = {"train": "train", "dev": "validation", "test": "test"}


def list_nonblank_lines(text: str) -> list[tuple[int, str]]:
    """Return each line of `text` that is not blank, with its one-based line number."""
    return [(line_number, line) for line_number, line in enumerate(_NEWLINE_PATTERN.split(text), 1) if line.strip()]


def parse_json_record(text: str) -> Record:
    """Parse `text` as a JSON object. If that fails, return a record with only the reason, under `ERROR_KEY`."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        return {ERROR_KEY: f"the JSON cannot be read ({error})"}
    return record if isinstance(record, dict) else {ERROR_KEY: NOT_AN_OBJECT_REASON}


def read_json_lines(source: SourceFile, text: str) -> RecordTable:
    """Parse `text`, the content of `source`, as one JSON object per line."""
    return RecordTable(source, [(number, parse_json_record(line)) for number, line in list_nonblank_lines(text)])


def read_json(source: SourceFile, text: str, settings: DataSettings) -> RecordTable | None:
    """Parse `text` as a JSON list of records, JSON Lines, or COCO or Karpathy captions. Return None for other JSON."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        if "Extra data" in str(error):
            return read_json_lines(source, text)
        raise UserError(f"{source.path} is not valid JSON: {error}.") from None
    if isinstance(content, list) and content and all(isinstance(record, dict) for record in content):
        return RecordTable(source, list(enumerate(content, 1)))
    if not (isinstance(content, dict) and isinstance(content.get("images"), list)):
        return None
    try:
        if "annotations" not in content:
            records = [_convert_karpathy_image(image) for image in content["images"]]
        elif any("caption" in annotation for annotation in content["annotations"]):
            records = _convert_coco_captions(content)
        else:
            return None  # COCO's bounding boxes or keypoints
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{source.path} looks like COCO or Karpathy JSON, but lacks {error}.") from None
    if settings.id_column is None:  # the numeric id becomes an attribute, so the path is the id as in other formats
        records = [
            {("number" if name == "id" else name): value for name, value in record.items()} for record in records
        ]
    return RecordTable(source, list(enumerate(records, 1)), is_annotation_file=True)


def _convert_coco_captions(content: dict[str, Any]) -> list[Record]:
    """Return a record for each image in a COCO file's `content`, and an error record for each unknown `image_id`."""
    captions_by_image_id = defaultdict(list)
    for annotation in content["annotations"]:
        captions_by_image_id[str(annotation["image_id"])].append(annotation.get("caption"))
    records: list[Record] = [
        {**image, "captions": captions_by_image_id.get(str(image["id"]), [])} for image in content["images"]
    ]
    known_image_ids = {str(image["id"]) for image in content["images"]}
    return records + [
        {ERROR_KEY: f"the captions' image_id is not among the images ({image_id})"}
        for image_id in captions_by_image_id
        if image_id not in known_image_ids
    ]


def _convert_karpathy_image(image: dict[str, Any]) -> Record:
    """Return the record for one entry of `images` in a Karpathy file."""
    return {
        "file_name": "/".join(filter(None, (image.get("filepath"), image["filename"]))),
        "captions": [sentence["raw"] for sentence in image["sentences"]],
        "split": image.get("split"),
        "id": image.get("cocoid", image.get("imgid")),
    }


def is_flickr_token_file(text: str) -> bool:
    """Return whether one of the first ten lines of `text` has the form `name.jpg#0<TAB>caption`."""
    first_lines = list_nonblank_lines(text[:4096])[:10]
    return any(_TOKEN_LINE_PATTERN.fullmatch(line) and "\t" in line for _, line in first_lines)


def find_flickr_split_files(token_file: StoragePath) -> dict[StoragePath, str]:
    """Return the Flickr8k image lists that exist next to `token_file`, each with the split that it defines."""
    candidates = {
        token_file.with_name(f"Flickr_8k.{name}Images.txt"): split for name, split in _SPLIT_BY_FLICKR_NAME.items()
    }
    return {file: split for file, split in candidates.items() if file.exists()}


def read_flickr_token_file(source: SourceFile, text: str, settings: DataSettings) -> RecordTable:
    """Parse `text` as lines of `name.jpg#0<TAB>caption`, with splits from the Flickr8k lists next to `source`."""
    split_by_image: dict[str, str] = {}
    if settings.split_column != NO_COLUMN:
        for file, split in find_flickr_split_files(source.path).items():
            split_by_image |= dict.fromkeys(settings.decode_text(file.read_bytes(), file).split(), split)
    numbered_records: list[tuple[int, Record]] = []
    for line_number, line in list_nonblank_lines(text):
        record: Record = {ERROR_KEY: "the line is not a file name, #, a number, a tab and a caption"}
        if match := _TOKEN_LINE_PATTERN.fullmatch(line):
            image_name, caption = match.groups()
            record = {"file_name": image_name, "caption": caption, "split": split_by_image.get(image_name)}
        numbered_records.append((line_number, record))
    return RecordTable(replace(source, split=None), numbered_records, is_annotation_file=True)
