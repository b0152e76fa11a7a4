"""Ridge regularisation of covariance matrices."""

import numpy as np

from coterie.common.types import FloatArray


def add_ridge(covariance: FloatArray, strength: float, floor: float = 1e-12) -> FloatArray:
    """Add `strength` times the mean variance, plus `floor`, to the diagonal of `covariance`."""
    ridge: float = strength * np.trace(covariance) / len(covariance) + floor
    return covariance + ridge * np.eye(len(covariance))


def invert_with_ridge(covariance: FloatArray, strength: float, floor: float = 1e-12) -> FloatArray:
    """Return the float64 inverse [width, width] that solves a ridge regression."""
    return np.linalg.inv(add_ridge(covariance, strength, floor))
