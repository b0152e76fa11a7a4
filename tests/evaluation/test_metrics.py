import numpy as np
import polars as pl
import pytest

from coterie.evaluation.foresight import compute_foresight, select_token_kind
from coterie.evaluation.metrics import (
    compute_distance_histograms,
    compute_label_agreement,
    compute_match_threshold,
    compute_retrieval_metrics,
)
from coterie.features.histories import tokenize_snapshot
from coterie.features.snapshot import build_snapshot
from tests.synthetic_data import generate_shop

SHOP = generate_shop()
COSINES = np.array(
    [[1, 0.9, 0.5, 0], [0.9, 1, 0.2, 0.1], [0.5, 0.2, 1, 0.3], [0, 0.1, 0.3, 1]], np.float32
)
IS_POSITIVE = np.array([[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]], bool)


def test_foresight_is_high_for_true_groups_and_zero_for_random_embeddings():
    true_embeddings = np.eye(4, dtype=np.float32)[SHOP.groups["group"].to_numpy()]
    random_embeddings = np.random.default_rng(0).normal(size=(240, 64))
    true_score, random_score = (
        compute_foresight(embeddings, SHOP.build_snapshot())
        for embeddings in (true_embeddings, random_embeddings)
    )
    assert true_score.foresight > 20 * true_score.error
    assert abs(random_score.foresight) < 4 * random_score.error


def test_foresight_is_zero_when_all_neighbours_are_the_most_active_users():
    active_events = generate_shop(sizes=(6,) * 4, events_per_user=300, seed=1).events
    events = pl.concat([SHOP.events, active_events.with_columns(user_id="z" + pl.col("user_id"))])
    embeddings = np.r_[np.ones(240), np.linspace(2, 3, 24)][:, None]
    score = compute_foresight(embeddings, build_snapshot(events))
    assert abs(score.foresight) < score.error


def test_foresight_is_none_for_too_few_users():
    assert compute_foresight(np.eye(10), generate_shop(sizes=(5, 5)).build_snapshot()) is None


def test_token_kind_is_category_when_items_are_unique():
    unique_item_events = SHOP.events.with_columns(item_id=pl.format("{}", pl.row_index()))
    assert select_token_kind(tokenize_snapshot(SHOP.build_snapshot())) == "item"
    assert select_token_kind(tokenize_snapshot(build_snapshot(unique_item_events))) == "category"


def test_retrieval_metrics_match_known_values():
    result = compute_retrieval_metrics(COSINES, IS_POSITIVE)
    assert (result.recall_at_1, result.recall_at_5) == (0.5, 1)
    assert result.mean_average_precision == pytest.approx(((1 / 2 + 2 / 3) / 2 + 1) / 2)


def test_distance_histograms_match_known_values():
    result = compute_distance_histograms(COSINES, COSINES == 0.5, COSINES == 0)
    assert result.ratio == pytest.approx(1 / 2**0.5)
    assert (sum(result.positive), len(result.edges)) == (1, len(result.negative) + 1)


def test_match_threshold_separates_positives_from_other_pairs():
    result = compute_match_threshold(COSINES, (COSINES >= 0.5) & (COSINES < 1))
    assert (result.cosine, result.true_match_rate, result.false_match_rate) == (0.5, 1, 0)


def test_label_agreement_does_not_depend_on_label_names():
    agreement = compute_label_agreement([1, 1, 2, 2], list("bbaa"))
    assert agreement == pytest.approx({"ami": 1, "nmi": 1})
    assert compute_label_agreement([1, 2, 1, 2], list("bbaa"))["nmi"] == pytest.approx(0)
