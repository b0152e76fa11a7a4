"""Splits histories by time into earlier and held-out events, and samples users."""

import numpy as np

from coterie.common.types import BoolArray, IntArray
from coterie.features.histories import MAX_EVENTS_PER_USER, Histories

# A common cut-off time is used only if this share of users has events on both sides of it.
MIN_SPANNING_SHARE = 0.3
QUANTILE_SAMPLE_SIZE = 100_000  # events; a larger sample adds no useful precision
OUTLIER_SHARE = 0.01  # of events at each end of the period, whose timestamps may be incorrect


def compute_time_quantile(histories: Histories, share: float) -> int:
    """Return the `share` quantile of the event times, in Unix seconds.

    Every user has the same total weight, so that a bot or an incorrect clock cannot move it.
    """
    sample = slice(None, None, len(histories.events) // QUANTILE_SAMPLE_SIZE + 1)
    weights = 1 / histories.event_counts[histories.user_index[sample]]
    return int(np.quantile(histories.time[sample], share, weights=weights, method="inverted_cdf"))


def compute_period(histories: Histories) -> tuple[int, int]:
    """Return the start and end of the events in Unix seconds, without OUTLIER_SHARE at each end."""
    return (
        compute_time_quantile(histories, OUTLIER_SHARE),
        compute_time_quantile(histories, 1 - OUTLIER_SHARE),
    )


def compute_holdout_mask(histories: Histories, share: float) -> BoolArray:
    """Return a mask [events] of about the last `share` of events.

    All users have the same cut-off time, as they do in a release. If too few are active on both
    sides of it, each history is split separately. A user's simultaneous events are never split.
    """
    is_held_out: BoolArray = histories.time >= compute_time_quantile(histories, 1 - share)
    counts = np.bincount(histories.user_index[is_held_out], minlength=histories.user_count)
    if np.mean((counts > 0) & (counts < histories.event_counts)) < MIN_SPANNING_SHARE:
        user_totals = histories.event_counts[histories.user_index]
        is_held_out = histories.temporal_ranks[0] >= np.maximum((1 - share) * user_totals, 1)
    return is_held_out


def sample_users_by_event_budget(
    event_counts: IntArray, event_budget: int, rng: np.random.Generator, min_user_count: int = 0
) -> IntArray:
    """Return the ascending indices of random users who have about `event_budget` events in total.

    `event_counts` is [users]. The sample has at least `min_user_count` users, if that many exist.
    """
    order = rng.permutation(len(event_counts))
    cumulative_counts = np.cumsum(np.minimum(event_counts[order], MAX_EVENTS_PER_USER))
    user_count = int(np.searchsorted(cumulative_counts, event_budget, side="right"))
    return np.sort(order[: max(user_count, min_user_count)])
