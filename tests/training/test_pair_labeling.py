"""The pair labelers, their blocks of users, and the search for offline hard negatives."""

from datetime import timedelta

import numpy as np
import polars as pl

from coterie.common.isolation import run_isolated
from coterie.events.schemas import EVENT_SCHEMA
from coterie.features.histories import tokenize_snapshot
from coterie.features.snapshot import build_snapshot
from coterie.features.vocabulary import Vocabulary
from coterie.settings.model import ModelSettings
from coterie.training.pair_labeling import BLOCK_SIZE, create_pair_labeler, split_into_blocks
from tests.synthetic_data import START_TIME


def build_labeler(users, weights=None, **settings):
    """Each of `users` is (categories, hour, event_type), with one letter per category."""
    events = [
        {
            "user_id": f"u{index}",
            "category": category,
            "timestamp": START_TIME + timedelta(hours=hour),
            "event_type": event_type,
        }
        for index, (categories, hour, event_type) in enumerate(users)
        for category in categories
    ]
    histories = tokenize_snapshot(build_snapshot(pl.DataFrame(events, schema=EVENT_SCHEMA)))
    weights = np.ones(len(histories.token_keys)) if weights is None else np.array(weights)
    return create_pair_labeler(
        histories,
        Vocabulary(histories.token_keys, weights, sequence_config=None),
        ModelSettings(**settings),
    )


def label_first_user(labeler, user_count):
    """Return [positives, negatives] of user 0, as lists of rows."""
    masks = labeler.label_pairs(np.arange(user_count))
    return [np.flatnonzero(mask[0]).tolist() for mask in (masks.positive, masks.negative)]


def test_classic_rule_requires_shared_purchased_categories_and_shared_hours():
    users = [
        ("abc", 9, "purchase"),
        ("abcd", 9, "purchase"),
        ("ab", 9, "purchase"),
        ("xyz", 9, "purchase"),
        ("abc", 20, "purchase"),
        ("abc", 9, "view"),
    ]
    labeler = build_labeler(users, rule="classic")
    assert label_first_user(labeler, len(users)) == [[1], [3, 4, 5]]
    assert labeler.explain_triplet(0, 1, 4) == (
        "Shares 3 categories and 1 active hours with the positive; 3 and 0 with the negative."
    )
    labeler = build_labeler(users, rule="classic", shared_categories=2)
    assert label_first_user(labeler, len(users))[0] == [1, 2]


def test_rarity_rule_ranks_one_high_weight_token_above_two_low_weight_tokens():
    users = [(categories, 9, "purchase") for categories in ("abr", "ab", "r", "x", "x", "x")]
    labeler = build_labeler(users, weights=[1, 1, 3, 1], positives=1)
    assert label_first_user(labeler, len(users)) == [[2], [3, 4, 5]]
    assert "category r" in labeler.explain_triplet(0, 2, 3)


def test_blocks_partition_the_users_and_have_a_bounded_size():
    blocks = split_into_blocks(10_000, np.random.default_rng(0))
    assert max(map(len, blocks)) <= BLOCK_SIZE
    assert sorted(np.concatenate(blocks)) == list(range(10_000))


def test_offline_mining_finds_the_nearest_negative(tmp_path):
    negative_mask = np.zeros((4, 4), bool)
    negative_mask[0, [2, 3]] = True
    path = tmp_path / "blocks.npz"
    np.savez(
        path,
        user_count=4,
        block_count=1,
        rows0=[3, 2, 1, 0],
        embeddings0=np.array([[0], [1], [2], [3]], np.float32),
        negative0=negative_mask,
    )
    negative_rows = run_isolated(
        "coterie.training.nearest_negatives:search_nearest_negatives", path=path
    )
    assert negative_rows == [-1, -1, -1, 1]
