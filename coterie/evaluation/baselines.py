"""The baselines that an encoder is compared with: RFM and TF-IDF."""

import numpy as np

from coterie.common.sparse import SparseMatrix, apply_tfidf, compute_document_frequency, compute_idf
from coterie.common.types import FloatArray
from coterie.features.histories import Histories, TokenKind


def compute_rfm_similarity(histories: Histories) -> FloatArray:
    """Return similarity in standardised log recency, frequency and spend: [users, users].

    Each row is the negative squared distance plus a constant. Every user must have an event.
    """
    last_times = histories.time[histories.user_offsets[1:] - 1]
    # A quantile replaces the current time, because the newest timestamp may be incorrect.
    idle_hours = np.maximum(np.quantile(last_times, 0.99) - last_times, 0) / 3600
    spend = np.bincount(histories.user_index, histories.value, histories.user_count).clip(0, 1e15)
    points = np.log1p(np.column_stack([idle_hours, histories.event_counts, spend]))
    points = ((points - points.mean(axis=0)) / (points.std(axis=0) + 1e-9)).astype(np.float32)
    similarity: FloatArray = 2 * points @ points.T - (points**2).sum(axis=1)
    return similarity


def build_tfidf_baseline(histories: Histories, kind: TokenKind) -> SparseMatrix:
    """Return unit-length TF-IDF vectors: [users, tokens of `kind`]."""
    counts = histories.count_tokens()[:, np.flatnonzero(histories.get_kind_mask(kind))]
    idf = compute_idf(compute_document_frequency(counts), histories.user_count + 1)
    return apply_tfidf(counts, idf)
