"""Scores embeddings by how well a user's nearest neighbours predict the user's later events.

Foresight is the similarity of a user's later events to the neighbours' later events. Discovery is
the similarity of the tokens that are new to the user to the neighbours' earlier events.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coterie.common.sparse import (
    SparseMatrix,
    binarize_matrix,
    compute_document_frequency,
    compute_dot_products,
    compute_idf,
    normalize_rows,
    scale_columns,
)
from coterie.common.types import BoolArray, FloatArray, IntArray
from coterie.evaluation.report import ForesightScore
from coterie.features.histories import TOKEN_KINDS, Histories, TokenKind, tokenize_snapshot
from coterie.features.snapshot import Snapshot

NEIGHBOUR_COUNT = 20
MIN_VALIDATION_USERS = 20  # with fewer, a score is mostly noise
MAX_VALIDATION_USERS = 3_000  # every pair of them is compared
MIN_ITEM_USERS = 3  # an item with fewer users carries no information about similarity
# The most popular tokens, up to this share of all interactions, are predictable without neighbours.
BESTSELLER_SHARE = 1 / 3


def select_token_kind(histories: Histories) -> TokenKind:
    """Return "item", unless most interactions are with rare items and a coarser kind exists."""
    frequencies = compute_document_frequency(histories.count_tokens())
    item_frequencies = frequencies[histories.get_kind_mask("item")]
    if item_frequencies[item_frequencies >= MIN_ITEM_USERS].sum() > item_frequencies.sum() / 2:
        return "item"
    return next(
        (kind for kind in TOKEN_KINDS[1:] if frequencies[histories.get_kind_mask(kind)].any()),
        "item",
    )


@dataclass(frozen=True)
class HeldOutInteractions:
    """Interactions before and after a cut-off: [users, tokens], with unit-length or empty rows."""

    future: SparseMatrix  # later tokens, weighted by IDF
    past: SparseMatrix  # earlier tokens, without bestsellers
    novel: SparseMatrix  # later tokens that are new to the user, without bestsellers
    is_returning: BoolArray  # [users], true with earlier events and a non-empty row in `future`

    @classmethod
    def from_histories(cls, earlier: Histories, later: Histories, kind: TokenKind) -> Self:
        """Use the tokens of `kind`. `earlier` and `later` must have the same users and tokens."""
        columns = np.flatnonzero(later.get_kind_mask(kind))
        before, after = (
            binarize_matrix(histories.count_tokens()[:, columns]) for histories in (earlier, later)
        )
        frequencies = compute_document_frequency(after)
        idf = compute_idf(frequencies + 1, int(np.count_nonzero(later.event_counts)) + 1)
        is_long_tail = ~_find_bestsellers(compute_document_frequency(before))
        future = _build_weighted_rows(after, idf * (frequencies > 1))
        return cls(
            future=future,
            past=_build_weighted_rows(before, is_long_tail),
            novel=_build_weighted_rows(after - after * before, is_long_tail),
            is_returning=(np.diff(future.indptr) > 0) & (earlier.event_counts > 0),
        )

    def compute_foresight_gains(self, rows: IntArray) -> FloatArray:
        """Return the similarity of the later events of each pair: [rows, rows], zero diagonal.

        Rows and columns are centred, so the expected gain is 0 for a random neighbour and for one
        who has only the most popular tokens.
        """
        future = self.future[rows]
        return _centre_rows(_centre_rows(compute_dot_products(future, future)).T)

    def compute_discovery_gains(self, rows: IntArray) -> FloatArray:
        """Return the similarity of user i's novel tokens to user j's past: [rows, rows].

        Rows are centred, and the diagonal is zero.
        """
        return _centre_rows(compute_dot_products(self.novel[rows], self.past[rows]))


@dataclass(frozen=True)
class PerUserScores:
    """The mean gains of each user's nearest neighbours, times 100: both [users]."""

    foresight: FloatArray
    discovery: FloatArray

    def compute_mean_score(self) -> ForesightScore:
        return ForesightScore(
            foresight=self.foresight.mean(),
            error=_compute_standard_error(self.foresight),
            discovery=self.discovery.mean(),
        )

    def compute_relative_gain(self, reference: "PerUserScores") -> tuple[float, float]:
        """Return the mean relative gain in both scores over `reference`, and its standard error.

        `reference` must score the same users.
        """
        foresight_scale = max(
            reference.foresight.mean(), _compute_standard_error(reference.foresight), 1e-9
        )
        # The lower bound prevents the noise of a small discovery score from dominating.
        discovery_scale = max(reference.discovery.mean(), foresight_scale / 2)
        gains = (self.foresight - reference.foresight) / foresight_scale / 2
        gains += (self.discovery - reference.discovery) / discovery_scale / 2
        return float(gains.mean()), _compute_standard_error(gains)


