"""Fits a linear projection that emphasises the directions that predict users' later events.

Embeddings are trained for retrieving about twenty neighbours. Twenty communities can represent only
a few directions, and those with the highest variance are often transient: a promotion, or the items
that a user has already seen.
"""

import numpy as np
import polars as pl
import scipy.sparse as sp
from sklearn.preprocessing import normalize

from coterie.common.linalg import add_ridge, invert_with_ridge
from coterie.common.sparse import build_csr_matrix, compute_idf, normalize_rows
from coterie.common.types import FloatArray, IntArray
from coterie.features.snapshot import MISSING_INDEX, Snapshot

SPLIT_POSITIONS = (0.35, 0.55, 0.75)  # where each history is split into earlier and later events
MIN_DOCUMENT_FREQUENCY = 3  # users of a token
MIN_CATEGORY_WEIGHT = 0.1  # relative to items; it grows with the share of events on rare items
# Both ridges are multiples of the mean variance. Small logs overfit with lower values.
WHITENING_RIDGE = 0.2
REGRESSION_RIDGE = 1.8
EIGENVALUE_EXPONENT = 0.6  # below 1, so that the first direction does not determine every cluster
EMBEDDING_WEIGHT = 0.2  # of the original metric, the fallback when histories predict nothing
ACTIVITY_DAMPING = 0.5  # 1 would also remove the interests that correlate with activity
MAX_DIMENSIONS = 64
MIN_SIGNAL_TO_NOISE = 4  # the largest eigenvalue over the magnitude of the most negative one
NORM_EPSILON = 1e-6
EPSILON = 1e-12


def fit_projection(embeddings: FloatArray, snapshot: Snapshot) -> FloatArray:
    """Return the projection [width, dimensions] to apply before clustering.

    `embeddings` [users, width] belong to the users of `snapshot`.
    """
    centred = embeddings - embeddings.mean(axis=0)
    covariance = (centred.T @ centred).astype(np.float64) / len(embeddings)
    predictive_part = _compute_matrix_power(
        _compute_predictive_covariance(centred, covariance, snapshot), EIGENVALUE_EXPONENT
    )
    original_part = _compute_matrix_power(covariance, 1.5)
    variances, axes = np.linalg.eigh(
        _normalize_trace(predictive_part) + EMBEDDING_WEIGHT * _normalize_trace(original_part)
    )
    largest = slice(None, -MAX_DIMENSIONS - 1, -1)
    whitening = _compute_matrix_power(add_ridge(covariance, 1e-4), -0.5)
    projection = whitening @ axes[:, largest] * np.sqrt(variances[largest].clip(0))
    return _damp_activity(projection, centred, np.diff(snapshot.user_offsets)).astype(np.float32)


def has_predictive_variance(embeddings: FloatArray, snapshot: Snapshot) -> bool:
    """Return whether differences between `embeddings` predict later events better than chance."""
    centred = embeddings - embeddings.mean(axis=0)
    covariance = centred.T @ centred / len(embeddings)
    eigenvalues = np.linalg.eigvalsh(_compute_predictive_covariance(centred, covariance, snapshot))
    # Noise gives eigenvalues that are about symmetric around zero.
    return bool(eigenvalues[-1] > MIN_SIGNAL_TO_NOISE * -eigenvalues[0] + EPSILON)


def _damp_activity(
    projection: FloatArray, centred: FloatArray, event_counts: IntArray
) -> FloatArray:
    """Shrink the direction of the log event count: it is predictive, but needs no clustering."""
    log_counts = np.log(event_counts)
    direction = (log_counts - log_counts.mean()) @ centred @ projection
    direction /= np.linalg.norm(direction) + NORM_EPSILON
    return np.asarray(projection - ACTIVITY_DAMPING * np.outer(projection @ direction, direction))


