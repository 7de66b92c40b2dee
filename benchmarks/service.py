"""Load-tests the service: autoscaling, a killed replica, overload, a change of release, and a long mixed workload.

    python benchmarks/service.py NAME IMAGES [scaling overload releases soak] [--minutes 15]

NAME must have a champion in CROSSRAY_HOME, and for `releases` also a previous one. IMAGES is a directory of JPEG files.
The service has its default settings, except that it scales down after 20 s. No query is repeated, so no cache applies.
The clients share the service's cores.
"""

import argparse
import asyncio
import base64
import json
import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil

from processes import CROSSRAY_ARGV, measure_process_tree_bytes

PORT = 8017
URL = f"http://127.0.0.1:{PORT}"
REPLICA_TIMEOUT_SECONDS, ROLLOUT_TIMEOUT_SECONDS = 180, 300


class RequestRecord(NamedTuple):
    request_type: str
    status: int  # 0 if there was no response
    seconds: float


class LoadGenerator:
    """Sends requests to the service that runs as `process`, and records their status and latency."""

    def __init__(self, session: aiohttp.ClientSession, images: list[bytes], process: psutil.Process) -> None:
        self.session, self.images, self.process = session, images, process
        self.request_indices = count()
        self.records: list[RequestRecord] = []
        self.latest_text_result: dict = {}

    async def send_request(self, request_type: str) -> None:
        """Send and record one request of `request_type`, with a text and an image that were not sent before."""
        index = next(self.request_indices)
        text, image = f"a photo of thing number {index}", None
        if request_type in ("image", "mix", "match"):
            image = base64.b64encode(random.choice(self.images) + b"%d" % index).decode()
        hit = (self.latest_text_result.get("hits") or [{"id": "", "thumbnail": "/healthz"}])[0]
        route, body = {
            "text": ("/v1/search", {"text": text}),
            "image": ("/v1/search", {"image": image}),
            "mix": ("/v1/search", {"mix": [{"image": image}, {"text": text, "weight": -0.3}]}),
            "keywords": ("/v1/search", {"text": text, "keywords": True, "target": "text", "k": 50}),
            "item": ("/v1/search", {"item": hit["id"]}),
            "embeddings": ("/v1/embeddings", {"input": [text, f"{text} again"]}),
            "match": ("/v1/match", {"image": image, "text": text}),
            "invalid": ("/v1/search", {"image": "aGVsbG8="}),
            "thumbnail": (hit["thumbnail"], None),
        }[request_type]
        start_time, status = time.monotonic(), 0
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self.session.request("POST" if body else "GET", URL + route, json=body) as response:
                content, status = await response.read(), response.status
            if request_type == "text" and status == 200:
                self.latest_text_result = json.loads(content)
        self.records.append(RequestRecord(request_type, status, time.monotonic() - start_time))

    async def run_closed_loop(self, request_type: str, client_count: int, until: Awaitable) -> None:
        """Run `client_count` clients, each of which waits for its response before its next request, until `until`."""

        async def run_client() -> None:
            while not stop.done():
                await self.send_request(request_type)
                await asyncio.sleep(1 if self.records[-1].status == 429 else 0)  # a 429 has Retry-After: 1

        stop = asyncio.ensure_future(until)
        await asyncio.gather(stop, *(run_client() for _ in range(client_count)))

    async def run_open_loop(self, request_types: list[str], requests_per_second: float, until: Awaitable) -> None:
        """Send random `request_types` as Poisson arrivals, without waiting for responses, until `until` completes."""
        stop, next_request_time = asyncio.ensure_future(until), time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while not stop.done():
                next_request_time += random.expovariate(requests_per_second)
                await asyncio.sleep(next_request_time - time.monotonic())
                requests.create_task(self.send_request(random.choice(request_types)))
        await stop

    def print_report(self, title: str) -> None:
        """Print the statuses and latencies of the recorded requests and the service's memory, and clear the records."""
        status_counts = dict(Counter(record.status for record in self.records))
        print(f"{title}: {status_counts}; {measure_process_tree_bytes(self.process) / 2**30:.2f} GiB")
        milliseconds = defaultdict(list)
        for record in self.records:
            milliseconds[record.request_type, record.status].append(1000 * record.seconds)
        for (request_type, status), latencies in sorted(milliseconds.items()):
            p50, p99 = np.percentile(latencies, [50, 99])
            print(f"  {request_type} {status}: median {p50:.0f} ms, p99 {p99:.0f} ms", flush=True)
        self.records = []

    async def wait_for_text_replicas(self, expected_count: int) -> None:
        """Wait until the service reports `expected_count` text replicas, and print how long that took."""
        start_time = time.monotonic()
        while time.monotonic() - start_time < REPLICA_TIMEOUT_SECONDS:
            async with self.session.get(f"{URL}/metrics") as response:
                if re.search(rf'crossray_replicas{{encoder="text"}} {expected_count}\.0', await response.text()):
                    print(f"{expected_count} text replicas after {time.monotonic() - start_time:.0f} s")
                    return
            await asyncio.sleep(0.5)
        print(f"The service did not reach {expected_count} text replicas within {REPLICA_TIMEOUT_SECONDS} s")


