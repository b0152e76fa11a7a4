"""Centroids, sums of squares and merging of labelled points.

Labels [points] number clusters from 0. A point with a negative label is in no cluster.
"""

import numpy as np

from coterie.common.interactions import build_interaction_matrix
from coterie.common.types import FloatArray, IntArray


def compact_labels(labels: IntArray) -> IntArray:
    """Renumber the clusters consecutively from 0, in the same order. Negative labels become -1."""
    return np.where(labels < 0, -1, np.searchsorted(np.unique(labels[labels >= 0]), labels))


def compute_centroids(points: FloatArray, labels: IntArray) -> FloatArray:
    """Return the mean of each cluster [clusters, width], or zeros for an empty cluster."""
    membership = build_interaction_matrix(
        labels, np.arange(len(labels)), (labels.max() + 1, len(labels))
    )
    centroids: FloatArray = membership @ points / np.maximum(membership.sum(axis=1), 1)[:, None]
    return centroids


def compute_centroid_scores(points: FloatArray, centroids: FloatArray) -> FloatArray:
    """Return minus half the squared distance, plus a constant per point: [points, centroids]."""
    scores: FloatArray = points @ centroids.T - (centroids**2).sum(axis=1) / 2
    return scores


def assign_nearest_centroid(points: FloatArray, centroids: FloatArray) -> IntArray:
    """Return the row of `centroids` that is nearest to each point: [points]."""
    return np.asarray(compute_centroid_scores(points, centroids).argmax(axis=1))


def compute_between_sum_of_squares(points: FloatArray, labels: IntArray) -> float:
    """Return the part of the total sum of squares of `points` that `labels` explain."""
    deviations = compute_centroids(points, labels) - points.mean(axis=0)
    return float(np.bincount(labels) @ (deviations**2).sum(axis=1))


def compute_merge_costs(points: FloatArray, labels: IntArray) -> FloatArray:
    """Return Ward's cost of merging each pair: [clusters, clusters], with an infinite diagonal.

    The cost is the reduction in the between-cluster sum of squares.
    """
    centroids, sizes = compute_centroids(points, labels), np.bincount(labels)
    costs: FloatArray = (
        compute_squared_distances(centroids, centroids)
        * np.outer(sizes, sizes)
        / np.maximum(sizes + sizes[:, None], 1)
    )
    np.fill_diagonal(costs, np.inf)
    return costs


def compute_squared_distances(points: FloatArray, centroids: FloatArray) -> FloatArray:
    """Return the squared Euclidean distances [points, centroids]."""
    squared_norms: FloatArray = (points**2).sum(axis=1, keepdims=True)
    return squared_norms - 2 * compute_centroid_scores(points, centroids)


def merge_to_count(points: FloatArray, labels: IntArray, cluster_count: int) -> IntArray:
    """Merge the cheapest pair of clusters until at most `cluster_count` remain."""
    while labels.max() >= cluster_count:
        labels = merge_cheapest_pair(labels, compute_merge_costs(points, labels))
    return labels


def merge_cheapest_pair(labels: IntArray, costs: FloatArray) -> IntArray:
    """Merge the pair with the lowest of `costs` [clusters, clusters], and compact the labels."""
    target, source = np.unravel_index(costs.argmin(), costs.shape)
    return compact_labels(np.where(labels == source, target, labels))
