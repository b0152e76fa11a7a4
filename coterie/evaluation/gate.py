"""Rejects a model that is degenerate, or significantly worse than the active release."""

from datetime import timedelta

import numpy as np

from coterie.common.errors import ModelRejectedError
from coterie.common.types import FloatArray
from coterie.evaluation.report import HeldOutScores, TrainingReport
from coterie.settings.model import ModelSettings

# Random unit vectors are 1.41 apart; collapsed models measured about 0.1.
MIN_RMS_DISTANCE = 0.15
DISTANCE_SAMPLE_SIZE = 20_000
CHUNK_ROWS = 100_000  # checked at a time, so that a memory-mapped table is never copied in full
STANDARD_ERRORS = 3  # a smaller difference may be noise


def check_publishable(
    report: TrainingReport,
    embeddings: FloatArray,
    release_age: timedelta | None,
    settings: ModelSettings,
) -> None:
    """Raise ModelRejectedError for non-finite or collapsed `embeddings`, or a foresight regression.

    `release_age` is the age of the active release, or None if there is none.
    """
    starts = range(0, len(embeddings), CHUNK_ROWS)
    if not all(np.isfinite(embeddings[start : start + CHUNK_ROWS]).all() for start in starts):
        raise ModelRejectedError("some embeddings are not finite; lower model.learning_rate")
    sample = np.asarray(embeddings[:: len(embeddings) // DISTANCE_SAMPLE_SIZE + 1], np.float32)
    # Users with identical histories have identical embeddings, so duplicates are counted once.
    _, distinct_rows = np.unique(sample @ np.arange(1.0, sample.shape[1] + 1), return_index=True)
    rms_distance = np.sqrt(2 * sample[distinct_rows].var(axis=0).sum())
    if rms_distance < MIN_RMS_DISTANCE:
        raise ModelRejectedError(
            f"the embeddings collapsed: the typical distance between users is {rms_distance:.2f}, "
            f"below the minimum of {MIN_RMS_DISTANCE}; restore the default model settings"
        )
    is_recent = release_age is not None and release_age < timedelta(days=settings.gate_days)
    if is_recent and report.held_out and settings.gate_share:
        _check_foresight(report.held_out, settings.gate_share)


def _check_foresight(scores: HeldOutScores, gate_share: float) -> None:
    """Compare the new and the active model, each relative to an SVD of its own training events.

    A direct comparison would be biased, because the active model has seen the held-out events.
    """
    lift = 1.0 if scores.previous_lift is None else scores.previous_lift
    expected = lift * scores.svd.foresight
    noise = STANDARD_ERRORS * np.hypot(scores.model.error, lift * scores.svd.error)
    if scores.model.foresight < min(gate_share * expected, expected - noise):
        raise ModelRejectedError(
            f"the new model's held-out foresight is {scores.model.foresight:.2f}, but a model as "
            f"good as the current release would reach {expected:.2f}; check recent imports and "
            "model settings, or set model.gate_share = 0 to publish it anyway"
        )
