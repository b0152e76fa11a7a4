"""Labels pairs of users as positive (similar) or negative (dissimilar), as `model.rule` selects.

Users are compared only within blocks of bounded size, so the cost is linear in the user count.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from coterie.common.sparse import apply_tfidf, binarize_matrix, compute_dot_products
from coterie.common.types import BoolArray, FloatArray, IntArray
from coterie.features.histories import Histories, TokenKind
from coterie.features.vocabulary import Vocabulary
from coterie.settings.model import ModelSettings

BLOCK_SIZE = 2_048  # users
EXPLANATION_TOKEN_COUNT = 3


@dataclass(frozen=True)
class PairMasks:
    """Row i marks anchor i's positives and negatives. Most pairs are in neither mask."""

    positive: BoolArray  # [users, users]
    negative: BoolArray  # [users, users]

    def select_users(self, rows: IntArray) -> "PairMasks":
        """Return the masks of the pairs among `rows`: each [rows, rows]."""
        return PairMasks(self.positive[rows][:, rows], self.negative[rows][:, rows])


class PairLabeler(Protocol):
    """Labels pairs of users, who are identified by their rows in the labeler's histories."""

    def label_pairs(self, rows: IntArray) -> PairMasks:
        """Return the masks of the pairs among `rows`: each [rows, rows]."""

    def explain_triplet(self, anchor: int, positive: int, negative: int) -> str:
        """Return a sentence for the report that gives the values behind a triplet's labels."""


class TfidfPairLabeler:
    """The `rarity` rule, which ranks users by the cosine of their TF-IDF vectors.

    An anchor's positives are its `settings.positives` most similar users. Its negatives are the
    users at or below the `settings.negative_quantile` of its similarities.
    """

    def __init__(self, histories: Histories, weights: FloatArray, settings: ModelSettings) -> None:
        self._tfidf = apply_tfidf(histories.count_tokens(), weights)
        self._format_token = histories.format_token
        self._settings = settings

    def label_pairs(self, rows: IntArray) -> PairMasks:
        tfidf = self._tfidf[rows]
        cosines = compute_dot_products(tfidf, tfidf)
        np.fill_diagonal(cosines, 0)
        sorted_cosines = np.sort(cosines, axis=1)
        negative_threshold = sorted_cosines[:, [int(self._settings.negative_quantile * len(rows))]]
        positive_threshold = sorted_cosines[:, [-min(self._settings.positives, len(rows))]]
        positive = (cosines >= positive_threshold) & (cosines > negative_threshold)
        negative = (cosines <= negative_threshold) & ~positive.T
        np.fill_diagonal(negative, False)
        return PairMasks(positive, negative)

    def explain_triplet(self, anchor: int, positive: int, negative: int) -> str:
        positive_overlap, negative_overlap = (
            self._tfidf[[anchor]] * self._tfidf[[row]] for row in (positive, negative)
        )
        top_entries = np.argsort(-positive_overlap.data)[:EXPLANATION_TOKEN_COUNT]
        names = ", ".join(map(self._format_token, positive_overlap.indices[top_entries].tolist()))
        return (
            f"Overlap {positive_overlap.sum():.2f} with the positive, mostly on {names}; "
            f"{negative_overlap.sum():.2f} with the negative."
        )


class ClassicPairLabeler:
    """The `classic` rule, which counts shared purchased categories and shared active hours.

    Positives reach `settings.shared_categories` and `settings.shared_hours`. Negatives share no
    category or no hour. Without categories it counts items, and without purchases all events other
    than returns.
    """

    def __init__(self, histories: Histories, settings: ModelSettings) -> None:
        self._kind: TokenKind = "category" if histories.get_kind_mask("category").any() else "item"
        is_purchase = histories.get_role_mask("purchase")
        counts = histories.count_tokens(
            is_purchase.astype(np.float32) if is_purchase.any() else None
        )
        self._tokens = binarize_matrix(counts[:, histories.get_kind_mask(self._kind)])
        self._hours = np.zeros((histories.user_count, 24), np.float32)
        self._hours[histories.user_index, histories.hour] = 1
        self._settings = settings

    def label_pairs(self, rows: IntArray) -> PairMasks:
        token_counts, hour_counts = self._count_shared_tokens_and_hours(rows)
        off_diagonal = ~np.eye(len(rows), dtype=bool)
        has_enough_tokens = token_counts >= self._settings.shared_categories
        return PairMasks(
            positive=has_enough_tokens
            & (hour_counts >= self._settings.shared_hours)
            & off_diagonal,
            negative=((token_counts == 0) | (hour_counts == 0)) & off_diagonal,
        )

    def explain_triplet(self, anchor: int, positive: int, negative: int) -> str:
        tokens, hours = self._count_shared_tokens_and_hours(np.array([anchor, positive, negative]))
        noun = "categories" if self._kind == "category" else "items"
        return (
            f"Shares {tokens[0, 1]:.0f} {noun} and {hours[0, 1]:.0f} active hours with the "
            f"positive; {tokens[0, 2]:.0f} and {hours[0, 2]:.0f} with the negative."
        )

    def _count_shared_tokens_and_hours(self, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        tokens, hours = self._tokens[rows], self._hours[rows]
        return compute_dot_products(tokens, tokens), hours @ hours.T


def create_pair_labeler(
    histories: Histories, vocabulary: Vocabulary, settings: ModelSettings
) -> PairLabeler:
    """Return the labeler that `settings.rule` selects, for the users of `histories`."""
    if settings.rule == "classic":
        return ClassicPairLabeler(histories, settings)
    return TfidfPairLabeler(vocabulary.remap_histories(histories), vocabulary.weights, settings)


def split_into_blocks(user_count: int, rng: np.random.Generator) -> list[IntArray]:
    """Return a random partition of the user rows into blocks of at most BLOCK_SIZE users."""
    return np.array_split(rng.permutation(user_count), -(-user_count // BLOCK_SIZE))
