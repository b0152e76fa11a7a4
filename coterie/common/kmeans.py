"""K-means with scikit-learn, and spherical k-means with FAISS.

Both are imported lazily: API processes do not load scikit-learn, and FAISS must not be loaded in
the same process as torch.
"""

import warnings

import numpy as np

from coterie.common.types import FloatArray, IntArray

CONVERGENCE_TOLERANCE = 1e-3


def fit_kmeans(
    points: FloatArray, cluster_count: int, seed: int, centroids: FloatArray | None = None
) -> IntArray:
    """Return labels [points] from one run that starts at `centroids`, or else by k-means++.

    Labels are consecutive from 0. Duplicate points can give fewer than `cluster_count` clusters.
    """
    from sklearn.cluster import KMeans

    init = "k-means++" if centroids is None else centroids
    model = KMeans(
        min(cluster_count, len(points)),
        init=init,
        n_init=1,
        tol=CONVERGENCE_TOLERANCE,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # for duplicate points
        return np.unique_inverse(model.fit_predict(points)).inverse_indices


def fit_spherical_kmeans(
    points: FloatArray, cluster_count: int, iteration_count: int
) -> FloatArray:
    """Return unit-length centroids [cluster_count, width] of unit-length `points`."""
    import faiss

    model = faiss.Kmeans(
        points.shape[1],
        cluster_count,
        niter=iteration_count,
        spherical=True,
        min_points_per_centroid=1,
    )
    model.train(points)
    return np.asarray(model.centroids)
