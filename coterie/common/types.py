"""Type aliases for NumPy arrays, and the progress callback with its helper functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]

ProgressCallback = Callable[[float], None]  # receives the completed share, from 0 to 1


def ignore_progress(share: float) -> None:
    """Do nothing: the ProgressCallback of callers that show no progress."""


def scale_progress(progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback for a subtask, which maps its 0 to 1 onto `start` to `end`."""
    return lambda share: progress(start + (end - start) * share)
