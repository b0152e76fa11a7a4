"""Computes the training report's held-out scores, pair metrics and example triplets."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coterie.common.types import IntArray
from coterie.evaluation import metrics
from coterie.evaluation.baselines import build_tfidf_baseline, compute_rfm_similarity
from coterie.evaluation.report import ExampleTriplet, HeldOutScores, TrainingReport
from coterie.features.histories import Histories
from coterie.features.vocabulary import Vocabulary
from coterie.inference.encoder import UserEncoder
from coterie.settings.model import ModelSettings
from coterie.training.pair_labeling import BLOCK_SIZE, create_pair_labeler
from coterie.training.spectral import compute_truncated_svd, project_rows
from coterie.training.validation import TemporalSplit, ValidationResult

SVD_BASELINE_WIDTH = 128  # a typical choice in practice
EXAMPLE_TRIPLET_COUNT = 20
# A score within this many standard errors of chance is too noisy to be the divisor of a ratio.
MIN_STANDARD_ERRORS = 3


def compute_held_out_scores(
    split: TemporalSplit, validation: ValidationResult, previous_directory: Path | None, seed: int
) -> HeldOutScores:
    """Return the scores of the validation run, the baselines and the previous encoder, if any."""
    validation_set = split.validation_set
    histories = split.earlier.select_users(validation_set.rows)
    tfidf = build_tfidf_baseline(split.earlier, split.token_kind)
    components, _ = compute_truncated_svd(tfidf, SVD_BASELINE_WIDTH, seed)
    svd_embeddings = project_rows(tfidf[validation_set.rows], components)
    scores = HeldOutScores(
        users=len(validation_set.rows),
        compared_by=split.token_kind,
        model=validation.scores.compute_mean_score(),
        untrained=validation.untrained_scores.compute_mean_score(),
        rfm=validation_set.score_similarity(compute_rfm_similarity(histories)).compute_mean_score(),
        svd=validation_set.score_embeddings(svd_embeddings).compute_mean_score(),
    )
    if previous_directory:
        embeddings = UserEncoder(previous_directory).encode_histories(histories)
        scores.previous = validation_set.score_embeddings(embeddings).compute_mean_score()
        previous = TrainingReport.load(previous_directory).held_out
        if previous and previous.svd.foresight > MIN_STANDARD_ERRORS * previous.svd.error:
            scores.previous_lift = previous.model.foresight / previous.svd.foresight
    return scores


def add_pair_metrics(
    report: TrainingReport,
    split: TemporalSplit,
    validation: ValidationResult,
    vocabulary: Vocabulary,
    settings: ModelSettings,
) -> None:
    """Set `retrieval`, `distances` and `match_threshold` of `report`.

    They compare cosines from earlier events with pair labels from later events, for at most
    BLOCK_SIZE validation users. They stay None if there is no positive or no negative pair.
    """
    rows = split.validation_set.rows
    indices = np.unique(np.linspace(0, len(rows) - 1, min(len(rows), BLOCK_SIZE)).astype(int))
    labeler = create_pair_labeler(split.later.select_users(rows[indices]), vocabulary, settings)
    masks = labeler.label_pairs(np.arange(len(indices)))
    if masks.positive.any() and masks.negative.any():
        embeddings = validation.embeddings[indices]
        cosines = embeddings @ embeddings.T
        report.retrieval = metrics.compute_retrieval_metrics(cosines, masks.positive)
        report.distances = metrics.compute_distance_histograms(
            cosines, masks.positive, masks.negative
        )
        report.match_threshold = metrics.compute_match_threshold(cosines, masks.positive)


def sample_triplets(
    histories: Histories,
    snapshot_rows: IntArray,
    vocabulary: Vocabulary,
    settings: ModelSettings,
    seed: int,
) -> Iterator[ExampleTriplet]:
    """Yield up to EXAMPLE_TRIPLET_COUNT random triplets, each with its explanation.

    The triplets identify users by `snapshot_rows` [users], their rows in the snapshot.
    """
    rng = np.random.default_rng(seed)
    rows = np.sort(rng.permutation(histories.user_count)[: BLOCK_SIZE // 2])
    labeler = create_pair_labeler(histories.select_users(rows), vocabulary, settings)
    masks = labeler.label_pairs(np.arange(len(rows)))
    valid_anchors = np.flatnonzero(masks.positive.any(axis=1) & masks.negative.any(axis=1))
    for anchor in rng.permutation(valid_anchors)[:EXAMPLE_TRIPLET_COUNT]:
        positive = rng.choice(np.flatnonzero(masks.positive[anchor]))
        negative = rng.choice(np.flatnonzero(masks.negative[anchor]))
        yield ExampleTriplet(
            anchor=int(snapshot_rows[rows[anchor]]),
            positive=int(snapshot_rows[rows[positive]]),
            negative=int(snapshot_rows[rows[negative]]),
            reason=labeler.explain_triplet(anchor, positive, negative),
        )
