"""The FAISS search of offline hard-negative mining.

It runs in a subprocess and must not import torch, whose OpenMP runtime conflicts with FAISS's.
"""

from pathlib import Path

import faiss
import numpy as np

CANDIDATE_COUNT = 256  # an anchor with no negative among this many neighbours has no hard negative


def search_nearest_negatives(path: Path) -> list[int]:
    """Return, for each user, the row of the nearest negative in the user's block, or -1.

    `path` is an .npz file with `user_count`, `block_count` and, for each block index b, `rows{b}`
    [block], `embeddings{b}` [block, width] and the mask `negative{b}` [block, block].
    """
    with np.load(path) as arrays:
        negative_rows = np.full(int(arrays["user_count"]), -1)
        for block_index in range(int(arrays["block_count"])):
            rows, embeddings = arrays[f"rows{block_index}"], arrays[f"embeddings{block_index}"]
            _, neighbours = faiss.knn(embeddings, embeddings, min(CANDIDATE_COUNT, len(rows)))
            is_negative = np.take_along_axis(arrays[f"negative{block_index}"], neighbours, axis=1)
            nearest = neighbours[np.arange(len(rows)), is_negative.argmax(axis=1)]
            negative_rows[rows] = np.where(is_negative.any(axis=1), rows[nearest], -1)
    return list(negative_rows.tolist())
