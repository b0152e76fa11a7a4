"""Operations on the CSR matrices built from histories, which have one row per user or step.

No function modifies its arguments, but a result may share its index arrays with them.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from coterie.common.types import FloatArray, IntArray

SparseMatrix: TypeAlias = Any  # a float32 csr_array; SciPy has no type annotations


def build_csr_matrix(
    rows: IntArray, columns: IntArray, values: FloatArray, shape: tuple[int, int]
) -> SparseMatrix:
    """Build a matrix from coordinates, of which `rows` must be ascending.

    Duplicate coordinates are stored separately, and count as their sum in any matrix product.
    """
    indptr = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=shape[0]))])
    return csr_array(
        (values.astype(np.float32), columns.astype(np.int32), indptr.astype(np.int32)), shape=shape
    )


def replace_values(matrix: SparseMatrix, values: FloatArray) -> SparseMatrix:
    """Return a matrix with the sparsity pattern of `matrix` and the stored entries `values`."""
    return csr_array(
        (values.astype(np.float32, copy=False), matrix.indices, matrix.indptr), shape=matrix.shape
    )


def scale_rows(matrix: SparseMatrix, factors: FloatArray) -> SparseMatrix:
    return replace_values(matrix, matrix.data * np.repeat(factors, np.diff(matrix.indptr)))


def scale_columns(matrix: SparseMatrix, factors: FloatArray) -> SparseMatrix:
    return replace_values(matrix, matrix.data * factors[matrix.indices])


def normalize_rows(matrix: SparseMatrix) -> SparseMatrix:
    """Scale each row to unit length. Empty rows stay empty."""
    norms = np.sqrt(replace_values(matrix, matrix.data**2).sum(axis=1))
    return scale_rows(matrix, 1 / np.maximum(norms, 1e-12))


def apply_tfidf(counts: SparseMatrix, weights: FloatArray) -> SparseMatrix:
    """Return log(1 + `counts`) times `weights` [columns], with unit-length rows."""
    return normalize_rows(scale_columns(replace_values(counts, np.log1p(counts.data)), weights))


def binarize_matrix(matrix: SparseMatrix) -> SparseMatrix:
    """Replace each positive entry by 1, and every other by 0."""
    return replace_values(matrix, matrix.data > 0)


def compute_document_frequency(matrix: SparseMatrix) -> IntArray:
    """Return the number of positive entries in each column: [columns]."""
    return np.bincount(matrix.indices[matrix.data > 0], minlength=matrix.shape[1])


def compute_idf(document_frequency: ArrayLike, document_count: int) -> FloatArray:
    """Return log(document_count / document_frequency), counting a frequency of 0 as 1.

    Callers smooth it by adding to the arguments.
    """
    return np.log(document_count / np.maximum(document_frequency, 1))


def compute_dot_products(left: SparseMatrix, right: SparseMatrix) -> FloatArray:
    """Return `left @ right.T` as a dense array: [left rows, right rows]."""
    products: FloatArray = (left @ right.T).toarray()
    return products
