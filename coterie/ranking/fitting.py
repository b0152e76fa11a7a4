"""Fits the `ItemAffinityModel` of a release, and measures how often users repeat an item."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl
import scipy.sparse as sp

from coterie.common.interactions import build_interaction_matrix
from coterie.common.linalg import invert_with_ridge
from coterie.common.types import FloatArray
from coterie.features.snapshot import MISSING_INDEX, Snapshot
from coterie.features.user_statistics import build_recency_weight
from coterie.inference.text_encoder import TextEncoder
from coterie.ranking.item_affinity import NO_VECTOR, ItemAffinityModel
from coterie.settings import Settings

MIN_DOCUMENT_FREQUENCY = 3  # with fewer users, a vector would only reproduce their embeddings
MAX_SAMPLE_USERS = 200_000
MAX_REPEAT_SAMPLE_USERS = 10_000
RIDGE = 1.0  # a multiple of the mean variance


def fit_item_affinity(
    snapshot: Snapshot,
    embeddings: FloatArray,
    cut_off: datetime,
    half_life_seconds: float,
    settings: Settings,
) -> ItemAffinityModel:
    """Regress each item's and category's interaction share on `embeddings` [users, width].

    Returns are excluded. An event's weight halves with every `half_life_seconds` before `cut_off`.
    Titles are embedded too if `settings.text_model` is set.
    """
    if len(snapshot.users) > MAX_SAMPLE_USERS:
        rng = np.random.default_rng(settings.seed)
        rows = np.sort(rng.choice(len(embeddings), MAX_SAMPLE_USERS, replace=False))
        snapshot, embeddings = snapshot.select_users(rows), embeddings[rows]
    events = snapshot.events.filter(~snapshot.has_role("return")).select(
        "user",
        "item",
        "category",
        weight=build_recency_weight(cut_off, half_life_seconds).cast(pl.Float32),
    )
    users, items, categories, weights = map(pl.Series.to_numpy, events)
    user_count = len(embeddings)
    item_matrix = build_interaction_matrix(users, items, (user_count, len(snapshot.items)), weights)
    category_matrix = build_interaction_matrix(
        users, categories, (user_count, len(snapshot.categories)), weights
    )
    # The logarithm discounts repeated events on one item.
    interactions = sp.hstack([item_matrix.log1p(), category_matrix]).tocsc()
    document_frequency = np.diff(interactions.indptr)
    has_vector = document_frequency >= MIN_DOCUMENT_FREQUENCY

    # The target is a user's interaction weight over their activity. It is less noisy for active
    # users, so the regression is weighted by activity.
    activity = np.bincount(users, weights, user_count).astype(np.float32)
    activity += np.finfo(np.float32).tiny
    mean = activity @ embeddings / activity.sum()
    centred = embeddings - mean
    inverse = invert_with_ridge((centred.T * activity) @ centred, RIDGE, 1e-6).astype(np.float32)
    vectors = (interactions[:, has_vector].T @ centred) @ inverse
    overall_shares = interactions.sum(axis=0) / activity.sum()
    bias = np.zeros(len(has_vector), np.float32)
    bias[has_vector] = overall_shares[has_vector] - vectors @ mean

    table = _build_name_table(snapshot).with_columns(
        reach=document_frequency / user_count,
        attention=overall_shares,
        bias=bias,
        vector=np.where(has_vector, has_vector.cumsum() - 1, NO_VECTOR),
    )
    model = ItemAffinityModel(table, vectors.astype(np.float32))
    if settings.text_model is None:
        return model
    text_encoder = TextEncoder(settings.text_model, settings.home)
    return replace(model, title_embeddings=text_encoder.encode_texts(model.titles.to_list()))


def compute_repeat_share(snapshot: Snapshot) -> float:
    """Return the share of (user, item) pairs with events at several times, on a sample of users."""
    stride = len(snapshot.users) // MAX_REPEAT_SAMPLE_USERS + 1
    pairs = (
        snapshot.select_users(np.arange(0, len(snapshot.users), stride))
        .events.filter(pl.col("item") != MISSING_INDEX, ~snapshot.has_role("return"))
        .group_by("user", "item")
        .agg(is_repeated=pl.max("time") > pl.min("time"))
    )
    return int(pairs["is_repeated"].sum()) / max(len(pairs), 1)


def _build_name_table(snapshot: Snapshot) -> pl.DataFrame:
    """Return the kind, name, title and category of all items, followed by all categories."""
    names = snapshot.categories["category"]
    items = snapshot.items.select(
        kind=pl.lit("item"),
        name="item_id",
        title="title",
        category=pl.lit(names.extend_constant(None, 1)).gather(pl.col("category")),
    )
    kinds = pl.Series("kind", ["category"] * len(names), pl.String)
    categories = pl.DataFrame({"kind": kinds, "name": names, "title": names, "category": names})
    return pl.concat([items, categories])
