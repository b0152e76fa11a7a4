"""The drift job: compares a user sample's events from before and after the active release."""

from datetime import timedelta
from functools import partial
from typing import Any

import polars as pl

from coterie.common.clock import get_current_time
from coterie.context import AppContext
from coterie.db import aliases, events, facts, jobs, releases, shared_state, users
from coterie.db.database import Transaction
from coterie.evaluation.drift import EventEmbedder, detect_drift
from coterie.events.roles import get_event_role
from coterie.features.histories import MAX_EVENTS_PER_USER
from coterie.features.snapshot import build_snapshot
from coterie.inference.encoder import UserEncoder
from coterie.releases.manifest import ENCODER_DIRECTORY
from coterie.settings import Settings
from coterie.snapshots import read_currency_converter, read_user_events

# These two limits make a check's cost independent of the size of the database.
MAX_SAMPLE_USERS = 30_000
TARGET_SAMPLE_EVENTS = 300_000
USERS_PER_BATCH = 200


def run_drift_check(settings: Settings, lease_token: str) -> dict[str, Any]:
    """Store and return the drift report, and enqueue a rebuild if it shows drift.

    Return {} if no release is active.
    """
    context = AppContext(settings)
    with context.database.begin_read() as tx:
        record = releases.get_active_release(tx)
        if record is None or record.folder is None:
            return {}
        sample = read_currency_converter(tx, settings).convert_values(_sample_events(tx, settings))
        catalogue = facts.read_catalogue_for_events(tx, sample)
    build_sample_snapshot = partial(
        build_snapshot, catalogue=catalogue, roles=settings.event_roles, timezone=settings.timezone
    )
    encoder = UserEncoder(context.fetch_cached_directory(record.folder, ENCODER_DIRECTORY))
    is_new = pl.col("received_at") > record.created_at
    report = detect_drift(
        sample.filter(~is_new),
        sample.filter(is_new),
        EventEmbedder(build_sample_snapshot, encoder.encode_snapshot),
    )
    result = report.model_dump(mode="json")
    with context.database.begin_write() as tx:
        state = shared_state.lock_state(tx)
        jobs.require_lease(tx, lease_token)
        if state.release_id == record.id:
            shared_state.update_state(tx, drift=result)
            if report.reasons and not state.pinned and _has_cooldown_elapsed(tx, settings):
                jobs.enqueue_job(tx, "rebuild", f"drift: {' '.join(report.reasons)}")
    return result


def _sample_events(tx: Transaction, settings: Settings) -> pl.DataFrame:
    """Return the event histories of random users, without the ignored event types.

    The users are drawn regardless of recent activity, so all time windows have one sampling rate.
    """
    user_ids = users.sample_user_ids(tx, MAX_SAMPLE_USERS)
    alias_map = aliases.resolve_aliases(tx, user_ids)
    canonical_ids = [user_id for user_id in user_ids if alias_map.get(user_id, user_id) == user_id]
    columns = (*events.HISTORY_COLUMNS, "received_at")
    batches = [read_user_events(tx, [], columns)]  # gives an empty sample its schema
    for start in range(0, len(canonical_ids), USERS_PER_BATCH):
        batch = read_user_events(tx, canonical_ids[start : start + USERS_PER_BATCH], columns)
        recency_rank = pl.col("timestamp").rank("ordinal", descending=True).over("user_id")
        batches.append(batch.filter(recency_rank <= MAX_EVENTS_PER_USER))
        if sum(map(len, batches)) >= TARGET_SAMPLE_EVENTS:
            break
    sample = pl.concat(batches)
    included_types = [
        event_type
        for event_type in sample["event_type"].unique()
        if get_event_role(event_type, settings.event_roles) != "ignore"
    ]
    return sample.filter(pl.col("event_type").is_in(included_types))


def _has_cooldown_elapsed(tx: Transaction, settings: Settings) -> bool:
    """A failed or rejected rebuild also starts the cool-down, as a retry would probably fail."""
    cut_off = get_current_time() - timedelta(hours=settings.drift_cooldown_hours)
    return all(
        job.finished_at and job.finished_at <= cut_off
        for job in jobs.list_recent_jobs(tx, 1, ["rebuild"])
    )