async def run_scaling_scenario(load: LoadGenerator, options: argparse.Namespace) -> None:
    """Time a scale-up under load, the replacement of a killed replica, and the scale-down afterward."""

    async def scale_up_and_kill_replica() -> None:
        await load.wait_for_text_replicas(2)
        next(child for child in load.process.children(recursive=True) if ":text" in " ".join(child.cmdline())).kill()
        await load.wait_for_text_replicas(1)
        await load.wait_for_text_replicas(2)

    await load.run_closed_loop("text", 12, scale_up_and_kill_replica())
    await load.run_open_loop(["text"], 2, load.wait_for_text_replicas(1))
    load.print_report("Scale-up, a killed replica, and scale-down")


async def run_overload_scenario(load: LoadGenerator, options: argparse.Namespace) -> None:
    """Measure the capacity for images and for texts, and then send five times as many requests."""
    await load.run_closed_loop("text", 1, asyncio.sleep(5))
    load.print_report("One client")
    for request_type, client_count in (("image", 3), ("text", 12)):
        await load.run_closed_loop(request_type, client_count, asyncio.sleep(8))
        capacity = sum(record.status == 200 for record in load.records) / 8
        load.print_report(f"{client_count} clients, {capacity:.0f} per second")
        for period in ("first", "second"):
            # A light text load shows whether an overload of images delays text queries.
            text_load = load.run_open_loop(["text"], 2, asyncio.sleep(30 if request_type == "image" else 0))
            await asyncio.gather(load.run_open_loop([request_type], 5 * capacity, asyncio.sleep(30)), text_load)
            load.print_report(f"{5 * capacity:.0f} per second, the {period} 30 s")


async def run_releases_scenario(load: LoadGenerator, options: argparse.Namespace) -> None:
    """Time a rollback and a promotion under load, each until the new release answers."""

    async def change_release(*arguments: str) -> None:
        previous_release = load.latest_text_result["release"]
        command = await asyncio.create_subprocess_exec(*CROSSRAY_ARGV, *arguments, stdout=asyncio.subprocess.DEVNULL)
        await command.wait()
        start_time = time.monotonic()
        deadline = start_time + ROLLOUT_TIMEOUT_SECONDS
        while load.latest_text_result["release"] == previous_release and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        print(
            f"{arguments[0]}: {load.latest_text_result['release']} active after {time.monotonic() - start_time:.0f} s"
        )

    async def roll_back_and_promote() -> None:
        champion = f"{options.name}/{load.latest_text_result['release']['version']}"
        await change_release("rollback", options.name)
        await change_release("promote", champion)

    await load.run_open_loop(["text"] * 4 + ["image"], 5, roll_back_and_promote())
    load.print_report("Two changes of release")


async def run_soak_scenario(load: LoadGenerator, options: argparse.Namespace) -> None:
    """Send a mix of all request types for `options.minutes`, and report after each third of that time."""
    rare_types = ["item", "image", "mix", "keywords", "embeddings", "match", "invalid"]
    for period in (1, 2, 3):
        await load.run_open_loop(["text"] * 8 + ["thumbnail"] * 4 + rare_types, 12, asyncio.sleep(20 * options.minutes))
        load.print_report(f"Mixed load, period {period} of 3")


SCENARIOS = {
    "releases": run_releases_scenario,
    "scaling": run_scaling_scenario,
    "overload": run_overload_scenario,
    "soak": run_soak_scenario,
}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("images", type=Path)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--minutes", type=float, default=15, help="the duration of `soak`")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the service")
    options = parser.parse_args()
    arguments = ["serve", options.name, f"--port={PORT}", "--set=downscale_delay_s=20", "--json"]
    arguments += [f"--set={setting}" for setting in options.set]
    service = await asyncio.create_subprocess_exec(*CROSSRAY_ARGV, *arguments, stdout=asyncio.subprocess.PIPE)
    try:
        assert "url" in json.loads(await service.stdout.readline())
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=2000)) as session:
            images = [file.read_bytes() for file in options.images.glob("*.jpg")]
            load = LoadGenerator(session, images, psutil.Process(service.pid))
            await load.send_request("text")
            load.print_report("The first request")
            for name in options.scenarios:
                await SCENARIOS[name](load, options)
    finally:
        service.terminate()
        await service.wait()


if __name__ == "__main__":
    asyncio.run(main())
