"""Converts histories to the encoder's input: a fixed number of steps per user, the newest last."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coterie.common.sparse import SparseMatrix, build_csr_matrix, scale_columns, scale_rows
from coterie.common.types import FloatArray, IntArray
from coterie.features.histories import Histories
from coterie.features.snapshot import SECONDS_PER_DAY
from coterie.features.vocabulary import SequenceConfig, Vocabulary

STEP_FEATURE_COUNT = 13  # listed in _compute_step_features
# The gap between two events is capped, so that one incorrect timestamp does not age a history.
MAX_GAP_SECONDS = 180 * SECONDS_PER_DAY
# The extra weight of recent events falls by a factor of e with each eighth of a history.
RECENCY_DECAY_RATE = 8


@dataclass(frozen=True)
class StepSequences:
    """Step sequences, left-padded to a fixed length that does not depend on the batch."""

    tokens: SparseMatrix  # [users * steps, tokens]
    features: FloatArray  # [users, steps, STEP_FEATURE_COUNT]

    def select_users(self, rows: IntArray) -> Self:
        step_count = self.features.shape[1]
        step_rows = (rows[:, None] * step_count + np.arange(step_count)).ravel()
        return type(self)(self.tokens[step_rows], self.features[rows])

    def sum_steps(self) -> SparseMatrix:
        """Return the sum of each user's steps: [users, tokens]."""
        user_count, step_count, _ = self.features.shape
        step_rows = np.arange(user_count * step_count)
        user_steps = build_csr_matrix(
            step_rows // step_count,
            step_rows,
            np.ones(len(step_rows)),
            (user_count, len(step_rows)),
        )
        return user_steps @ self.tokens


def build_sequences(histories: Histories, vocabulary: Vocabulary) -> StepSequences:
    """Group events into steps. `histories` must already be remapped to `vocabulary`."""
    config = vocabulary.sequence_config
    step_count = config.history_steps
    if config.step == "event":
        histories = histories.keep_latest_events(step_count)
    step_rows = _assign_step_rows(histories, config)
    weights = histories.compute_event_weights(config.type_weights)
    counts = histories.sum_tokens(step_rows, histories.user_count * step_count, weights)
    features = _compute_step_features(histories, step_rows, config)
    tokens = _saturate_counts(counts, step_count)
    # The share of a step's tokens that its user repeats. Repetition makes a history more reliable.
    repeat_share = 1 - tokens.sum(axis=1) / np.log(2) / np.maximum(counts.sum(axis=1), 1e-6)
    features[:, :, -1] = repeat_share.reshape(-1, step_count) * features[:, :, 0]
    recency_weights = 1 + config.recency * np.exp(-RECENCY_DECAY_RATE * features[:, :, 1].ravel())
    return StepSequences(
        scale_columns(scale_rows(tokens, recency_weights), vocabulary.weights), features
    )


def _assign_step_rows(histories: Histories, config: SequenceConfig) -> IntArray:
    """Return each event's row in `StepSequences.tokens`: [events].

    Spans are longer towards the past. Events with equal timestamps are in the same span, because
    the lines of a basket have no order.
    """
    user_index, step_count = histories.user_index, config.history_steps
    if config.step == "event":
        step_numbers = np.arange(len(user_index))
    else:
        newer_share = histories.temporal_ranks[1] / histories.event_counts[user_index]
        spans = (step_count * np.sqrt(newer_share)).astype(int)
        step_numbers = np.cumsum(np.diff(spans, prepend=0) != 0)
    newer_steps = step_numbers[histories.user_offsets[1:][user_index] - 1] - step_numbers
    return user_index.astype(np.int64) * step_count + (step_count - 1 - newer_steps)


def _saturate_counts(counts: SparseMatrix, step_count: int) -> SparseMatrix:
    """Scale `counts` so that a user's n uses of a token sum to log(1 + n) over their steps."""
    by_token = counts.tocsc()
    # A group is the entries of one user for one token.
    is_group_start = np.diff(by_token.indices // step_count, prepend=-1) != 0
    is_group_start[by_token.indptr[by_token.indptr < counts.nnz]] = True
    group_starts = np.flatnonzero(is_group_start)
    totals = np.add.reduceat(by_token.data, group_starts)
    by_token.data *= np.repeat(np.log1p(totals) / totals, np.diff(group_starts, append=counts.nnz))
    return by_token.tocsr()


def _compute_step_features(
    histories: Histories, step_rows: IntArray, config: SequenceConfig
) -> FloatArray:
    """Return [users, steps, STEP_FEATURE_COUNT], with zeros for padding.

    Times are relative to the user's last event and to `config.period`, never to the current date.
    """
    shape = (histories.user_count, config.history_steps)
    period_start, period_end = config.period

    def sum_by_step(values: np.ndarray | None) -> FloatArray:
        return np.bincount(step_rows, values, shape[0] * shape[1]).reshape(shape).astype(np.float32)

    def sum_later_steps(values: FloatArray) -> FloatArray:
        return np.cumsum(values[:, ::-1], axis=1)[:, ::-1] - values

    event_counts = sum_by_step(None)
    user_totals = event_counts.sum(axis=1, keepdims=True)
    inverse_counts = 1 / np.maximum(event_counts, 1)
    gaps = np.diff(histories.time, prepend=0) * (np.diff(histories.user_index, prepend=-1) == 0)
    gap_days = sum_by_step(np.minimum(gaps, MAX_GAP_SECONDS) / SECONDS_PER_DAY)
    hour_angles = np.arange(24) * (2 * np.pi / 24)
    period_seconds = max(period_end - period_start, 1)
    columns = [
        np.ones(shape, np.float32),  # 1 for a step with events, 0 for padding
        sum_later_steps(event_counts) / np.maximum(user_totals, 1),  # share of newer events
        np.log1p(np.maximum(sum_later_steps(gap_days), 0)) / 3,  # days before the last event
        np.log1p(gap_days) / 3,
        np.log1p(event_counts) / 3,
        sum_by_step(np.sin(hour_angles)[histories.hour]) * inverse_counts,
        sum_by_step(np.cos(hour_angles)[histories.hour]) * inverse_counts,
        sum_by_step(histories.get_role_mask("purchase")) * inverse_counts,
        sum_by_step(histories.get_role_mask("return")) * inverse_counts,
        sum_by_step(np.log1p(np.abs(histories.value))) * inverse_counts / 3,
        sum_by_step(np.clip((histories.time - period_start) / period_seconds, 0, 1))
        * inverse_counts,
        np.broadcast_to(np.log1p(user_totals) / 3, shape),
        np.zeros(shape, np.float32),  # repeat share, which build_sequences computes from tokens
    ]
    return np.stack(columns, axis=2) * (event_counts > 0)[:, :, None]
