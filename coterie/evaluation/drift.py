"""Detects whether new events differ from past events by more than the shop's normal variation.

Each metric compares a window of events with the events before it. It is computed for the newest
events, and for reference windows of the same size in the second half of the past. The reference
windows give its mean and standard deviation, which include sampling noise and seasonal variation.
Every user has the same weight in each metric, so that a bot cannot cause drift.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from coterie.common.clock import get_current_time
from coterie.common.types import FloatArray
from coterie.evaluation.foresight import MAX_VALIDATION_USERS, compute_foresight
from coterie.evaluation.report import DriftMetric, DriftReport
from coterie.features.snapshot import MISSING_INDEX, Snapshot

REFERENCE_WINDOW_COUNT = 6
STANDARD_DEVIATIONS = 4  # significant even though six windows give only a rough estimate
# In a smaller window, a single basket could look like drift.
MIN_WINDOW_EVENTS = 200
MIN_WINDOW_USERS = 30
MIN_WINDOW_SHARE = 0.01  # of past events; with fewer new ones, a rebuild would give the same model


@dataclass(frozen=True)
class _Threshold:
    min_change: float  # a smaller change does not justify a rebuild, however significant it is
    reason_template: str
    is_lower_bound: bool = False  # if true, `min_change` is a share of the reference mean


_THRESHOLDS = {
    "unknown_items": _Threshold(
        0.1, "{value:.0%} of new events are about items not seen before; {normal:.0%} is normal."
    ),
    "category_shift": _Threshold(
        0.1, "{value:.0%} of activity has moved to other categories; {normal:.0%} is normal."
    ),
    "embedding_shift": _Threshold(
        0.1, "The average embedding has moved by {value:.2f}; {normal:.2f} is normal."
    ),
    "foresight": _Threshold(
        2 / 3,
        "Foresight on new events has fallen to {value:.1f}; {normal:.1f} is normal.",
        is_lower_bound=True,
    ),
}


@dataclass(frozen=True)
class EventEmbedder:
    """The functions with which the active release converts events to embeddings."""

    build_snapshot: Callable[[pl.DataFrame], Snapshot]
    encode_snapshot: Callable[[Snapshot], FloatArray]


def detect_drift(past: pl.DataFrame, new: pl.DataFrame, embedder: EventEmbedder) -> DriftReport:
    """Compare a user sample's events that arrived before (`past`) and after (`new`) the release.

    The report has no measures if there are too few events or users.
    """
    past, new = (events.sort("timestamp", pl.col("user_id").hash()) for events in (past, new))
    size = min(len(new), len(past) // (2 * REFERENCE_WINDOW_COUNT))
    window, metrics = new.tail(size), {}
    has_enough_events = size >= max(MIN_WINDOW_EVENTS, MIN_WINDOW_SHARE * len(past))
    if has_enough_events and window["user_id"].n_unique() >= MIN_WINDOW_USERS:
        starts = np.linspace(len(past) // 2, len(past) - size, REFERENCE_WINDOW_COUNT)
        references = [
            _measure_window(past.head(start), past.slice(start, size), embedder)
            for start in starts.astype(int).tolist()
        ]
        metrics = {
            name: _apply_threshold(value, [row[name] for row in references], _THRESHOLDS[name])
            for name, value in _measure_window(past, window, embedder).items()
            if all(name in row for row in references)
        }
    reasons = [
        _THRESHOLDS[name].reason_template.format(value=metric.value, normal=metric.normal)
        for name, metric in metrics.items()
        if metric.exceeded
    ]
    return DriftReport(
        checked_at=get_current_time(), reasons=reasons, new_events=len(new), measures=metrics
    )


def _apply_threshold(value: float, references: list[float], threshold: _Threshold) -> DriftMetric:
    mean = float(np.mean(references))
    noise = STANDARD_DEVIATIONS * float(np.std(references, ddof=1))
    if threshold.is_lower_bound:
        limit = mean - max(noise, threshold.min_change * abs(mean))
        return DriftMetric(value=value, normal=mean, limit=limit, exceeded=value < limit)
    limit = mean + max(noise, threshold.min_change)
    return DriftMetric(value=value, normal=mean, limit=limit, exceeded=value > limit)


def _measure_window(
    earlier: pl.DataFrame, window: pl.DataFrame, embedder: EventEmbedder
) -> dict[str, float]:
    """Return the metrics of `window` against `earlier`, omitting those that are undefined."""
    current = embedder.build_snapshot(window)
    previous = embedder.build_snapshot(earlier.tail(len(window)))
    means = [embedder.encode_snapshot(snapshot).mean(axis=0) for snapshot in (current, previous)]
    values = {
        "unknown_items": _compute_unknown_item_share(earlier, window),
        "category_shift": _compute_category_shift(current, previous),
        "embedding_shift": float(np.linalg.norm(means[0] - means[1])),
        "foresight": _compute_window_foresight(earlier, current, embedder),
    }
    return {name: value for name, value in values.items() if value is not None}


def _compute_unknown_item_share(earlier: pl.DataFrame, window: pl.DataFrame) -> float | None:
    is_unknown = ~pl.col("item_id").is_in(earlier["item_id"].drop_nulls().unique().implode())
    shares = window.drop_nulls("item_id").group_by("user_id").agg(share=is_unknown.mean())
    return float(shares["share"].to_numpy().mean()) if len(shares) else None


def _compute_category_shift(current: Snapshot, previous: Snapshot) -> float | None:
    """Return the total variation distance between the category distributions of two snapshots."""
    current_shares, previous_shares = map(_compute_category_shares, (current, previous))
    if current_shares.is_empty() or previous_shares.is_empty():
        return None
    signed_shares = pl.concat([current_shares, previous_shares.with_columns(-pl.col("share"))])
    return float(signed_shares.group_by("name").sum()["share"].abs().sum()) / 2


def _compute_category_shares(snapshot: Snapshot) -> pl.DataFrame:
    """Return the share and category name of each event that has a category. Shares sum to 1."""
    events = snapshot.events.filter(pl.col("category") != MISSING_INDEX)
    return events.select(
        share=1 / pl.len().over("user") / pl.col("user").n_unique(),
        name=snapshot.categories["category"].gather(events["category"]),
    )


def _compute_window_foresight(
    earlier: pl.DataFrame, window: Snapshot, embedder: EventEmbedder
) -> float | None:
    sampled_users = window.users.sort(pl.col("user_id").hash()).head(MAX_VALIDATION_USERS)
    snapshot = embedder.build_snapshot(earlier.join(sampled_users, on="user_id", how="semi"))
    rows = window.users["user_id"].is_in(snapshot.users["user_id"].implode()).arg_true().to_numpy()
    if not len(rows):
        return None
    score = compute_foresight(embedder.encode_snapshot(snapshot), window.select_users(rows))
    return score.foresight if score else None