@dataclass(frozen=True)
class ValidationSet:
    """A sample of returning users, on whose later events any embeddings can be scored."""

    rows: IntArray  # user indices, ascending
    foresight_gains: FloatArray  # [rows, rows]
    discovery_gains: FloatArray  # [rows, rows]

    @classmethod
    def from_interactions(
        cls, interactions: HeldOutInteractions, max_user_count: int = MAX_VALIDATION_USERS
    ) -> Self | None:
        """Return None if there are fewer than MIN_VALIDATION_USERS returning users."""
        rows = np.flatnonzero(interactions.is_returning)
        if len(rows) < MIN_VALIDATION_USERS:
            return None
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:max_user_count])
        return cls(
            rows,
            interactions.compute_foresight_gains(rows),
            interactions.compute_discovery_gains(rows),
        )

    def score_embeddings(self, embeddings: FloatArray) -> PerUserScores:
        """Score unit-length `embeddings` [rows, width] by their cosine similarity."""
        return self.score_similarity(embeddings @ embeddings.T)

    def score_similarity(self, similarity: FloatArray) -> PerUserScores:
        """Score the nearest neighbours in `similarity` [rows, rows], overwriting its diagonal."""
        np.fill_diagonal(similarity, -np.inf)
        k = min(NEIGHBOUR_COUNT, len(similarity) // 10)
        neighbours = np.argpartition(similarity, -k, axis=1)[:, -k:]
        foresight, discovery = (
            100 * np.take_along_axis(gains, neighbours, axis=1).mean(axis=1)
            for gains in (self.foresight_gains, self.discovery_gains)
        )
        return PerUserScores(foresight, discovery)


def compute_foresight(embeddings: FloatArray, later: Snapshot) -> ForesightScore | None:
    """Score `embeddings` [users of `later`, width] on events that they were not computed from.

    Returns None if there are too few users. Discovery is 0, because it needs the earlier events.
    """
    histories = tokenize_snapshot(later)
    validation_set = ValidationSet.from_interactions(
        HeldOutInteractions.from_histories(histories, histories, select_token_kind(histories))
    )
    if validation_set is None:
        return None
    sample = np.asarray(embeddings[validation_set.rows], np.float32)
    return validation_set.score_embeddings(sample).compute_mean_score()


def _build_weighted_rows(matrix: SparseMatrix, column_weights: np.ndarray) -> SparseMatrix:
    """Return a copy of `matrix` with weighted columns, unit-length rows and no stored zeros."""
    weighted = normalize_rows(scale_columns(matrix, column_weights)).copy()
    weighted.eliminate_zeros()
    return weighted


def _find_bestsellers(frequencies: IntArray) -> BoolArray:
    order = np.argsort(-frequencies, kind="stable")
    is_bestseller = np.zeros(len(frequencies), bool)
    is_bestseller[order] = np.cumsum(frequencies[order]) < BESTSELLER_SHARE * frequencies.sum()
    return is_bestseller


def _centre_rows(gains: FloatArray) -> FloatArray:
    """Subtract each row's off-diagonal mean and zero the diagonal, in place."""
    np.fill_diagonal(gains, 0)
    gains -= gains.sum(axis=1, keepdims=True) / max(len(gains) - 1, 1)
    np.fill_diagonal(gains, 0)
    return gains


def _compute_standard_error(values: FloatArray) -> float:
    return float(values.std() / np.sqrt(len(values)))
