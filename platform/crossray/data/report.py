"""Reports on a prepared dataset: the CSV file of rejected rows, and the HTML contact sheet."""

import base64
import csv
from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import pyarrow as pa

from crossray.preprocessing.image import create_thumbnail

MAX_SAMPLE_ITEMS = 48
_MAX_DISPLAYED_REJECTS = 200
_MAX_DISPLAYED_CAPTIONS = 5  # of each item
_MAX_DISPLAYED_CHARACTERS = 500  # of each value
_THUMBNAIL_DIMENSION = 200
_REJECT_COLUMN_BY_HEADER = {"id": "id", "reason": "reject_reason", "file": "file", "row": "row"}
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_HTML_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Crossray dataset</title>
<style>
body { font: 14px/1.4 system-ui, sans-serif; margin: 2rem; overflow-wrap: anywhere }
.sheet { display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)) }
figure, p { margin: 0 0 .3rem } img { max-width: 100%; outline: 1px solid #ddd } small { color: #555 }
td, th { padding: .15rem 1rem .15rem 0; text-align: left; vertical-align: top }
</style>"""


def count_reject_reasons(rejected_rows: pa.Table) -> dict[str, int]:
    """Return the number of `rejected_rows` for each reason, most frequent first, ignoring details in parentheses."""
    reasons = (reason.partition(" (")[0] for reason in rejected_rows["reject_reason"].to_pylist())
    return dict(Counter(reasons).most_common())


def write_rejects(path: Path, rejected_rows: pa.Table) -> None:
    """Write the id, reason, file and row number of `rejected_rows` to `path`, as a CSV file for spreadsheets."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)  # some spreadsheets also split at unquoted semicolons
        writer.writerow(_REJECT_COLUMN_BY_HEADER)
        writer.writerows(map(_escape_formula, cells) for cells in _list_reject_cells(rejected_rows))


def write_contact_sheet(
    path: Path,
    statistics: dict[str, Any],
    sample_items: pa.Table,
    sample_images: Sequence[bytes | None],
    rejected_rows: pa.Table,
) -> None:
    """Write a self-contained HTML page with `statistics`, `sample_items` and the first `rejected_rows` to `path`.

    `sample_images` has each sample item's stored image, or None. The page shows them as decoded for the model.
    """
    cards = [_render_item(item, image) for item, image in zip(sample_items.to_pylist(), sample_images, strict=True)]
    reject_cells = _list_reject_cells(rejected_rows[:_MAX_DISPLAYED_REJECTS])
    sections = [
        _HTML_HEAD,
        "<h1>Dataset</h1>",
        _render_table([(name.replace("_", " "), _format_statistic(value)) for name, value in statistics.items()]),
        f"<h2>Samples</h2><div class=sheet>{''.join(cards)}</div>",
        f"<h2>Rejects: {len(reject_cells):,} of {len(rejected_rows):,}</h2>",
        _render_table([list(_REJECT_COLUMN_BY_HEADER), *reject_cells]) if reject_cells else "",
    ]
    path.write_text("\n".join(sections), encoding="utf-8")


def _list_reject_cells(rejected_rows: pa.Table) -> list[list[object]]:
    """Return the id, reason, file and row number of each of `rejected_rows`."""
    return [list(row.values()) for row in rejected_rows.select(list(_REJECT_COLUMN_BY_HEADER.values())).to_pylist()]


def _escape_formula(cell: object) -> object:
    """Prefix `cell` with an apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def _escape_html(value: object) -> str:
    """Return `value` as HTML text, truncated to `_MAX_DISPLAYED_CHARACTERS`."""
    return escape(str(value)[:_MAX_DISPLAYED_CHARACTERS])


def _format_statistic(value: object) -> object:
    """Return a dictionary of counts as one line of text, and any other `value` unchanged."""
    return "; ".join(f"{name}: {count:,}" for name, count in value.items()) if isinstance(value, dict) else value


def _render_table(rows: Sequence[Sequence[object]]) -> str:
    """Return `rows` as an HTML table."""
    html_rows = ("<tr>" + "".join(f"<td>{_escape_html(cell)}" for cell in row) for row in rows)
    return f"<table>{''.join(html_rows)}</table>"


def _render_item(item: dict[str, Any], image: bytes | None) -> str:
    """Return an HTML figure with an inline thumbnail of `image`, and the id, split, label, group and captions."""
    thumbnail = ""
    if image:
        encoded_jpeg = base64.b64encode(create_thumbnail(image, _THUMBNAIL_DIMENSION)).decode()
        thumbnail = f'<img alt="" src="data:image/jpeg;base64,{encoded_jpeg}">'
    details = " · ".join(filter(None, (item["split"], item["label"], item["group"])))
    heading = f"<p><b>{_escape_html(item['id'])}</b> <small>{_escape_html(details)}</small></p>"
    captions = "".join(f"<p dir=auto>{_escape_html(text)}</p>" for text in item["captions"][:_MAX_DISPLAYED_CAPTIONS])
    return f"<figure>{thumbnail}<figcaption>{heading}{captions}</figcaption></figure>"
