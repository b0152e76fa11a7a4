from datetime import timedelta
from functools import partial

import polars as pl
import pytest

from coterie.evaluation.drift import EventEmbedder, detect_drift
from coterie.features.snapshot import build_snapshot
from coterie.inference.encoder import UserEncoder
from coterie.releases.manifest import ENCODER_DIRECTORY
from tests.helpers import list_stored_jobs, scrape_metrics, send_events
from tests.installation import serialize_events
from tests.synthetic_data import generate_shop


def generate_later_events(seed=1, events_per_user=4):
    """Return 15 days of events that follow those of `shop`, from the same distribution."""
    events = generate_shop(events_per_user=events_per_user, days=15, seed=seed).events
    return events.with_columns(pl.col("timestamp") + timedelta(days=90))


def replace_item_ids(events):
    return events.with_columns(item_id="new-" + pl.col("item_id"))


def concentrate_on_one_item(events):
    """Replace the item and category of every second event with one fixed pair."""
    is_unchanged = pl.int_range(pl.len()) % 2 == 0
    return events.with_columns(
        pl.when(is_unchanged).then(column).otherwise(pl.lit(value)).alias(column)
        for column, value in (("item_id", "i00000"), ("category", "baby A"))
    )


def shuffle_user_ids(events):
    """Keep the item frequencies, but change which users the events belong to."""
    return events.with_columns(pl.col("user_id").shuffle(0))


def add_bot_events(events):
    bot_events = replace_item_ids(concentrate_on_one_item(events)).head(200)
    return pl.concat([events, bot_events.with_columns(user_id=pl.lit("r"))])


@pytest.fixture(scope="module")
def find_exceeded_measures(built_home, shop):
    """A function from new events to the exceeded measures' names, or None if none was computed."""
    encoder = UserEncoder(next(built_home.glob(f"releases/*/{ENCODER_DIRECTORY}")))
    embedder = EventEmbedder(partial(build_snapshot, catalogue=shop.items), encoder.encode_snapshot)

    def find_measures(new_events):
        measures = detect_drift(shop.events, new_events, embedder).measures
        if not measures:
            return None
        return {name for name, measure in measures.items() if measure.exceeded}

    return find_measures


@pytest.mark.parametrize("seed", range(1, 6))
def test_an_unchanged_distribution_is_not_drift(find_exceeded_measures, seed):
    assert find_exceeded_measures(generate_later_events(seed, events_per_user=seed)) == set()


def test_one_bot_is_not_drift(find_exceeded_measures):
    assert find_exceeded_measures(add_bot_events(generate_later_events())) == set()


@pytest.mark.parametrize(
    ("shift_events", "expected_measures"),
    [
        (replace_item_ids, {"unknown_items"}),
        (concentrate_on_one_item, {"category_shift", "embedding_shift"}),
        (shuffle_user_ids, {"foresight"}),
    ],
)
def test_each_kind_of_shift_exceeds_its_measure(
    find_exceeded_measures, shift_events, expected_measures
):
    assert expected_measures <= find_exceeded_measures(shift_events(generate_later_events()))


@pytest.mark.parametrize("event_count", [0, 50])
def test_no_measure_is_computed_from_too_few_events(find_exceeded_measures, event_count):
    events = replace_item_ids(generate_later_events()).head(event_count)
    assert find_exceeded_measures(events) is None


@pytest.mark.parametrize(("cooldown_hours", "expected_rebuild_count"), [(0, 1), (6, 0)])
def test_drift_is_reported_and_enqueues_a_rebuild_after_the_cooldown(
    built_installation, create_client, run_job, cooldown_hours, expected_rebuild_count
):
    built_installation.settings["drift_cooldown_hours"] = cooldown_hours
    client = create_client(built_installation)
    events = replace_item_ids(generate_later_events())
    send_events(client, *serialize_events(events)).raise_for_status()
    run_job(built_installation, "drift")
    reasons = client.get("/v1/status").json()["drift"]["reasons"]
    assert "items not seen before" in reasons[0]
    metrics = scrape_metrics(client)
    assert metrics["drifting",] == metrics["drift_exceeded", "unknown_items"] == 1
    rebuilds = list_stored_jobs(built_installation, "rebuild")
    queued_reasons = [job.reason for job in rebuilds if not job.is_finished]
    assert queued_reasons == [f"drift: {' '.join(reasons)}"] * expected_rebuild_count
