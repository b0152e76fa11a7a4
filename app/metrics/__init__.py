"""Prometheus metrics. API processes count their traffic, and `StateCollector` adds the gauges."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

from app.metrics.state_collector import StateCollector
from coterie.context import AppContext
from coterie.ingestion.batches import IngestResponse
from coterie.serving.poller import POLLER_PROBLEMS, ServingStatePoller

_MULTIPROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client reads it on import.
_LATENCY_BUCKETS = (0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)
_EVENT_OUTCOMES = ("accepted", "updated", "duplicate", "dropped", "rejected")


class Metrics:
    """The metrics registry of one API process."""

    def __init__(self, context: AppContext, poller: ServingStatePoller) -> None:
        self._poller = poller
        self._registry = CollectorRegistry()
        # In multiprocess mode the counters are collected from files, and must not be registered.
        counter_registry = None if _MULTIPROCESS_VARIABLE in os.environ else self._registry
        if counter_registry is None:
            multiprocess.MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        self._registry.register(StateCollector(context, poller))

        def create_counter(name: str, description: str, label: str, *label_values: str) -> Counter:
            counter = Counter(f"coterie_{name}", description, [label], registry=counter_registry)
            # Prometheus sees the first increase of a series only if it was exported as 0 before.
            for label_value in label_values:
                counter.labels(label_value)
            return counter

        self._events = create_counter(
            "events", "Events sent over HTTP.", "outcome", *_EVENT_OUTCOMES
        )
        self._rejections = create_counter("rejections", "Rejected events, by cause.", "code")
        self._degraded_seconds = create_counter(
            "degraded_seconds",
            "Time that API processes had a problem.",
            "problem",
            *POLLER_PROBLEMS,
        )
        self._latency = Histogram(
            "coterie_request_seconds",
            "Request latency, by route template.",
            ["method", "route", "status"],
            buckets=_LATENCY_BUCKETS,
            registry=counter_registry,
        )
        # Caches the result of `Histogram.labels`, which takes microseconds per call.
        self._latency_series: dict[tuple[str, str, int], Histogram] = {}

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        labels = (method, route, status)
        if labels not in self._latency_series:
            self._latency_series[labels] = self._latency.labels(*labels)
        self._latency_series[labels].observe(seconds)

    def count_events(self, response: IngestResponse) -> None:
        counts = (
            response.accepted,
            response.updated,
            response.duplicates,
            response.dropped,
            len(response.rejected),
        )
        for outcome, count in zip(_EVENT_OUTCOMES, counts, strict=True):
            self._events.labels(outcome).inc(count)
        for rejection in response.rejected:
            self._rejections.labels(rejection.code).inc()

    async def count_degraded_seconds(self) -> None:
        """Increment the counter of each current poller problem every second, until cancelled.

        A counter is summed over all API processes. A gauge would describe only the scraped one.
        """
        while True:
            for problem in self._poller.problems:
                self._degraded_seconds.labels(problem).inc()
            await asyncio.sleep(1)

    def render_exposition(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        return generate_latest(self._registry)


@contextmanager
def enable_multiprocess_metrics() -> Iterator[None]:
    """Make processes that start inside this block share counters through memory-mapped files."""
    # Prefer tmpfs: on a full disk, a write to a memory-mapped file raises SIGBUS.
    parent_directory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="coterie-metrics-", dir=parent_directory) as directory:
        os.environ[_MULTIPROCESS_VARIABLE] = directory
        try:
            yield
        finally:
            del os.environ[_MULTIPROCESS_VARIABLE]
