"""Gauges of jobs, releases and drift. Each scrape reads them, so all API processes agree."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coterie.common.clock import get_current_time
from coterie.common.errors import UnavailableError
from coterie.context import AppContext
from coterie.job_specs import JOB_SPECS
from coterie.queries.status import MonitoredState, get_monitored_state
from coterie.serving.poller import ServingStatePoller
from coterie.serving.state import LoadedRelease

_JOB_LABELS = ["kind", "status"]


class StateCollector(Collector):
    def __init__(self, context: AppContext, poller: ServingStatePoller) -> None:
        self._context, self._poller = context, poller

    def collect(self) -> Iterable[Metric]:
        state = self._read_monitored_state()
        yield _build_gauge(
            "database_up", "Whether this scrape could read the database.", state is not None
        )
        if state is not None:
            yield from _collect_shared_state_gauges(state)
            yield from _collect_job_gauges(state)
        free_bytes = shutil.disk_usage(self._context.settings.home).free
        yield _build_gauge("disk_free_bytes", "Free space in the home directory.", free_bytes)
        if loaded_release := self._poller.state.loaded_release:
            yield from _collect_release_gauges(loaded_release)

    def _read_monitored_state(self) -> MonitoredState | None:
        """Return None if the database is unavailable."""
        if self._poller.poll_error:  # Waiting for the database would make the scrape time out.
            return None
        try:
            return get_monitored_state(self._context)
        except UnavailableError:
            return None


def _collect_release_gauges(loaded_release: LoadedRelease) -> Iterator[Metric]:
    record, release = loaded_release.record, loaded_release.embedding_table.release
    age_seconds = (get_current_time() - record.created_at).total_seconds()
    yield _build_gauge("release_id", "The release that this process serves.", record.id)
    yield _build_gauge("release_age_seconds", "Time since the release was built.", age_seconds)
    yield _build_gauge("release_users", "Users in the release.", record.user_count)
    yield _build_gauge("release_communities", "Communities in the release.", record.community_count)
    yield _build_gauge("index_recall", "Recall at 10 of the index.", release.manifest.index_recall)
    yield _build_labelled_gauge(
        "foresight",
        "Held-out foresight of the model and its baselines.",
        ["model"],
        {(name,): score for name, score in record.scores.items()},
    )
    if (kept_share := release.communities.summary.kept_share) is not None:
        yield _build_gauge(
            "community_churn",
            "Share of users who changed community in the rebuild.",
            1 - kept_share,
        )


def _collect_shared_state_gauges(state: MonitoredState) -> Iterator[Metric]:
    yield _build_gauge("release_pinned", "Whether a release is pinned.", state.is_pinned)
    yield _build_gauge("pending_erasures", "Erased ids still in files.", state.pending_erasures)
    yield _build_gauge(
        "drifting", "Whether the last check found drift.", bool(state.drift.get("reasons"))
    )
    measures = state.drift.get("measures", {})
    for field in ("value", "normal", "limit", "exceeded"):
        yield _build_labelled_gauge(
            f"drift_{field}",
            f"The field `{field}` of each drift measure.",
            ["measure"],
            {(name,): measure[field] for name, measure in measures.items()},
        )


def _collect_job_gauges(state: MonitoredState) -> Iterator[Metric]:
    counts = {
        (kind, status): sum((job.kind, job.status) == (kind, status) for job in state.active_jobs)
        for kind in JOB_SPECS
        for status in ("queued", "running")
    }
    yield _build_labelled_gauge("jobs", "Queued and running jobs.", _JOB_LABELS, counts)
    yield _build_labelled_gauge(
        "job_last_end_timestamp_seconds",
        "When the last job of this kind and status finished.",
        _JOB_LABELS,
        {
            (job.kind, job.status): job.finished_at.timestamp()
            for job in state.last_finished_jobs
            if job.finished_at
        },
    )
    yield _build_labelled_gauge(
        "job_last_duration_seconds",
        "Run time of the last job of this kind and status.",
        _JOB_LABELS,
        {
            (job.kind, job.status): (job.finished_at - job.started_at).total_seconds()
            for job in state.last_finished_jobs
            if job.started_at and job.finished_at
        },
    )
    yield _build_gauge(
        "job_wait_seconds",
        "Age of the oldest job that is claimable and has not started.",
        state.longest_job_wait.total_seconds(),
    )


def _build_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"coterie_{name}", description, value)


def _build_labelled_gauge(
    name: str, description: str, label_names: list[str], samples: Mapping[Any, float]
) -> Metric:
    """`samples` maps a tuple with one value for each of `label_names` to the gauge's value."""
    family = GaugeMetricFamily(f"coterie_{name}", description, labels=label_names)
    for label_values, value in samples.items():
        family.add_metric(label_values, value)
    return family
