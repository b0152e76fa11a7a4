"""Greedy hyperparameter search on held-out events, within a time budget."""

import time
from dataclasses import dataclass
from typing import Any

from coterie.common.errors import InsufficientDataError, ModelRejectedError
from coterie.common.types import ProgressCallback, ignore_progress
from coterie.evaluation.foresight import MIN_VALIDATION_USERS, PerUserScores
from coterie.features.snapshot import Snapshot
from coterie.settings.model import ModelSettings
from coterie.training.fitting import sample_histories
from coterie.training.validation import TemporalSplit, run_validation


@dataclass(frozen=True)
class Trial:
    """The result of one validation run with candidate settings."""

    label: str
    overrides: dict[str, Any]  # of the `[model]` table, applied to the current settings
    score: float  # held-out foresight and discovery, relative to 1 for the current settings
    error: float  # the standard error of `score`


class _TimeBudgetExceededError(Exception):
    """Aborts the running trial."""


def tune_settings(
    snapshot: Snapshot,
    settings: ModelSettings,
    seed: int,
    seconds: float,
    progress: ProgressCallback = ignore_progress,
) -> list[Trial]:
    """Return the completed trials, the best first.

    Each candidate is applied on top of the best trial so far. Trials are ranked by score minus
    standard error, so that noise rarely decides. The trial of the unchanged `settings` always
    completes; any other is aborted once `seconds` have elapsed.

    Raises InsufficientDataError if too few users have events on both sides of the cutoff.
    """
    start_time = time.monotonic()
    split = TemporalSplit.from_histories(sample_histories(snapshot, settings, seed)[1])
    if split is None:
        raise InsufficientDataError(
            f"tuning needs at least {MIN_VALIDATION_USERS} users with both earlier and later events"
        )
    trials: list[Trial] = []
    baseline_scores: PerUserScores | None = None

    def check_time_budget(_: float) -> None:
        elapsed = time.monotonic() - start_time
        if trials and elapsed >= seconds:
            raise _TimeBudgetExceededError
        progress(elapsed / seconds if elapsed < seconds else 1)

    for label, candidate in _list_candidates(settings).items():
        overrides = (trials[0].overrides if trials else {}) | candidate
        try:
            check_time_budget(0)
            scores = run_validation(
                split, settings.with_overrides(**overrides), seed, check_time_budget
            ).scores
        except _TimeBudgetExceededError:
            break
        except ModelRejectedError:  # a candidate that makes training diverge is skipped
            if not trials:
                raise
            continue
        baseline_scores = baseline_scores or scores
        gain, error = scores.compute_relative_gain(baseline_scores)
        trials.append(Trial(label, overrides, 1 + gain, error))
        trials.sort(key=lambda trial: trial.error - trial.score)
    progress(1)
    return trials


def _list_candidates(settings: ModelSettings) -> dict[str, dict[str, Any]]:
    """Return the overrides to try, by label: none first, then the most promising first."""
    return {
        "current settings": {},
        "longer training": {"max_steps": 3 * settings.max_steps, "passes": 3 * settings.passes},
        "higher token learning rate": {"token_learning_rate": 2 * settings.token_learning_rate},
        "lower token learning rate": {"token_learning_rate": settings.token_learning_rate / 2},
        "smaller width": {"width": max(settings.width // 2, 2)},
        "larger batches": {"anchors": min(2 * settings.anchors, 2048)},
        "higher temperature": {"temperature": 2 * settings.temperature},
        "more history steps": {"history_steps": min(2 * settings.history_steps, 512)},
        "semi-hard mining": {"miner": "semi_hard"},
        "augmentation": {"augment": {"mask": 0.2, "noise": 0.1}},
        "Mahalanobis": {"distance": "mahalanobis"},
        "multi-similarity": {"losses": settings.losses | {"multi_similarity": 1.0}},
        "Transformer": {"encoder": "transformer", "distil": False},
    }
