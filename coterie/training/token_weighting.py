"""Selects the vocabulary's tokens, and computes the weights of tokens and event types."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from coterie.common.sparse import (
    SparseMatrix,
    binarize_matrix,
    compute_document_frequency,
    compute_idf,
    normalize_rows,
    replace_values,
    scale_columns,
)
from coterie.common.types import FloatArray, IntArray
from coterie.evaluation.report import FeatureWeights
from coterie.features.histories import TOKEN_KINDS, Histories, TokenKind
from coterie.features.snapshot import MISSING_INDEX
from coterie.features.splits import compute_holdout_mask, compute_period
from coterie.features.vocabulary import SequenceConfig, Vocabulary
from coterie.settings.model import ModelSettings

MIN_DOCUMENT_FREQUENCY = 2  # a token that only one user has adds nothing to any similarity
PRIOR_USER_COUNT = 10  # the pseudo-count that shrinks an estimated rate towards its prior
RATE_SMOOTHING = 0.02  # added to repeat rates, so that their ratios are 1 when nothing repeats
PURCHASE_PRIOR = 2.0  # the prior weight of a purchase, relative to a view
TYPE_WEIGHT_RANGE = (0.25, 4.0)


@dataclass(frozen=True)
class TokenStatistics:
    """Statistics of the candidate tokens, in descending order of document frequency."""

    histories: Histories  # remapped to these tokens
    log_counts: SparseMatrix  # [users, tokens]
    squared_norms: FloatArray  # [tokens], of the columns of log_counts
    document_frequency: IntArray  # [tokens], the number of users who have each token
    kind_indices: IntArray  # [tokens], indices into TOKEN_KINDS
    repeat_ratios: FloatArray  # [tokens], the repeat rate relative to the mean of the token's kind

    @classmethod
    def from_histories(cls, histories: Histories, max_tokens: int) -> Self:
        """Return the statistics of up to `max_tokens` tokens that reach MIN_DOCUMENT_FREQUENCY."""
        counts = histories.count_tokens()
        frequency = compute_document_frequency(counts)
        selected = np.argsort(-frequency, kind="stable")[:max_tokens]
        selected = selected[frequency[selected] >= MIN_DOCUMENT_FREQUENCY]
        new_indices = np.full(len(frequency), MISSING_INDEX)
        new_indices[selected] = np.arange(len(selected))
        histories = histories.remap_tokens(new_indices, histories.token_keys.gather(selected))
        counts, frequency = counts[:, selected], frequency[selected]

        kinds = np.argmax([histories.get_kind_mask(kind) for kind in TOKEN_KINDS], axis=0)
        repeat_frequency = compute_document_frequency(replace_values(counts, counts.data > 1))
        kind_totals = np.maximum(np.bincount(kinds, frequency), 1)
        prior_rates = (np.bincount(kinds, repeat_frequency) / kind_totals)[kinds]
        rates = (repeat_frequency + PRIOR_USER_COUNT * prior_rates) / (frequency + PRIOR_USER_COUNT)
        log_counts = replace_values(counts, np.log1p(counts.data))
        squared_norms = np.bincount(log_counts.indices, log_counts.data**2, len(selected))
        return cls(
            histories=histories,
            log_counts=log_counts,
            squared_norms=squared_norms.astype(np.float64),
            document_frequency=frequency,
            kind_indices=kinds,
            repeat_ratios=(rates + RATE_SMOOTHING) / (prior_rates + RATE_SMOOTHING),
        )

    def compute_token_weights(self, feature_weights: FeatureWeights) -> FloatArray:
        """Return the weight of each token, float32: [tokens].

        Each token kind is first normalised to the same total, so that `category_weight` and
        `word_weight` have the same meaning for any data set.
        """
        user_count = self.histories.user_count
        idf = compute_idf(self.document_frequency, user_count + 1)
        weights = idf**feature_weights.rarity * self.repeat_ratios**feature_weights.loyalty
        totals = np.bincount(self.kind_indices, self.squared_norms * weights**2, len(TOKEN_KINDS))
        kind_weights = np.where(
            totals > 0, [1.0, feature_weights.category_weight, feature_weights.word_weight], 0.0
        )
        if not kind_weights.any():  # every kind that occurs has weight 0, so weight them equally
            kind_weights = (totals > 0) * 1.0
        scales = kind_weights / np.linalg.norm(kind_weights) * np.sqrt(user_count / (totals + 1e-9))
        return np.asarray(weights * scales[self.kind_indices], np.float32)

    def build_tfidf_matrix(self, weights: FloatArray) -> SparseMatrix:
        """Return unit TF-IDF rows over the tokens with positive `weights`: [users, tokens]."""
        return normalize_rows(scale_columns(self.log_counts[:, weights > 0], weights[weights > 0]))

    def build_vocabulary(
        self, feature_weights: FeatureWeights, settings: ModelSettings
    ) -> Vocabulary:
        """Return the vocabulary of the tokens that have a positive weight."""
        weights = self.compute_token_weights(feature_weights)
        is_used = weights > 0
        config = SequenceConfig(
            step=settings.step,
            history_steps=settings.history_steps,
            recency=feature_weights.recency,
            period=compute_period(self.histories),
            type_weights=feature_weights.type_weights,
            words=bool((is_used & self.histories.get_kind_mask("word")).any()),
        )
        keys = self.histories.token_keys.filter(pl.Series(is_used))
        return Vocabulary(keys, weights[is_used], config)


def has_shared_tokens(histories: Histories) -> bool:
    """Return whether any token reaches MIN_DOCUMENT_FREQUENCY."""
    return bool(
        (compute_document_frequency(histories.count_tokens()) >= MIN_DOCUMENT_FREQUENCY).any()
    )


def estimate_type_weights(histories: Histories, kind: TokenKind) -> dict[str, float]:
    """Return a weight for each event type, relative to the most frequent type.

    The weight is proportional to the type's repeat rate: how often the `kind` tokens of its events
    recur in the same user's later events. Types with the role `return` get 0.
    """
    names = histories.types["event_type"]
    is_counted = (histories.types["role"] != "return").to_numpy()
    if is_counted.sum() < 2:
        return dict(zip(names, (is_counted * 1.0).tolist(), strict=True))
    is_later = compute_holdout_mask(histories, 0.5)
    columns = np.flatnonzero(histories.get_kind_mask(kind))
    later_tokens = binarize_matrix(histories.filter_events(is_later).count_tokens()[:, columns])
    has_later_tokens = np.diff(later_tokens.indptr) > 0
    earlier = histories.filter_events(~is_later & has_later_tokens[histories.user_index])
    prior = np.where(histories.types["role"] == "purchase", PURCHASE_PRIOR, 1.0)
    # Dividing by the user's event count gives every user the same total weight.
    event_weights = earlier.compute_event_weights({}) / earlier.event_counts[earlier.user_index]
    totals = np.bincount(earlier.type_index, event_weights, len(names))
    repeats = np.zeros(len(names))
    for type_index in np.flatnonzero(totals):
        has_type = earlier.type_index == type_index
        counts = earlier.filter_events(has_type).count_tokens(event_weights[has_type])
        repeats[type_index] = (counts[:, columns] * later_tokens).sum()
    mean_rate = max(repeats.sum() / max(totals.sum(), 1), RATE_SMOOTHING)
    rates = (repeats + PRIOR_USER_COUNT * mean_rate * prior) / (totals + PRIOR_USER_COUNT)
    type_counts = np.bincount(histories.type_index, histories.compute_event_weights({}), len(names))
    weights = np.clip(rates / rates[type_counts.argmax()], *TYPE_WEIGHT_RANGE) * is_counted
    return dict(zip(names, weights.round(2).tolist(), strict=True))
