"""Metrics of embeddings on labelled pairs of users, and of the agreement of two clusterings.

`cosines` and the pair masks are [users, users]. The masks have a false diagonal.
"""

import numpy as np
from numpy.typing import ArrayLike

from coterie.common.types import BoolArray, FloatArray
from coterie.evaluation.report import DistanceHistograms, MatchThreshold, RetrievalMetrics

HISTOGRAM_BIN_COUNT = 40


def compute_retrieval_metrics(cosines: FloatArray, is_positive: BoolArray) -> RetrievalMetrics:
    """Return recall and mean average precision over the users who have a positive.

    Recall@k is the share of those users with a positive among their k nearest neighbours.
    """
    scores = np.where(np.eye(len(cosines), dtype=bool), -np.inf, cosines)
    is_query = is_positive.any(axis=1)
    hits = np.take_along_axis(is_positive[is_query], np.argsort(-scores[is_query], axis=1), axis=1)
    precision = np.cumsum(hits, axis=1) / np.arange(1, hits.shape[1] + 1)
    return RetrievalMetrics(
        recall_at_1=hits[:, :1].any(axis=1).mean(),
        recall_at_5=hits[:, :5].any(axis=1).mean(),
        recall_at_10=hits[:, :10].any(axis=1).mean(),
        mean_average_precision=((precision * hits).sum(axis=1) / hits.sum(axis=1)).mean(),
    )


def compute_distance_histograms(
    cosines: FloatArray, is_positive: BoolArray, is_negative: BoolArray
) -> DistanceHistograms:
    """Return histograms of the Euclidean distances of positive and of negative pairs."""
    positive_distances, negative_distances = (
        np.sqrt(np.clip(2 - 2 * cosines[mask], 0, 4)) for mask in (is_positive, is_negative)
    )
    edges = np.linspace(0, 2, HISTOGRAM_BIN_COUNT + 1)
    return DistanceHistograms(
        ratio=(
            positive_distances.mean() / negative_distances.mean() if negative_distances.any() else 1
        ),
        edges=edges.tolist(),
        positive=(np.histogram(positive_distances, edges)[0] / len(positive_distances)).tolist(),
        negative=(np.histogram(negative_distances, edges)[0] / len(negative_distances)).tolist(),
    )


def compute_match_threshold(cosines: FloatArray, is_positive: BoolArray) -> MatchThreshold:
    """Return the cosine that maximises the true-match rate minus the false-match rate."""
    positive_cosines = np.sort(cosines[is_positive])
    other_cosines = np.sort(cosines[~is_positive & ~np.eye(len(cosines), dtype=bool)])
    true_rates, false_rates = (
        1 - np.searchsorted(scores, positive_cosines) / len(scores)
        for scores in (positive_cosines, other_cosines)
    )
    best_index = np.argmax(true_rates - false_rates)
    return MatchThreshold(
        cosine=positive_cosines[best_index],
        true_match_rate=true_rates[best_index],
        false_match_rate=false_rates[best_index],
    )


def compute_label_agreement(
    predicted_labels: ArrayLike, true_labels: ArrayLike
) -> dict[str, float]:
    """Return the adjusted (`ami`) and normalised (`nmi`) mutual information of two labellings."""
    from sklearn.metrics import adjusted_mutual_info_score, normalized_mutual_info_score

    return {
        "ami": float(adjusted_mutual_info_score(true_labels, predicted_labels)),
        "nmi": float(normalized_mutual_info_score(true_labels, predicted_labels)),
    }
