"""The Prometheus metrics of `/metrics`. Every request passes an ingress replica, so all are recorded there."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.metrics_core import Metric

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """The metrics of one ingress replica."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        options: Any = {"namespace": "crossray", "registry": self.registry}
        self.requests = Counter("requests", "HTTP requests", ["route", "status", "release"], **options)
        self.stage_seconds = Histogram(
            "stage_seconds", "Duration of each stage", ["stage", "release"], buckets=_BUCKET_SECONDS, **options
        )
        self.cache_lookups = Counter("cache_lookups", "Query vector cache lookups", ["result", "release"], **options)
        self.load_failures = Counter("release_load_failures", "Failed attempts to load a release", **options)
        self.release_info = Gauge("release_info", "The release being served", ["release", "snapshot"], **options)
        self.index_age = Gauge("index_age_seconds", "Time since the served index's data was read", **options)
        self.pending_inputs = Gauge("waiting_inputs", "Inputs admitted and not yet answered", ["encoder"], **options)
        self.replicas = Gauge("replicas", "Running replicas of the served release", ["encoder"], **options)

    def collect_with_label(self, ingress_id: str) -> list[Metric]:
        """Return all metric families, with the label `ingress` set to `ingress_id` on every sample."""
        families = list(self.registry.collect())
        for family in families:
            family.samples = [
                sample._replace(labels={**sample.labels, "ingress": ingress_id}) for sample in family.samples
            ]
        return families


@dataclass(frozen=True)
class MergedCollector:
    """Merges the metrics of several ingress replicas, so that one scrape through the load balancer sees them all."""

    families_per_replica: list[list[Metric]]

    def collect(self) -> Iterator[Metric]:
        """Yield each metric family once, with the samples of every replica."""
        for merged, *others in zip(*self.families_per_replica, strict=True):
            merged.samples += [sample for family in others for sample in family.samples]
            yield merged
