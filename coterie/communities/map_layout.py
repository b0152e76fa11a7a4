"""Computes the two-dimensional t-SNE layout of a sample of users."""

import numpy as np
from scipy.linalg import orthogonal_procrustes
from sklearn.manifold import TSNE

from coterie.common.types import FloatArray, IntArray

MAX_POINTS = 4_000  # a browser renders this many smoothly, and they remain distinguishable
MIN_POINTS = 5  # t-SNE needs neighbours; fewer users are laid out on a circle
PERPLEXITY = 30
MAX_ITERATIONS = 500
EARLY_EXAGGERATION = 12  # forms clusters in a new layout, but would destroy a converged one


def compute_map_layout(
    embeddings: FloatArray, seed: int, previous: tuple[IntArray, FloatArray] | None = None
) -> tuple[IntArray, FloatArray]:
    """Return the ascending rows [points] of a sample, and its coordinates [points, 2] within ±1.

    `previous` is the last layout, with its rows translated to rows of `embeddings` (negative for
    removed users). Its users are sampled again and start at their previous coordinates, which
    keeps the layout stable.
    """
    rng = np.random.default_rng(seed)
    old_rows, old_xy = previous or (np.empty(0, np.int64), np.empty((0, 2)))
    old_rows, old_xy = old_rows[old_rows >= 0], old_xy[old_rows >= 0]
    rows = _sample_rows(len(embeddings), old_rows, rng)
    points = np.asarray(embeddings[rows], dtype=np.float32)
    if len(rows) < MIN_POINTS or not np.ptp(points, axis=0).any():
        angles = np.linspace(0, 2 * np.pi, len(rows), endpoint=False)
        return rows, np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)

    # Anchors are the users in both layouts.
    _, anchors, old_anchors = np.intersect1d(rows, old_rows, return_indices=True)
    anchor_xy, is_anchored = old_xy[old_anchors], len(anchors) >= MIN_POINTS
    initial_layout: FloatArray | str = "pca"
    if is_anchored:
        xy = anchor_xy[(points @ points[anchors].T).argmax(axis=1)]
        xy[anchors] = anchor_xy
        # The radius of a converged t-SNE layout is about the square root of its point count.
        initial_layout = (xy + rng.normal(0, 0.01, xy.shape)) * np.sqrt(len(rows))
    tsne = TSNE(
        perplexity=min(PERPLEXITY, (len(rows) - 1) / 3),
        early_exaggeration=1 if is_anchored else EARLY_EXAGGERATION,
        init=initial_layout,
        max_iter=MAX_ITERATIONS,
        random_state=seed,
    )
    xy = tsne.fit_transform(points)
    xy -= xy.mean(axis=0)
    if is_anchored:
        xy = xy @ orthogonal_procrustes(xy[anchors], anchor_xy - anchor_xy.mean(axis=0))[0]
    return rows, (xy / np.abs(xy).max()).astype(np.float32)


def _sample_rows(user_count: int, old_rows: IntArray, rng: np.random.Generator) -> IntArray:
    sort_keys = rng.random(user_count)
    # A tenth of a full layout is resampled each time, so that newer users become represented.
    sort_keys[rng.permutation(old_rows)[: MAX_POINTS * 9 // 10]] = -1
    return np.sort(np.argsort(sort_keys)[:MAX_POINTS])
