"""Builds sparse matrices from unordered (row, column) pairs, such as (user, item) events."""

import numpy as np
from scipy.sparse import csr_array

from coterie.common.types import FloatArray, IntArray


def build_interaction_matrix(
    rows: IntArray, columns: IntArray, shape: tuple[int, int], weights: FloatArray | None = None
) -> csr_array:
    """Return the sum of `weights` [pairs] for each (row, column) pair, as a matrix of `shape`.

    Without `weights` the matrix is binary float32: 1 where a pair occurs, however often. Pairs with
    a negative row or column are skipped.
    """
    is_valid = (rows >= 0) & (columns >= 0)
    values = np.ones(is_valid.sum(), np.float32) if weights is None else weights[is_valid]
    matrix = csr_array((values, (rows[is_valid], columns[is_valid])), shape=shape)
    return matrix.sign() if weights is None else matrix
