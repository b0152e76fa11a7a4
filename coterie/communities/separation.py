"""Distinguishes clusters that low-density gaps separate from partitions of one continuum."""

import numpy as np

from coterie.common.types import FloatArray, IntArray
from coterie.communities.geometry import (
    assign_nearest_centroid,
    compact_labels,
    compute_centroids,
    compute_squared_distances,
    merge_cheapest_pair,
)

SEPARATION_SAMPLE_SIZE = 8_000
BOUNDARY_WIDTH = 0.25  # as a fraction of the distance from the decision boundary to the centroid
# Points near the boundary of two clusters, over the smaller one's size. A bisected normal
# distribution has 0.3.
MAX_BOUNDARY_RATIO = 0.2
MAX_BOUNDARY_SHARE = 0.06  # of all points, near any boundary


def find_separated_clusters(points: FloatArray, initial_labels: IntArray) -> IntArray | None:
    """Merge the clusters of `initial_labels` [points] that no gap separates.

    Returns labels [points], or None if one cluster remains or more than MAX_BOUNDARY_SHARE of the
    points are near a boundary. `points` must be in random order.
    """
    subsample = points[:SEPARATION_SAMPLE_SIZE]
    labels = compact_labels(initial_labels[:SEPARATION_SAMPLE_SIZE])
    while labels.max() > 0:
        centroids = compute_centroids(subsample, labels)
        labels = compact_labels(assign_nearest_centroid(subsample, centroids))
        if labels.max() == 0:
            break
        boundary_counts, sizes = _count_boundary_points(subsample, labels), np.bincount(labels)
        boundary_ratios = (boundary_counts + boundary_counts.T) / np.minimum.outer(sizes, sizes)
        if boundary_ratios.max() > MAX_BOUNDARY_RATIO:
            labels = merge_cheapest_pair(labels, -boundary_ratios)
        elif boundary_counts.sum() > MAX_BOUNDARY_SHARE * len(subsample):
            break
        else:
            return compact_labels(
                assign_nearest_centroid(points, compute_centroids(subsample, labels))
            )
    return None


def _count_boundary_points(points: FloatArray, labels: IntArray) -> IntArray:
    """Count the members of cluster i near its boundary with cluster j: [clusters, clusters]."""
    centroids, sizes = compute_centroids(points, labels), np.bincount(labels)
    distances, rows = compute_squared_distances(points, centroids), np.arange(len(points))
    # The distance to the leave-one-out centroid. In high dimensions each point shifts a small
    # cluster's centroid towards itself far enough to create a spurious gap.
    assigned_distances = distances[rows, labels] * (sizes / np.maximum(sizes - 1, 1))[labels] ** 2
    distances[rows, labels] = np.inf
    runners_up = distances.argmin(axis=1)
    margins = distances[rows, runners_up] - assigned_distances
    centroid_margins = ((centroids[labels] - centroids[runners_up]) ** 2).sum(axis=1)
    is_near = (margins < BOUNDARY_WIDTH * centroid_margins) | (sizes[labels] == 1)
    counts = np.zeros((len(centroids), len(centroids)), np.int64)
    np.add.at(counts, (labels[is_near], runners_up[is_near]), 1)
    return counts
