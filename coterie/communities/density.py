"""Density-based clustering with HDBSCAN: candidate communities, and niches.

Points must be in random order, since HDBSCAN runs on the first SUBSAMPLE_SIZE of them.
"""

from typing import Literal

import numpy as np
from hdbscan import HDBSCAN
from sklearn.preprocessing import normalize

from coterie.common.types import FloatArray, IntArray
from coterie.communities.geometry import assign_nearest_centroid, compact_labels, compute_centroids

SUBSAMPLE_SIZE = 3_000  # HDBSCAN takes quadratic time at the width of an embedding
MIN_DENSE_CLUSTER_SIZE = 5
MAX_OUTLIERS = 600
MIN_SAMPLES = 3  # neighbours of a core point; unlike scikit-learn, hdbscan excludes the point

MAX_NICHES = 24
MIN_NICHE_SIZE = 10
MAX_NICHE_SHARE = 0.1
THRESHOLD_QUANTILE = 0.1  # the share of a dense cluster that falls below its cosine threshold
THRESHOLD_TOLERANCE = 1e-5  # keeps identical users above their threshold despite rounding
MAX_MATCH_RATIO = 2  # users above the threshold per cluster member; more is not selective


def find_dense_clusters(points: FloatArray) -> IntArray:
    """Return HDBSCAN's labels [points], with noise points assigned to the nearest cluster."""
    return _cluster_from_subsample(points, points[:SUBSAMPLE_SIZE])


def find_small_clusters(points: FloatArray, labels: IntArray) -> IntArray:
    """Repeat `find_dense_clusters` with the outliers under `labels` added to the subsample.

    A cluster that is too small to appear in the subsample lies far from every centroid.
    """
    distances = np.linalg.norm(points - compute_centroids(points, labels)[labels], axis=1)
    outlier_rows = np.argsort(-distances)[: min(MAX_OUTLIERS, len(points) // 20)]
    rows = np.union1d(np.arange(min(SUBSAMPLE_SIZE, len(points))), outlier_rows)
    return _cluster_from_subsample(points, points[rows])


def find_niches(
    embeddings: FloatArray, community_labels: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return unit-length centroids [niches, width] and cosine thresholds [niches], largest first.

    Niches are HDBSCAN's leaf clusters. Its `probabilities_` and `cluster_persistence_` are not
    used: they are relative to the densest points, so near-duplicate users distort them.
    """
    subsample, communities = embeddings[:SUBSAMPLE_SIZE], community_labels[:SUBSAMPLE_SIZE]
    labels = _run_hdbscan(subsample, MIN_NICHE_SIZE, "leaf")
    centroids, thresholds = [], []
    for cluster in np.argsort(-np.bincount(labels[labels >= 0]), kind="stable"):
        members = subsample[labels == cluster]
        centroid = normalize(members.mean(axis=0, keepdims=True))[0]
        # Leave-one-out centroids score each member like a user outside the subsample.
        cosines = (members * normalize(members.sum(axis=0) - members)).sum(axis=1)
        threshold = np.quantile(cosines, THRESHOLD_QUANTILE) - THRESHOLD_TOLERANCE
        in_parent = communities == np.bincount(communities[labels == cluster]).argmax()
        # A niche that covers most of its parent community adds no information.
        max_matches = min(
            MAX_MATCH_RATIO * len(members), MAX_NICHE_SHARE * len(subsample), in_parent.sum() / 2
        )
        if np.count_nonzero(subsample @ centroid >= threshold) <= max_matches:
            centroids.append(centroid)
            thresholds.append(threshold)
    return (
        np.array(centroids[:MAX_NICHES], np.float32).reshape(-1, embeddings.shape[1]),
        np.array(thresholds[:MAX_NICHES], np.float32),
    )


def _cluster_from_subsample(points: FloatArray, subsample: FloatArray) -> IntArray:
    """Assign `points` to the nearest HDBSCAN cluster of `subsample`, or all to 0 if it has none."""
    labels = _run_hdbscan(subsample, MIN_DENSE_CLUSTER_SIZE, "eom")
    if labels.max() < 0:
        return np.zeros(len(points), np.int64)
    return compact_labels(assign_nearest_centroid(points, compute_centroids(subsample, labels)))


def _run_hdbscan(points: FloatArray, min_size: int, selection: Literal["eom", "leaf"]) -> IntArray:
    """Return labels [points], with -1 for noise."""
    if len(points) < 2 * min_size:
        return np.full(len(points), -1)
    # "generic" computes all distances in one matrix product, which at this width is many times
    # faster than a tree search.
    model = HDBSCAN(min_size, MIN_SAMPLES, algorithm="generic", cluster_selection_method=selection)
    return np.asarray(model.fit_predict(points.astype(np.float64)))
