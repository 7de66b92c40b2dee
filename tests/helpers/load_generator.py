"""Sends searches to a service continuously, and checks each response against the model that it names."""

import base64
import threading
from itertools import cycle

import httpx
import numpy as np

from crossray.inference.encoder import Encoder
from crossray.modality import MODALITIES
from helpers import synthetic_data

QUERY_TEXT = "a blue bar at the left"
QUERY_IMAGE = synthetic_data.draw_bar_image("blue", "left", 9999)


class LoadGenerator:
    """A context manager that searches `url` from `thread_count` threads, and asserts on exit that no request failed.

    `model_directories` maps each version number to its model, and `rows` has every item that is ever indexed.
    """

    def __init__(self, url, model_directories, rows, thread_count=3, interval_seconds=0.1):
        self.client = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.observed_releases = set()  # pairs of a version number and a snapshot number
        self._failures = []
        self._interval_seconds = interval_seconds
        self._stop_event = threading.Event()
        self._threads = [threading.Thread(target=self._search_until_stopped) for _ in range(thread_count)]
        self._expected_scores = {}
        item_ids = [row["id"] for row in rows]
        for version, directory in model_directories.items():
            encoder = Encoder(directory, "cpu", "fp32")
            image_vectors = encoder.encode_images([row["image"] for row in rows])
            query_vectors = {"text": encoder.encode_texts(QUERY_TEXT), "image": encoder.encode_images(QUERY_IMAGE)}
            for modality, vector in query_vectors.items():
                self._expected_scores[version, modality] = dict(zip(item_ids, image_vectors @ vector, strict=True))

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        for thread in self._threads:
            thread.join()
        self.client.close()
        assert self._failures == []

    def send_search(self, modality="text"):
        """Search once and check the scores. Returns the release as (version, snapshot), and the set of hit ids."""
        query = QUERY_TEXT if modality == "text" else base64.b64encode(QUERY_IMAGE).decode()
        response = self.client.post("/v1/search", json={modality: query, "k": 100, "distinct": False})
        assert response.status_code == 200, response.text
        release, hits = response.json()["release"], response.json()["hits"]
        expected = [self._expected_scores[release["version"], modality][hit["id"]] for hit in hits]
        np.testing.assert_allclose([hit["score"] for hit in hits], expected, atol=1e-4)
        return (release["version"], release["snapshot"]), {hit["id"] for hit in hits}

    def get_reported_error(self):
        """Return the `problem` field of `/readyz`, or an empty string."""
        return self.client.get("/readyz").json()["problem"] or ""

    def _search_until_stopped(self):
        for modality in cycle(MODALITIES):
            if self._stop_event.wait(self._interval_seconds):
                return
            try:
                self.observed_releases.add(self.send_search(modality)[0])
            except (AssertionError, httpx.HTTPError) as error:
                self._failures.append(error)
