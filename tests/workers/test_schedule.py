from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from coterie.common.clock import get_current_time
from coterie.db import shared_state
from tests.helpers import build_event, complete_job, list_stored_jobs, send_events
from workers.schedule import run_tick

NIGHTLY_SCHEDULE = "0 3 * * *"


def backdate_state(installation, **ages):
    """Set each named timestamp of the shared state to its age before the current time."""
    timestamps = {name: get_current_time() - age for name, age in ages.items()}
    with installation.context.database.begin_write() as tx:
        shared_state.update_state(tx, **timestamps)


def collect_due_kinds(installation):
    """Run a tick, and return the kinds of the claimable jobs."""
    return {job.kind for job in run_tick(installation.context)}


def test_missed_times_and_concurrent_ticks_enqueue_one_rebuild(empty_installation, create_client):
    empty_installation.settings["rebuild_schedule"] = NIGHTLY_SCHEDULE
    send_events(create_client(empty_installation), build_event())
    assert "rebuild" not in collect_due_kinds(empty_installation)
    backdate_state(empty_installation, scheduled_at=timedelta(days=3))
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_tick, [empty_installation.context] * 8))
    (job,) = list_stored_jobs(empty_installation, "rebuild")
    complete_job(empty_installation, job)
    assert "rebuild" not in collect_due_kinds(empty_installation)


def test_a_scheduled_rebuild_is_skipped_until_an_input_changes(built_installation, create_client):
    built_installation.settings["rebuild_schedule"] = NIGHTLY_SCHEDULE
    backdate_state(built_installation, scheduled_at=timedelta(days=2))
    assert collect_due_kinds(built_installation) == {"cleanup", "map"}
    send_events(create_client(built_installation), build_event())
    backdate_state(built_installation, scheduled_at=timedelta(days=2))
    assert {"rebuild", "refresh"} < collect_due_kinds(built_installation)


def test_a_changed_release_setting_makes_a_scheduled_rebuild_due(built_installation):
    built_installation.settings |= {"rebuild_schedule": NIGHTLY_SCHEDULE, "seed": 7}
    backdate_state(built_installation, scheduled_at=timedelta(days=2))
    assert "rebuild" in collect_due_kinds(built_installation)


@pytest.mark.parametrize(("utc_hour", "is_due"), [(17, False), (18, True)])
def test_the_schedule_uses_the_timezone_setting(
    create_installation, create_client, monkeypatch, utc_hour, is_due
):
    def set_scheduler_time(hour, minute):
        timestamp = datetime(2026, 5, 1, hour, minute, tzinfo=UTC)
        monkeypatch.setattr("workers.schedule.get_current_time", lambda: timestamp)

    installation = create_installation(rebuild_schedule=NIGHTLY_SCHEDULE, timezone="Asia/Tokyo")
    send_events(create_client(installation), build_event())
    set_scheduler_time(12, 0)
    run_tick(installation.context)
    set_scheduler_time(utc_hour, 1)
    assert ("rebuild" in collect_due_kinds(installation)) == is_due


def test_drift_is_checked_once_per_interval_and_only_after_new_events(
    built_installation, api_client
):
    backdate_state(built_installation, switched_at=timedelta(hours=2))
    assert "drift" not in collect_due_kinds(built_installation)
    send_events(api_client, build_event())
    assert "drift" in collect_due_kinds(built_installation)
    complete_job(built_installation, *list_stored_jobs(built_installation, "drift"))
    assert "drift" not in collect_due_kinds(built_installation)
