"""What the server tells Prometheus. Counts are summed over the workers, and the rest is from the one that is asked."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest, values
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from sidmill.serving.following import Follower
from sidmill.tables.times import UNIX_SECONDS

FOLDER = "PROMETHEUS_MULTIPROC_DIR"
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10)
# Each is counted by slot.
COUNTS = {
    "history_keys": "Different keys in each request's histories",
    "unknown_keys": "Those of them that the release lacks",
    "lists": "Lists recommended",
    "fallback_lists": "Lists of popular items, for a history with no known key",
    "short_lists": "Lists with fewer items than were asked for",
}


def sum_over_processes(folder: Path) -> None:
    """Have this process and its forks keep their counts in files in `folder`."""
    folder.mkdir()
    os.environ[FOLDER] = str(folder)
    values.ValueClass = values.get_value_class()  # which was chosen on import


class Metrics(Collector):
    def __init__(self, follower: Follower) -> None:
        self.follower, self.registry = follower, CollectorRegistry()
        self.registry.register(self)
        several = FOLDER in os.environ
        (MultiProcessCollector if several else ProcessCollector)(registry=self.registry)
        own = None if several else self.registry
        self.requests = Counter("sidmill_requests", "Requests answered", ["route", "status"], registry=own)
        self.seconds = Histogram("sidmill_request_seconds", "Time to answer", ["route"], registry=own, buckets=BUCKETS)
        self._counts = {name: Counter(f"sidmill_{name}", text, ["slot"], registry=own) for name, text in COUNTS.items()}

    def count(self, slot: str, **amounts: int) -> None:
        """Add to some of `COUNTS`."""
        for name, amount in amounts.items():
            self._counts[name].labels(slot).inc(amount)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        release, recommender = (served := self.follower.served).finder.release, served.recommender
        items = GaugeMetricFamily("sidmill_items", "Items being served", labels=["release", "recommender"])
        items.add_metric([release.name, recommender.name if recommender else ""], len(release))
        yield items
        refused = self.follower.refused is not None
        yield GaugeMetricFamily("sidmill_refused", "1 while the newest release cannot be taken up", refused)
        yield GaugeMetricFamily("sidmill_model_age_seconds", "Since it was written", time.time() - served.written)
        newest = recommender._model.provenance.newest if recommender else None
        if newest and UNIX_SECONDS[0] <= newest <= UNIX_SECONDS[1]:  # any other time gives only a sequence
            text = "Since the newest event that the recommender has learnt"
            yield GaugeMetricFamily("sidmill_newest_event_age_seconds", text, time.time() - newest)

    def text(self) -> bytes:
        return generate_latest(self.registry)
