from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coterie.events.schemas import EVENT_SCHEMA
from coterie.features.histories import MAX_EVENTS_PER_USER, tokenize_snapshot
from coterie.features.sequences import build_sequences
from coterie.features.snapshot import build_snapshot
from coterie.features.splits import (
    compute_holdout_mask,
    compute_period,
    sample_users_by_event_budget,
)
from coterie.features.vocabulary import SequenceConfig, Vocabulary
from tests.synthetic_data import START_TIME, generate_shop


def build_test_snapshot(events, catalogue=None):
    """Each of `events` is (user_id, day, item_id) or (user_id, day, item_id, event_type)."""
    rows = [
        {
            "user_id": user_id,
            "timestamp": START_TIME + timedelta(days=day),
            "item_id": item_id,
            "event_type": event_type[0] if event_type else "purchase",
        }
        for user_id, day, item_id, *event_type in events
    ]
    return build_snapshot(pl.DataFrame(rows, schema=EVENT_SCHEMA), catalogue)


def build_test_sequences(events, item_ids="abc", **overrides):
    defaults = {"step": "span", "history_steps": 4, "recency": 0, "type_weights": {}}
    vocabulary = Vocabulary(
        pl.Series([f"item:{item_id}" for item_id in item_ids]),
        np.ones(len(item_ids), np.float32),
        SequenceConfig(**defaults | overrides, words=False, period=(0, 1)),
    )
    return build_sequences(vocabulary.tokenize_snapshot(build_test_snapshot(events)), vocabulary)


def test_event_tokens_are_item_category_and_title_words():
    catalogue = pl.DataFrame({"item_id": ["a"], "title": ["Red red Kettle"], "category": ["Home"]})
    histories = tokenize_snapshot(build_test_snapshot([("u", 0, "a")], catalogue))
    assert histories.token_keys.to_list() == ["category:Home", "item:a", "word:kettle", "word:red"]
    assert histories.count_tokens().toarray().tolist() == [[1, 1, 1, 1]]


def test_selected_and_filtered_histories_expose_their_columns_without_copying():
    histories = tokenize_snapshot(generate_shop().build_snapshot())
    selected = histories.select_users(np.arange(0, histories.user_count, 2))
    filtered = histories.filter_events(histories.hour < 12)
    for subset in (histories, selected, filtered):
        for name in ("user_index", "type_index", "time", "hour", "value", "subject_index"):
            assert np.shares_memory(getattr(subset, name), getattr(subset, name))


def test_selecting_users_keeps_those_whose_events_were_filtered_out():
    events = [("u", 0, "a"), ("v", 1, "b", "refund"), ("w", 2, "c"), ("w", 3, "a")]
    histories = tokenize_snapshot(build_test_snapshot(events))
    purchases = histories.filter_events(histories.get_role_mask("purchase"))
    selected = purchases.select_users(np.array([1, 2]))
    assert selected.users["user_id"].to_list() == ["v", "w"]
    assert selected.user_offsets.tolist() == [0, 0, 2]
    assert selected.count_tokens().toarray().tolist() == [[0, 0, 0], [1, 0, 1]]


def test_simultaneous_events_share_one_step():
    sequences = build_test_sequences([("u", 0, "a"), ("u", 0, "b"), ("u", 0, "c"), ("u", 1, "a")])
    expected = [[0, 0, 0], [0, 0, 0], [1, 1, 1], [1, 0, 0]]
    assert (sequences.tokens.toarray() > 0).tolist() == expected


def test_event_mode_has_one_step_for_each_of_the_latest_events():
    events = [("u", day, item) for day, item in enumerate("aabc")]
    sequences = build_test_sequences(events, step="event", history_steps=2)
    assert (sequences.tokens.toarray() > 0).tolist() == [[0, 1, 0], [0, 0, 1]]


def test_returns_have_zero_weight_and_type_weights_apply():
    events = [("u", 0, "a", "refund"), ("u", 1, "b", "view"), ("u", 2, "c", "purchase")]
    totals = build_test_sequences(events, type_weights={"purchase": 3}).sum_steps().toarray()
    assert totals[0] == pytest.approx(np.log1p([0, 1, 3]))


def test_recency_increases_the_weight_of_the_newest_events():
    sequences = build_test_sequences([("u", 0, "a"), ("u", 1, "c")], recency=3)
    oldest_weight, _, newest_weight = sequences.sum_steps().toarray()[0]
    assert 3 < newest_weight / oldest_weight <= 4


@settings(deadline=None, max_examples=30, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from("uvw"), st.integers(0, 30), st.sampled_from("abcz")), min_size=1
    )
)
def test_steps_sum_to_log_counts_for_any_history(events):
    sequences = build_test_sequences(events)
    pairs = [(user_id, item_id) for user_id, _, item_id in events]
    user_ids = sorted({user_id for user_id, _ in pairs})
    expected_counts = [
        [pairs.count((user_id, item_id)) for item_id in "abc"] for user_id in user_ids
    ]
    assert sequences.sum_steps().toarray() == pytest.approx(np.log1p(expected_counts), abs=1e-5)
    assert np.isfinite(sequences.features).all()
    assert sequences.features[:, -1, 0].all()


def test_overlapping_histories_are_split_at_one_time():
    histories = tokenize_snapshot(generate_shop().build_snapshot())
    is_held_out = compute_holdout_mask(histories, 0.25)
    assert is_held_out.mean() == pytest.approx(0.25, abs=0.01)
    assert histories.time[~is_held_out].max() < histories.time[is_held_out].min()


def test_non_overlapping_histories_are_split_per_user():
    events = [(f"u{user}", 10 * user + day, "a") for user in range(10) for day in range(4)]
    is_held_out = compute_holdout_mask(tokenize_snapshot(build_test_snapshot(events)), 0.25)
    assert is_held_out.tolist() == [False, False, False, True] * 10


def test_a_bot_and_an_outlier_timestamp_do_not_move_the_cut_off_or_period():
    shop = generate_shop()
    event = shop.events.head(1)
    bot_events = event.sample(50_000, with_replacement=True).with_columns(
        user_id=pl.lit("bot"),
        timestamp=START_TIME + pl.duration(days=200, seconds=pl.int_range(pl.len())),
    )
    future_event = event.with_columns(pl.col("timestamp").dt.offset_by("70y"))
    clean = tokenize_snapshot(shop.build_snapshot())
    noisy = tokenize_snapshot(build_snapshot(pl.concat([shop.events, bot_events, future_event])))
    cut_offs = [
        histories.time[compute_holdout_mask(histories, 0.25)].min() for histories in (clean, noisy)
    ]
    assert noisy.event_counts.max() == MAX_EVENTS_PER_USER
    assert cut_offs[1] == pytest.approx(cut_offs[0], abs=86_400)
    assert compute_period(noisy) == pytest.approx(compute_period(clean), abs=86_400)


def test_user_sample_respects_the_event_budget():
    event_counts = np.full(100, 10)
    rng = np.random.default_rng(0)
    assert len(sample_users_by_event_budget(event_counts, 250, rng)) == 25
    assert len(sample_users_by_event_budget(event_counts, 250, rng, min_user_count=40)) == 40
    assert sample_users_by_event_budget(event_counts, 10_000, rng).tolist() == list(range(100))