def _compute_predictive_covariance(
    centred: FloatArray, covariance: FloatArray, snapshot: Snapshot
) -> FloatArray:
    """Return the covariance [width, width] of expected later tokens, along whitened directions.

    A ridge regression predicts each user's later tokens from an embedding of their earlier ones.
    That embedding is reconstructed from other users' embeddings, since the user's own was computed
    from the whole history and would leak the target.
    """
    tokens = _TokenTable(snapshot)
    all_tokens = tokens.build_matrix(pl.lit(True))
    token_vectors = all_tokens.T @ centred
    whitening = invert_with_ridge(centred.T @ centred, WHITENING_RIDGE).astype(np.float32)
    splits = []  # pairs of inputs [users, width] and targets [users, tokens]
    for position in SPLIT_POSITIONS:
        earlier = tokens.build_matrix(pl.col("first_position") < position)
        later = tokens.build_matrix(pl.col("last_position") >= position)
        has_both = ((earlier.sum(axis=1) > 0) & (later.sum(axis=1) > 0))[:, None]
        inputs = normalize(
            (earlier @ token_vectors - _dot_rows(earlier, all_tokens) * centred) @ whitening
        )
        mean = (inputs * has_both).sum(axis=0) / max(1, np.count_nonzero(has_both))
        splits.append(((inputs - mean) * has_both, later))
    cross_products = np.sum([y.T @ x for x, y in splits], axis=0)  # [tokens, width]
    gram = cross_products.T @ cross_products
    for inputs, targets in splits:  # terms that pair a user with the same user are only bias
        gram -= inputs.T @ sum(x * _dot_rows(targets, y) for x, y in splits)
    inverse = invert_with_ridge(np.sum([x.T @ x for x, _ in splits], axis=0), REGRESSION_RIDGE)
    # Under this metric, distance is the difference in expected later tokens.
    metric: FloatArray = inverse @ gram @ inverse
    covariance_root = _compute_matrix_power(covariance, 0.5)
    return covariance_root @ metric @ covariance_root


class _TokenTable:
    """Each user's items and categories, with their first and last position (0 to 1) in time."""

    def __init__(self, snapshot: Snapshot) -> None:
        position = (pl.col("time").rank() - 0.5) / pl.len()  # equal for the lines of one order
        events = snapshot.events.select("user", "item", "category", position=position.over("user"))
        self._user_count = len(snapshot.users)
        items, categories = _aggregate_tokens(events, "item"), _aggregate_tokens(events, "category")
        item_coverage = float(items["event_count"].sum()) / len(events)
        self._weighted_tables = [
            (items, item_coverage),
            (categories, 1 - item_coverage + MIN_CATEGORY_WEIGHT),
        ]

    def build_matrix(self, predicate: pl.Expr) -> sp.csr_array:
        """Return the IDF-weighted matrix [users, tokens] of the entries that match `predicate`."""
        blocks = []
        for table, weight in self._weighted_tables:
            users, tokens, frequencies = map(
                pl.Series.to_numpy, table.filter(predicate)["user", "token", "document_frequency"]
            )
            idf = compute_idf(frequencies, self._user_count)
            shape = (self._user_count, table["token"].n_unique())
            blocks.append(normalize_rows(build_csr_matrix(users, tokens, idf, shape)) * weight)
        return sp.hstack(blocks, format="csr", dtype=np.float32)


def _aggregate_tokens(events: pl.DataFrame, column: str) -> pl.DataFrame:
    """Return one row per user and sufficiently frequent token in `column`, sorted by user."""
    document_frequency = pl.len().over(column)
    return (
        events.lazy()
        .filter(pl.col(column) != MISSING_INDEX)
        .group_by("user", column)
        .agg(
            first_position=pl.min("position"),
            last_position=pl.max("position"),
            event_count=pl.len(),
        )
        .filter(document_frequency >= MIN_DOCUMENT_FREQUENCY)
        .with_columns(token=pl.col(column).rank("dense") - 1, document_frequency=document_frequency)
        .sort("user", "token")
        .collect()
    )


def _dot_rows(left: sp.csr_array, right: sp.csr_array) -> FloatArray:
    """Return the dot products of corresponding rows: [rows, 1]."""
    return np.asarray((left * right).sum(axis=1))[:, None]


def _compute_matrix_power(matrix: FloatArray, exponent: float) -> FloatArray:
    """Raise the symmetric `matrix` to `exponent`. Negative eigenvalues are noise, and clipped."""
    eigenvalues, axes = np.linalg.eigh(matrix)
    power: FloatArray = (axes * eigenvalues.clip(EPSILON**2) ** exponent) @ axes.T
    return power


def _normalize_trace(matrix: FloatArray) -> FloatArray:
    return matrix / float(np.trace(matrix) + EPSILON)
