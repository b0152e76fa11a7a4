import numpy as np
import pytest
from sklearn.metrics import silhouette_score

from coterie.communities import map_layout
from tests.communities.factories import embed_users
from tests.synthetic_data import generate_shop


@pytest.fixture(scope="module")
def shop():
    return generate_shop((40,) * 5)


@pytest.fixture(scope="module")
def first_layout(shop):
    return map_layout.compute_map_layout(embed_users(shop.build_snapshot()), 0, None)


def test_groups_are_separated_in_the_layout(shop, first_layout):
    rows, xy = first_layout
    assert silhouette_score(xy, shop.groups["group"].to_numpy()[rows]) > 0.6
    assert np.abs(xy).max() == 1


def test_coordinates_are_stable_after_retraining(shop, first_layout):
    rows, xy = first_layout
    remaining_rows = np.where(rows % 10 == 0, -1, rows)
    embeddings = embed_users(shop.build_snapshot(), seed=1)
    _, new_xy = map_layout.compute_map_layout(embeddings, 1, (remaining_rows, xy))
    assert np.median(np.linalg.norm(new_xy - xy, axis=1)) < 0.2


def test_a_large_table_is_sampled_and_most_previous_users_are_kept(shop, monkeypatch):
    monkeypatch.setattr(map_layout, "MAX_POINTS", 50)
    embeddings = embed_users(shop.build_snapshot())
    rows, xy = map_layout.compute_map_layout(embeddings, 0, None)
    new_rows, _ = map_layout.compute_map_layout(embeddings, 1, (rows, xy))
    assert len(set(rows)) == len(set(new_rows)) == len(xy) == 50
    assert 45 <= len(set(rows) & set(new_rows)) < 50


@pytest.mark.parametrize("user_count", [0, 1, 4, 6])
@pytest.mark.parametrize("spread", [0, 1])
def test_few_or_identical_users_get_finite_coordinates(user_count, spread):
    embeddings = 1 + spread * np.random.default_rng(0).normal(size=(user_count, 8))
    rows, xy = map_layout.compute_map_layout(embeddings, 0, None)
    assert xy.shape == (len(rows), 2) == (user_count, 2)
    assert np.isfinite(xy).all()
