"""Times each command, Python call and HTTP request with a tiny model, which isolates Crossray's own overhead.

    python benchmarks/overheads.py [--items 100 100000]

Each item has one image and two captions, none of which it shares with another item.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from itertools import chain, count, cycle, islice, product
from pathlib import Path
from statistics import median

import benchmark_environment  # noqa: F401
import crossray
from crossray.client import Client
from processes import CROSSRAY_ARGV

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import synthetic_data, tiny_models

PORT, CALL_COUNT = 8019, 50
# Pairs of a table row's title and its formatted duration.
Timings = Iterator[tuple[str, str]]


def write_items(file: Path, item_count: int) -> Path:
    """Write `item_count` synthetic items to the parquet `file`, and return its path."""
    classes = islice(cycle(product(synthetic_data.COLORS, synthetic_data.BAR_POSITIONS)), item_count)
    rows = [
        {
            "id": str(index),
            "image": synthetic_data.draw_bar_image(color, position, index),
            "captions": [f"a {color} bar {position} {index}", f"{color} stripe number {index}"],
            "label": color,
        }
        for index, (color, position) in enumerate(classes)
    ]
    return synthetic_data.write_parquet(file, rows)


def time_commands(directory: Path, item_count: int) -> Timings:
    """Time each command once. The sequence leaves the model "t" with a champion in the workspace `directory`."""
    base, data = tiny_models.write_checkpoint(directory / "base"), write_items(directory / "items.parquet", item_count)
    commands = {
        "`--help`": ["--help"],
        "`prepare`": ["prepare", data],
        "`embed`": ["embed", base, data, directory / "out"],
        "`train`, one epoch": ["train", data, "--name=t", "--base", base, "--epochs=1"],
        "`evaluate`": ["evaluate", "t/1", data],
        "`index`": ["index", "t/1", data],
        "`index`, nothing changed": ["index", "t/1", data],
        "`audit`": ["audit", "t/1", data],
        "`promote`": ["promote", "t/1", "--force"],
        "`status`": ["status", "t"],
        "`search --text`": ["search", "t", "--text=red bar"],
        "`search --item`": ["search", "t", "--item=7"],
    }
    for title, arguments in commands.items():
        start_time = time.monotonic()
        subprocess.run([*CROSSRAY_ARGV, *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
        yield title, f"{time.monotonic() - start_time:.1f} s"


def time_calls(functions: dict[str, Callable[[str, bytes], object]]) -> Timings:
    """Yield the median duration of each of `functions`. Every call gets a new text and image, so no cache applies."""
    seeds = count(10**7)
    for title, function in functions.items():
        durations = []
        for seed in islice(seeds, CALL_COUNT):
            image = synthetic_data.draw_bar_image("red", "top", seed)
            start_time = time.monotonic()
            function(f"red {seed}", image)
            durations.append(time.monotonic() - start_time)
        yield title, f"{1000 * median(durations):.1f} ms"


def time_python_calls() -> Timings:
    """Time embedding one input with the champion, loaded in this process."""
    model = crossray.load("t")
    yield from time_calls(
        {
            "Python: embed a text": lambda text, _: model.encode_texts(text),
            "Python: embed an image": lambda _, image: model.encode_images(image),
        }
    )


def time_service(item_count: int) -> Timings:
    """Time the start of `crossray serve`, and each kind of request to it."""
    start_time = time.monotonic()
    with subprocess.Popen([*CROSSRAY_ARGV, "serve", "t", f"--port={PORT}", "--json"], stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            yield "`serve`, until ready", f"{time.monotonic() - start_time:.1f} s"
            client, thumbnail_url = Client(url), f"{url}/v1/thumbnail?id={item_count - 1}"
            yield from time_calls(
                {
                    "HTTP: embed a text": lambda text, _: client.embed_texts([text]),
                    "HTTP: search by text": lambda text, _: client.search(text=text),
                    "HTTP: search by image": lambda _, image: client.search(image=image, target="text"),
                    "HTTP: search with a filter": lambda text, _: client.search(text=text, filter={"label": "red"}),
                    "HTTP: search with keywords": lambda text, _: client.search(text=text, keywords="stripe 7"),
                    "HTTP: match": lambda text, image: client.match(image, text),
                    "HTTP: thumbnail": lambda *_: urllib.request.urlopen(thumbnail_url).read(),
                }
            )
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[100, 100_000])
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the workspaces")
    options = parser.parse_args()
    columns = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for item_count in options.items:
            directory = Path(options.keep or temporary_directory, str(item_count))
            os.environ["CROSSRAY_HOME"] = str(directory)
            columns.append({})
            timings = chain(time_commands(directory, item_count), time_python_calls(), time_service(item_count))
            for title, duration in timings:
                print(f"{item_count:,} items, {title}: {duration}", file=sys.stderr)
                columns[-1][title] = duration
    print("| | " + " | ".join(f"{item_count:,} items" for item_count in options.items) + " |")
    print("|---" * (len(columns) + 1) + "|")
    for title in columns[0]:
        print(f"| {title} | " + " | ".join(column[title] for column in columns) + " |")


if __name__ == "__main__":
    main()
